//! Which addresses lead to cloudStream from this host, and how many of them the relay takes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use crate::kube::{CLOUDCORE, StreamPorts};
use crate::nodes::external_addresses;

/// Tenants create Services, and each spared address costs every packet on the host one comparison.
const MAX_SPARED: usize = 256;
/// kube-proxy reads this where a Service has no `loadBalancerSourceRanges`.
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

/// One of cloudStream's two ports, each of which the gateway has too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Entrance {
    Kubelet,
    Tunnel,
}

/// Where a connection to one of cloudStream's addresses would have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) struct Way {
    pub entrance: Entrance,
    /// The port that cloudStream listens on, which is the one that a firewall sees.
    pub port: u16,
}

/// How much the relay takes from cloudStream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::relay) enum Stage {
    #[default]
    StandingBy,
    /// A trial moves one tunnel. New tunnels are taken, from `source` alone if there is one, and the connection from
    /// `reset` is ended.
    Moving {
        source: Option<IpAddr>,
        reset: Option<SocketAddr>,
    },
    /// No more is taken, and the tunnel that a trial has moved stays.
    Proving,
    TakenOver,
}

/// What the cluster says about cloudcore and the gateways.
#[derive(Debug, Default)]
pub(in crate::relay) struct Facts {
    /// Oldest first. cloudcore reads its settings only at start, so it may still listen on the older ports.
    pub stream_ports: Vec<StreamPorts>,
    /// The ports of the edges' control link.
    pub hub_ports: Vec<u16>,
    pub services: BTreeMap<String, ServiceFacts>,
    pub pods: BTreeMap<String, PodFacts>,
    pub gateways: Vec<IpAddr>,
}

/// One of cloudcore's pods.
#[derive(Debug)]
pub(in crate::relay) struct PodFacts {
    pub is_here: bool,
    /// None for a pod on the host's network.
    pub ips: Vec<IpAddr>,
}

/// The part of a Service that steering needs.
#[derive(Debug, PartialEq)]
pub(in crate::relay) struct ServiceFacts {
    is_cloudcores: bool,
    cluster_ips: Vec<IpAddr>,
    external_ips: Vec<IpAddr>,
    /// Those of `external_ips` that only `source_ranges` may dial.
    restricted_ips: Vec<IpAddr>,
    source_ranges: Vec<IpNet>,
    /// Only a host with one of its pods serves outsiders.
    is_local: bool,
    ports: Vec<PortFacts>,
}

#[derive(Debug, PartialEq)]
struct PortFacts {
    port: u16,
    node_port: Option<u16>,
    target: Option<IntOrString>,
}

impl ServiceFacts {
    /// A Service is cloudcore's if it is in KubeEdge's namespace, and has cloudcore's name or selects by its labels.
    pub(in crate::relay) fn of(service: &Service, namespace: &str, labels: &BTreeMap<String, String>) -> Option<Self> {
        let spec = service.spec.as_ref()?;
        let selects_cloudcore = (spec.selector.as_ref())
            .is_some_and(|selector| labels.iter().all(|(key, value)| selector.get(key) == Some(value)));
        let listed = spec.load_balancer_source_ranges.iter().flatten().map(String::as_str);
        let mut ranges: Vec<_> = listed.collect();
        if ranges.is_empty() {
            ranges.extend(service.annotations().get(SOURCE_RANGES).iter().flat_map(|list| list.split(',')));
        }
        let source_ranges: Vec<IpNet> = ranges.iter().filter_map(|range| range.trim().parse().ok()).collect();
        let balancer = service.status.iter().flat_map(|status| &status.load_balancer).flat_map(|it| &it.ingress);
        let balancer_ips = balancer.flatten().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok());
        Some(Self {
            restricted_ips: balancer_ips.filter(|_| !source_ranges.is_empty()).collect(),
            source_ranges: source_ranges.iter().map(IpNet::trunc).collect(),
            is_local: spec.external_traffic_policy.as_deref() == Some("Local"),
            is_cloudcores: service.metadata.namespace.as_deref() == Some(namespace)
                && (service.name_any() == CLOUDCORE || selects_cloudcore),
            cluster_ips: spec.cluster_ips.iter().flatten().filter_map(|ip| ip.parse().ok()).collect(),
            external_ips: external_addresses(service),
            ports: spec.ports.iter().flatten().filter_map(PortFacts::of).collect(),
        })
    }
}

