//! `edgegate relay`

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use crate::config::{KUBEEDGE_NAMESPACE, KUBELET_PORT, Log, PortRange, RELAY_PORT, TUNNEL_PORT};
use crate::kube::{Cluster, Credentials, StreamPorts};
use crate::nodes::NamePolicy;
use crate::relay::{Backend, Policy, ReachPolicy, Relay, SteeringPolicy};
use crate::telemetry::init_logging;

const SHORTEST_LEASE: Duration = Duration::from_secs(10);
const LONGEST_LEASE: Duration = Duration::from_hours(24);

/// Send this host's connections to edge nodes to the right gateway, with their original destination
#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
#[command(
    after_help = "Examples:\n  edgegate relay --kubeconfig relay.kubeconfig\n  edgegate relay --capture-10250   for prometheus-operator\n  edgegate relay --reach-port 9100 --reach-pods --reach-range 192.168.0.0/16   for node-exporter and labelled pods"
)]
pub(super) struct Arguments {
    /// Default: the pod's service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// KubeEdge's namespace
    #[arg(long, default_value = KUBEEDGE_NAMESPACE)]
    namespace: String,
    /// The rule program
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    backend: Backend,
    /// The local port that captured connections are redirected to
    #[arg(long, default_value_t = RELAY_PORT)]
    port: u16,
    /// This host's addresses, for pods whose interface on the host has none
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    host_address: Vec<IpAddr>,
    /// Kubelet ports that may be captured, besides those in the tunnelport record
    #[arg(long, value_name = "FIRST-LAST", default_value = "10350-19999")]
    ports: PortRange,
    /// Also capture edge addresses on port 10250, where prometheus-operator scrapes
    #[arg(long)]
    capture_10250: bool,
    /// Capture only addresses in these ranges; repeatable
    #[arg(long, value_name = "CIDR", value_parser = crate::config::address_range)]
    address_range: Vec<IpNet>,
    /// Also capture this port of edge nodes, as the gateway's reach.nodePorts lists it; repeatable
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    reach_port: Vec<NonZeroU16>,
    /// Also capture the declared ports of edge pods labelled edgegate/reach=true, as with the gateway's reach.pods
    #[arg(long)]
    reach_pods: bool,
    /// The ranges of edges' and their pods' addresses, in which those ports are captured; repeatable
    #[arg(long, value_name = "CIDR", value_parser = crate::config::address_range, value_delimiter = ',')]
    reach_range: Vec<IpNet>,
    /// The CA that signs kubelets' serving certificates [default: the one that signs the API server's]
    #[arg(long, value_name = "FILE")]
    reach_ca: Option<PathBuf>,
    /// A gateway that the tunnelport record does not list; repeatable
    #[arg(long, value_name = "IP:PORT")]
    gateway: Vec<SocketAddr>,
    /// The chart's Service, whose pods are the gateways [default: they are in the tunnelport record]
    #[arg(long, value_name = "NAME")]
    gateway_service: Option<String>,
    /// Run beside an older relay on this host, and leave the rules to a newer one, as in a rollout
    #[arg(long)]
    hand_over: bool,
    /// Also send connections for cloudStream's two ports to the gateways behind --gateway-service
    #[arg(long, requires_all = ["gateway_service", "node_name"])]
    steer: bool,
    /// The Node that this host is; a gateway here is preferred for steered connections
    #[arg(long, value_name = "NAME", requires = "steer")]
    node_name: Option<String>,
    /// A label of cloudcore's pods; repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = label, default_value = "kubeedge=cloudcore")]
    cloudcore_label: Vec<(String, String)>,
    /// The DaemonSet that runs this relay; the rules then outlive the relay, and go when the DaemonSet is deleted
    #[arg(long, value_name = "NAME")]
    daemon_set: Option<String>,
    /// The gateway's state folder on this host, whose keys are deleted with the DaemonSet
    #[arg(long, value_name = "FOLDER", requires = "daemon_set")]
    state_folder: Option<PathBuf>,
    /// How long the rules stay in force without a relay, once no gateway answers through them either
    #[arg(long, value_name = "DURATION", value_parser = lease, default_value = "5m")]
    lease: Duration,
    /// A token for the audience edgegate-relay, which proves to gateways that a relay is at this address
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// For the chart's probes
    #[arg(long, hide = true)]
    probe_socket: Option<PathBuf>,
    /// The kubelet port of the gateways in the record or behind the Service
    #[arg(long, value_name = "PORT", default_value_t = KUBELET_PORT)]
    gateway_port: u16,
    /// The tunnel port of the gateways behind the Service
    #[arg(long, value_name = "PORT", default_value_t = TUNNEL_PORT)]
    gateway_tunnel_port: u16,
    #[command(flatten)]
    log: Log,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("give KEY=VALUE, as in app=cloudcore")
}

fn lease(text: &str) -> Result<Duration, &'static str> {
    let lease = humantime::parse_duration(text).ok().filter(|lease| (SHORTEST_LEASE..=LONGEST_LEASE).contains(lease));
    lease.ok_or("give a duration from 10s to 24h")
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        init_logging(self.log);
        let termination = super::termination()?;
        let cluster = Cluster::connect(self.kubeconfig.as_deref(), &self.namespace)?;
        let node_ports: Vec<_> = self.reach_port.into_iter().map(NonZeroU16::get).collect();
        let is_reaching = self.reach_pods || !node_ports.is_empty();
        anyhow::ensure!(
            !is_reaching || !self.reach_range.is_empty(),
            "--reach-port and --reach-pods need --reach-range. Edges report their own addresses, and could otherwise \
             draw connections meant for any other host. Give the ranges of edges and their pods, as in 192.168.0.0/16"
        );
        let credentials = is_reaching.then(|| Credentials::of(&cluster, self.reach_ca.as_deref())).transpose()?;
        let reach = ReachPolicy { node_ports, pods: self.reach_pods, ranges: self.reach_range };
        let relay = Relay {
            reach: credentials.map(|credentials| (reach, credentials)),
            steering: self.node_name.filter(|_| self.steer).map(|node_name| SteeringPolicy {
                node_name,
                cloudcore_labels: BTreeMap::from_iter(self.cloudcore_label),
                gateway_ports: StreamPorts { kubelet: self.gateway_port, tunnel: self.gateway_tunnel_port },
            }),
            daemon_set: self.daemon_set,
            state_folder: self.state_folder,
            lease: self.lease,
            backend: self.backend,
            port: self.port,
            gateway_service: self.gateway_service,
            hands_over: self.hand_over,
            probe_socket: self.probe_socket,
            token_file: self.token_file,
            host_addresses: self.host_address,
            names: NamePolicy { address_ranges: self.address_range },
            policy: Policy {
                ports: self.ports.0,
                capture_10250: self.capture_10250,
                gateway_port: self.gateway_port,
                extra_gateways: self.gateway,
            },
        };
        relay.run_until(cluster, termination).await
    }
}
