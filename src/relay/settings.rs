//! The relay's settings, which are the flags of `edgegate relay`.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;

use ipnet::IpNet;

use super::capture::targets::Policy;
use super::firewall::Backend;
use super::steering_watch::SteeringPolicy;
use crate::config::DRAIN;
use crate::config::{RELAY_PORT, STANDARD_KUBELET_PORT, TUNNEL_PORT};
use crate::kube::StreamPorts;
use crate::reach::ReachPolicy;

/// The relay, as its flags describe it.
#[derive(clap::Args)]
pub(crate) struct Relay {
    /// The rule program
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    pub(super) backend: Backend,
    /// The port that the relay listens on, which no firewall needs to open
    #[arg(long, default_value_t = RELAY_PORT)]
    pub(super) port: u16,
    /// The port of this host's own kubelet; connections for edges meet the firewall as connections to it
    #[arg(long, value_name = "PORT", default_value_t = STANDARD_KUBELET_PORT)]
    pub(super) host_kubelet_port: u16,
    /// This host's addresses, for pods whose interface on the host has none
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    pub(super) host_address: Vec<IpAddr>,
    #[command(flatten)]
    pub(super) policy: Policy,
    /// Capture only addresses in these ranges; repeatable
    #[arg(long, value_name = "CIDR", value_parser = crate::config::address_range)]
    pub(super) address_range: Vec<IpNet>,
    /// Also capture this port of edge nodes, as the gateway's reach.nodePorts lists it; repeatable
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    pub(super) reach_port: Vec<NonZeroU16>,
    /// Also capture the declared ports of edge pods labelled edgegate/reach=true, as with the gateway's reach.pods
    #[arg(long)]
    pub(super) reach_pods: bool,
    /// The ranges of edges' and their pods' addresses, in which those ports are captured; repeatable
    #[arg(long, value_name = "CIDR", value_parser = crate::config::address_range, value_delimiter = ',')]
    pub(super) reach_range: Vec<IpNet>,
    /// The CA that signs kubelets' serving certificates [default: the one that signs the API server's]
    #[arg(long, value_name = "FILE")]
    pub(super) reach_ca: Option<PathBuf>,
    /// The chart's Service, whose pods are the gateways [default: they are in the tunnelport record]
    #[arg(long, value_name = "NAME")]
    pub(super) gateway_service: Option<String>,
    /// Run beside an older relay on this host, and leave the rules to a newer one, as in a rollout
    #[arg(long)]
    pub(super) hand_over: bool,
    /// Also take connections for cloudStream's two ports, once the chart's ConfigMap edgegate-takeover says so
    #[arg(long, requires_all = ["gateway_service", "node_name"])]
    pub(super) steer: bool,
    /// The Node that this host is; a gateway here is preferred for steered connections
    #[arg(long, value_name = "NAME", requires = "steer")]
    pub(super) node_name: Option<String>,
    /// A label of cloudcore's pods; repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = label, default_value = "kubeedge=cloudcore")]
    pub(super) cloudcore_label: Vec<(String, String)>,
    /// The DaemonSet that runs this relay; the rules then outlive the relay, and go when the DaemonSet is deleted
    #[arg(long, value_name = "NAME")]
    pub(super) daemon_set: Option<String>,
    /// How long a relay that is stopping waits for open streams
    #[arg(long, value_name = "DURATION", default_value_t = DRAIN.into())]
    pub(super) drain: humantime::Duration,
    /// A token for the audience edgegate-relay, which proves to gateways that a relay is at this address
    #[arg(long, value_name = "FILE")]
    pub(super) token_file: Option<PathBuf>,
    /// Serve /metrics on this port of the host, to anyone [default: none]
    #[arg(long, value_name = "PORT")]
    pub(super) metrics_port: Option<NonZeroU16>,
    /// For the chart's probes
    #[arg(long, hide = true)]
    pub(super) probe_socket: Option<PathBuf>,
    /// The tunnel port of the gateways behind the Service
    #[arg(long, value_name = "PORT", default_value_t = TUNNEL_PORT)]
    pub(super) gateway_tunnel_port: u16,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("give KEY=VALUE, as in app=cloudcore")
}

impl Relay {
    /// Returns what is captured for reach, or `None` if reach is off.
    pub(super) fn reach(&self) -> anyhow::Result<Option<ReachPolicy>> {
        let node_ports: Vec<_> = self.reach_port.iter().map(|port| port.get()).collect();
        let is_reaching = self.reach_pods || !node_ports.is_empty();
        anyhow::ensure!(
            !is_reaching || !self.reach_range.is_empty(),
            "--reach-port and --reach-pods need --reach-range. Edges report their own addresses, and could otherwise \
             draw connections meant for any other host. Give the ranges of edges and their pods, as in 192.168.0.0/16"
        );
        Ok(is_reaching.then(|| ReachPolicy { node_ports, pods: self.reach_pods, ranges: self.reach_range.clone() }))
    }

    pub(super) fn steering(&self) -> Option<SteeringPolicy> {
        Some(SteeringPolicy {
            node_name: self.node_name.clone().filter(|_| self.steer)?,
            cloudcore_labels: self.cloudcore_label.iter().cloned().collect(),
            gateway_ports: StreamPorts { kubelet: self.policy.gateway_port, tunnel: self.gateway_tunnel_port },
        })
    }
}