impl PortFacts {
    fn of(port: &ServicePort) -> Option<Self> {
        port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP").then_some(Self {
            port: port.port.try_into().ok()?,
            node_port: port.node_port.and_then(|port| port.try_into().ok()),
            target: port.target_port.clone(),
        })
    }

    fn way(&self, listening: &BTreeMap<u16, Way>, current: StreamPorts) -> Option<Way> {
        let port = match &self.target {
            // The names that KubeEdge's chart gives the container's ports.
            Some(IntOrString::String(name)) if name == "cloudstream" => current.kubelet,
            Some(IntOrString::String(name)) if name == "tunnelport" => current.tunnel,
            Some(IntOrString::Int(target)) => u16::try_from(*target).ok()?,
            Some(IntOrString::String(_)) | None => self.port,
        };
        listening.get(&port).copied()
    }
}

/// The steering that one host needs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::relay) struct Steering {
    pub stage: Stage,
    /// Ports that are steered on every address of this host.
    pub host_ports: BTreeMap<u16, Way>,
    /// The addresses of cloudcore's Services and pods.
    pub addresses: BTreeMap<SocketAddr, Way>,
    /// Who may dial those of `addresses` that a Service restricts.
    pub source_ranges: BTreeMap<SocketAddr, Vec<IpNet>>,
    /// Those of `addresses` that belong to pods.
    pub pod_listeners: BTreeSet<SocketAddr>,
    /// Other Services that use one of `host_ports`. kube-proxy's IPVS mode makes their cluster IPs this host's.
    pub spared: BTreeSet<SocketAddr>,
}

impl Steering {
    pub(in crate::relay) fn plan(facts: &Facts, stage: Stage) -> Self {
        let mut listening: BTreeMap<_, _> = (facts.stream_ports.iter())
            .flat_map(|ports| [(ports.kubelet, Entrance::Kubelet), (ports.tunnel, Entrance::Tunnel)])
            .map(|(port, entrance)| (port, Way { entrance, port }))
            .collect();
        listening.retain(|port, _| *port != 0 && !facts.hub_ports.contains(port));
        let mut steering = Self { stage, host_ports: listening.clone(), ..Self::default() };
        // Every packet for a pod passes the pod's own host, so the pods on other hosts are left to their relays.
        let ips_here = facts.pods.values().filter(|pod| pod.is_here).flat_map(|pod| &pod.ips);
        // A gateway can be given an address before the watch has shown that cloudcore's pod let it go.
        for ip in ips_here.filter(|ip| !facts.gateways.contains(ip)) {
            steering.addresses.extend(listening.iter().map(|(port, way)| ((*ip, *port).into(), *way)));
        }
        steering.pod_listeners = steering.addresses.keys().copied().collect();
        for service in facts.services.values().filter(|service| service.is_cloudcores) {
            steering.add_service(service, facts, &listening);
        }
        let others = facts.services.values().filter(|service| !service.is_cloudcores).flat_map(|service| {
            service.cluster_ips.iter().flat_map(|ip| service.ports.iter().map(|port| SocketAddr::new(*ip, port.port)))
        });
        steering.spared =
            others.filter(|address| steering.host_ports.contains_key(&address.port())).take(MAX_SPARED).collect();
        steering
    }

    /// A tunnel that kube-proxy would forward to another host is left to it, so that this host's firewall sees what
    /// it always did. A caller of the kubelet port is not: masquerade would make an outsider look like this host.
    fn add_service(&mut self, service: &ServiceFacts, facts: &Facts, listening: &BTreeMap<u16, Way>) {
        let current = facts.stream_ports.last().copied().unwrap_or_default();
        let has_pod_here = facts.pods.values().any(|pod| pod.is_here);
        for (port, way) in service.ports.iter().filter_map(|port| Some((port, port.way(listening, current)?))) {
            if way.entrance == Entrance::Tunnel && !has_pod_here && !facts.pods.is_empty() {
                continue;
            }
            let at = |ip: &IpAddr| SocketAddr::new(*ip, port.port);
            self.addresses.extend(service.cluster_ips.iter().map(|ip| (at(ip), way)));
            if has_pod_here || !service.is_local {
                self.addresses.extend(service.external_ips.iter().map(|ip| (at(ip), way)));
                self.host_ports.extend(port.node_port.map(|node_port| (node_port, way)));
                let restricted = service.restricted_ips.iter();
                self.source_ranges.extend(restricted.map(|ip| (at(ip), service.source_ranges.clone())));
            }
        }
    }

