//! What `doctor` finds out about one edge node.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::Api;

use super::Doctor;
use super::attempt::Attempt;
use super::facts::ClusterFacts;
use super::probe::Probe;
use super::symptom::Symptom;
use crate::kube::{call, pod_ips};
use crate::nodes::Node;
use crate::tls::Summary;
use crate::watches::edge_node;
use crate::wire::Address;
use crate::wire::diagnosis::{Code, Diagnosis};

/// Longer than the API server waits for a handshake.
const ATTEMPT: Duration = Duration::from_secs(12);

/// How closely a node is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// One request through the API server, unless that fails on the way to the gateway.
    Quick,
    Thorough,
}

/// What holds for one edge node.
pub(super) struct NodeFacts {
    pub node: Node,
    pub is_ready: bool,
    /// Whether the API server would try the node for this user, or its state made that needless.
    pub is_tried: bool,
    /// How far the node's clock is ahead of this host's, going by its Lease.
    pub clock_ahead: Option<Duration>,
    /// How long ago the node renewed its Lease.
    pub heartbeat_age: Option<Duration>,
    /// The address that the API server is expected to dial.
    pub address: Option<Address>,
    /// The host of the proxy that the API server's environment gives it for that address.
    pub https_proxy: Option<String>,
    pub symptom: Symptom,
    /// What the API server answered.
    pub answer: String,
    /// Where the node's port leads, and what answers there when asked for this node by name.
    pub gateway: Option<(SocketAddr, Probe)>,
    /// What answers a dial like the API server's.
    pub as_dialled: Option<Probe>,
    /// What a gateway has lately said about a second machine that claims the node.
    pub second_machine: Option<String>,
}

impl NodeFacts {
    /// `None` for a node that is no edge.
    pub(super) async fn gather(
        doctor: &Doctor,
        cluster: &ClusterFacts,
        object: &core::Node,
        depth: Depth,
    ) -> Option<Self> {
        let node = edge_node(object)?;
        let address = dialled_address(object, cluster);
        let report = cluster.report_on(&node.name);
        let fault = report.and_then(|report| report.tunnel.diagnosis.clone());
        let rival = fault.filter(|it| Diagnosis::read(it).is_some_and(|it| it.code == Code::TwoMachines));
        let is_silent = report.is_some_and(|report| report.tunnel.silent);
        let facts = Self {
            is_ready: node.is_ready == Some(true),
            is_tried: !cluster.may_try_none,
            second_machine: cluster.second_machines.get(node.name.as_str()).cloned().or(rival),
            https_proxy: address.as_ref().and_then(|address| proxy_to(address, &node, cluster)),
            node,
            address,
            clock_ahead: None,
            heartbeat_age: None,
            symptom: Symptom::NotTried,
            answer: String::new(),
            gateway: None,
            as_dialled: None,
        };
        let Attempt { symptom, answer } = match (&facts.node.condition, depth) {
            // Trying a node that is known to be away would only have a certificate signed for it.
            (Some(condition), _) if condition.is_down() && !facts.is_ready && !cluster.is_about_one_node => {
                Attempt { symptom: Some(Symptom::NoTunnel), answer: condition.message.to_string() }
            }
            // A request would only wait, and then be blamed on edged.
            _ if is_silent => Attempt { symptom: Some(Symptom::NoTunnel), answer: Diagnosis::silent_link().line() },
            _ if cluster.may_try_none => Attempt {
                symptom: Some(Symptom::NotTried),
                answer: "you may get neither nodes/proxy nor pods/log".into(),
            },
            (_, Depth::Quick) => Attempt::plain(&doctor.cluster, facts.node.name.as_str(), ATTEMPT).await,
            (_, Depth::Thorough) => Attempt { symptom: None, answer: String::new() },
        };
        let settled = symptom.filter(|symptom| !symptom.is_on_the_way());
        let facts = match settled {
            Some(symptom) => Self { symptom, answer, ..facts },
            None => Box::pin(facts.probed(doctor, cluster)).await,
        };
        let facts = if facts.symptom > Symptom::NotTried { facts } else { facts.untried(cluster) };
        let needs_lease = settled.is_none() || (facts.is_ready && facts.symptom == Symptom::NoTunnel);
        Some(if needs_lease { facts.with_lease(doctor).await } else { facts })
    }

    /// The gateways, or else the condition, still tell of a node that could not be tried.
    fn untried(self, cluster: &ClusterFacts) -> Self {
        let down = match cluster.report_on(&self.node.name) {
            Some(report) => report.tunnel.diagnosis.clone().filter(|_| report.is_offline()),
            None => self.node.condition.as_ref().filter(|it| it.is_down()).map(|it| it.message.to_string()),
        };
        match down {
            Some(answer) => Self { symptom: Symptom::NoTunnel, answer, is_tried: false, ..self },
            None => Self { is_tried: false, ..self },
        }
    }