    /// Returns steering with every kind of address, on ranges that are kept for documentation.
    pub(in crate::relay) fn sample() -> Self {
        let way = Way { entrance: Entrance::Tunnel, port: StreamPorts::default().tunnel };
        let ips = [IpAddr::from([192, 0, 2, 1]), IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1])];
        let addresses = ips.map(|ip| SocketAddr::new(ip, way.port));
        Self {
            stage: Stage::TakenOver,
            host_ports: [(way.port, way)].into(),
            addresses: addresses.map(|address| (address, way)).into(),
            source_ranges: addresses.map(|address| (address, vec![address.ip().into()])).into(),
            pod_listeners: addresses.into(),
            spared: BTreeSet::new(),
        }
    }

    /// Returns the ports that cloudStream itself may listen on.
    pub(in crate::relay) fn listening_ports(&self) -> impl Iterator<Item = u16> {
        self.host_ports.iter().filter(|(port, way)| **port == way.port).map(|(port, _)| *port)
    }

    /// Returns those of them that are for tunnels.
    pub(in crate::relay) fn tunnel_ports(&self) -> impl Iterator<Item = u16> {
        self.listening_ports()
            .filter(|port| self.host_ports.get(port).is_some_and(|way| way.entrance == Entrance::Tunnel))
    }

    /// The entrance that `destination` stands for, if any.
    pub(in crate::relay) fn entrance_at(
        &self,
        destination: SocketAddr,
        is_this_host: impl Fn(IpAddr) -> bool,
    ) -> Option<Entrance> {
        let on_host = || self.host_ports.get(&destination.port()).filter(|_| is_this_host(destination.ip()));
        self.addresses.get(&destination).or_else(on_host).map(|way| way.entrance)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn facts() -> Facts {
        Facts { stream_ports: vec![StreamPorts::default()], hub_ports: vec![10000, 10002], ..Facts::default() }
    }

    fn add_service(facts: &mut Facts, namespace: &str, name: &str, spec: &Value) {
        let service = json!({ "metadata": { "namespace": namespace, "name": name }, "spec": spec,
            "status": { "loadBalancer": { "ingress": [{ "ip": spec["loadBalancerIP"] }] } } });
        let labels = [("kubeedge".to_owned(), "cloudcore".to_owned())].into();
        let service = ServiceFacts::of(&serde_json::from_value(service).unwrap(), "kubeedge", &labels);
        facts.services.insert(format!("{namespace}/{name}"), service.unwrap());
    }

    fn add_pod(facts: &mut Facts, ip: &str, node: &str) {
        facts.pods.insert(ip.into(), PodFacts { is_here: node == "here", ips: vec![ip.parse().unwrap()] });
    }

    fn plan(facts: &Facts) -> Steering {
        Steering::plan(facts, Stage::TakenOver)
    }

    fn entrances(steering: &Steering) -> Vec<String> {
        let on_host = steering.host_ports.iter().map(|(port, way)| format!(":{port} {:?}", way.entrance));
        on_host.chain(steering.addresses.iter().map(|(address, way)| format!("{address} {:?}", way.entrance))).collect()
    }

    #[test]
    fn every_way_to_cloud_stream_is_steered_and_the_control_link_is_not() {
        let mut facts = facts();
        add_pod(&mut facts, "10.80.0.5", "here");
        let ports = json!([
            { "port": 10000, "targetPort": 10000, "nodePort": 30000 },
            { "port": 10004, "targetPort": 10004, "nodePort": 30004 },
            { "port": 10003, "targetPort": 10003, "nodePort": 30003, "protocol": "UDP" },
        ]);
        add_service(
            &mut facts,
            "kubeedge",
            "cloudcore",
            &json!({ "clusterIPs": ["10.96.0.9", "fd96::9"], "ports": ports }),
        );
        let public = json!({ "selector": { "kubeedge": "cloudcore", "more": "labels" }, "clusterIPs": ["None"],
            "externalIPs": ["203.0.113.1"], "loadBalancerIP": "203.0.113.2",
            "ports": [{ "port": 443, "targetPort": "tunnelport" }, { "port": 10004, "targetPort": 10000 }] });
        add_service(&mut facts, "kubeedge", "public", &public);
        assert_eq!(
            entrances(&plan(&facts)),
            [
                ":10003 Kubelet",
                ":10004 Tunnel",
                ":30004 Tunnel",
                "10.80.0.5:10003 Kubelet",
                "10.80.0.5:10004 Tunnel",
                "10.96.0.9:10004 Tunnel",
                "203.0.113.1:443 Tunnel",
                "203.0.113.2:443 Tunnel",
                "[fd96::9]:10004 Tunnel",
            ]
        );
    }

    #[test]
    fn a_tenants_service_is_never_steered_and_cannot_exempt_a_host() {
        let mut facts = facts();
        let spec = json!({ "selector": { "kubeedge": "cloudcore" }, "clusterIPs": ["10.96.0.7"],
            "externalIPs": ["10.0.0.3"], "ports": [{ "port": 10004, "nodePort": 31000 }, { "port": 80 }] });
        add_service(&mut facts, "tenant", "cloudcore", &spec);
        let steering = plan(&facts);
        assert_eq!(entrances(&steering), [":10003 Kubelet", ":10004 Tunnel"]);
        assert_eq!(steering.spared, ["10.96.0.7:10004".parse().unwrap()].into());
    }

    #[test]
    fn a_port_that_cloudcore_may_still_hold_stays_steered_unless_it_is_now_the_control_links() {
        let mut facts = facts();
        facts.stream_ports.push(StreamPorts { kubelet: 20003, tunnel: 20004 });
        facts.hub_ports = vec![10003];
        assert_eq!(entrances(&plan(&facts)), [":10004 Tunnel", ":20003 Kubelet", ":20004 Tunnel"]);
    }

    #[test]
    fn a_gateway_on_cloudcores_former_address_is_not_steered() {
        let mut facts = facts();
        add_pod(&mut facts, "10.80.0.5", "here");
        facts.gateways.push("10.80.0.5".parse().unwrap());
        assert!(plan(&facts).addresses.is_empty());
    }

    #[test]
    fn a_service_keeps_its_restrictions_and_a_tunnel_for_another_host_is_left_to_kube_proxy() {
        let balancer: SocketAddr = "203.0.113.2:10004".parse().unwrap();
        for (policy, pod, is_tunnel_taken, is_kubelet_taken) in [
            ("Cluster", Some("here"), true, true),
            ("Cluster", Some("there"), false, true),
            ("Cluster", None, true, true),
            ("Local", Some("here"), true, true),
            ("Local", Some("there"), false, false),
            ("Local", None, false, false),
        ] {
            let mut facts = facts();
            pod.into_iter().for_each(|node| add_pod(&mut facts, "10.80.0.5", node));
            let spec = json!({ "loadBalancerIP": "203.0.113.2", "externalTrafficPolicy": policy,
                "loadBalancerSourceRanges": [" 198.51.100.7/24"],
                "ports": [{ "port": 10004, "nodePort": 30004 }, { "port": 10003, "nodePort": 30003 }] });
            add_service(&mut facts, "kubeedge", "cloudcore", &spec);
            let steering = plan(&facts);
            let seen = [30004, 30003].map(|port| steering.host_ports.get(&port).map(|way| way.port));
            assert_eq!(seen, [is_tunnel_taken.then_some(10004), is_kubelet_taken.then_some(10003)], "{policy} {pod:?}");
            let ranges = is_tunnel_taken.then(|| vec!["198.51.100.0/24".parse().unwrap()]);
            assert_eq!(steering.source_ranges.get(&balancer), ranges.as_ref());
        }
    }
}