    async fn probed(self, doctor: &Doctor, cluster: &ClusterFacts) -> Self {
        let Self { node, address, https_proxy, .. } = &self;
        let name = node.name.as_str();
        let gateway = gateway_of(node, cluster, doctor.gateway_port);
        let by_name = async { Some((gateway?, Probe::of(gateway?, Some(&node.name)).await)) };
        let as_dialled = async {
            Some(match address.as_ref()? {
                Address::Ip(ip) if cluster.is_on_api_host => {
                    Probe::of(SocketAddr::new(*ip, node.kubelet_port?), None).await
                }
                // The relay would name the node, and only a relay may.
                Address::Ip(_) if cluster.has_chart() => Probe::of(gateway?, Some(&node.name)).await,
                Address::Ip(_) => Probe::of(gateway?, None).await,
                Address::Dns(name) => Probe::of(gateway?, Some(name)).await,
            })
        };
        let (Attempt { symptom, answer }, gateway, as_dialled) =
            tokio::join!(Attempt::make(&doctor.cluster, name, ATTEMPT), by_name, as_dialled);
        let dials_as_we_do = https_proxy.is_none() && cluster.sees_api_servers_environment();
        // If a connection can be made, a timeout means that edged is silent and not that the network is at
        // fault.
        let symptom = symptom.unwrap_or(match &as_dialled {
            Some(Probe::Answered { .. }) if cluster.is_on_api_host && dials_as_we_do => Symptom::EdgedFailed,
            Some(Probe::Answered { .. }) if cluster.is_on_api_host => Symptom::Unknown,
            _ => Symptom::NoConnection,
        });
        Self { symptom, answer, gateway, as_dialled, ..self }
    }

    async fn with_lease(self, doctor: &Doctor) -> Self {
        let leases = Api::<Lease>::namespaced(doctor.cluster.client.clone(), "kube-node-lease");
        let lease = call(leases.get(self.node.name.as_str())).await.ok();
        let renewed = lease.and_then(|lease| lease.spec?.renew_time).map(|time| SystemTime::from(time.0));
        let clock_ahead = renewed.and_then(|renewed| renewed.duration_since(SystemTime::now()).ok());
        Self { clock_ahead, heartbeat_age: renewed.and_then(|renewed| renewed.elapsed().ok()), ..self }
    }

    /// Returns what the API server answered, if its attempt ended with `symptom`.
    pub(super) fn answer_if(&self, symptom: Symptom) -> Option<&str> {
        (self.symptom == symptom).then_some(&self.answer)
    }

    pub(super) fn edgegate_answers(&self) -> bool {
        matches!(self.gateway, Some((_, Probe::Answered { is_edgegate: true, .. })))
    }

    /// Returns the certificate that a dial like the API server's is shown.
    pub(super) fn certificate(&self) -> Option<&Summary> {
        self.as_dialled.as_ref()?.certificate()
    }
}

fn proxy_to(address: &Address, node: &Node, cluster: &ClusterFacts) -> Option<String> {
    let port = node.kubelet_port?;
    let authority =
        address.ip().map_or_else(|| format!("{address}:{port}"), |ip| SocketAddr::new(ip, port).to_string());
    cluster.api_server.as_ref()?.proxy_to(&format!("https://{authority}").parse().ok()?)
}

fn dialled_address(node: &core::Node, cluster: &ClusterFacts) -> Option<Address> {
    let preference = match cluster.flag("--kubelet-preferred-address-types") {
        Some("") => "Hostname,InternalDNS,InternalIP,ExternalDNS,ExternalIP",
        Some(types) => types,
        // What kubeadm and k3s choose.
        None => "InternalIP,ExternalIP,Hostname",
    };
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    preference.split(',').find_map(|kind| addresses.iter().find(|address| address.type_ == kind))?.address.parse().ok()
}

/// Only addresses of the chart's pods, from this host's rules or from the `tunnelport` record are dialled, because an
/// edge can write the annotation.
fn gateway_of(node: &Node, cluster: &ClusterFacts, gateway_port: u16) -> Option<SocketAddr> {
    let is_holder = |ip: &IpAddr| node.holder.is_some_and(|holder| holder.address == Some(*ip));
    if cluster.has_chart() {
        let pods = cluster.workloads.gateway_pods.iter().filter_map(|pod| pod_ips(pod).next());
        return Some(SocketAddr::new(pods.max_by_key(is_holder)?, gateway_port));
    }
    let rules = cluster.rules.as_ref().filter(|rules| !rules.has_relay);
    let by_rule = rules.and_then(|rules| rules.dnat_target(node.kubelet_port?));
    let recorded = cluster.record.iter().flatten();
    let likeliest = recorded.max_by_key(|(ip, port)| (Some(**port) == node.kubelet_port, is_holder(ip), **port));
    by_rule.or(likeliest.map(|(ip, _)| SocketAddr::new(*ip, gateway_port)))
}
