//! Which addresses lead to cloudStream from this host, and where their connections go instead.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::rules::Family;
use crate::kube::{CLOUDCORE, StreamPorts};
use crate::nodes::external_addresses;
use crate::watches::GatewayPod;

/// Tenants create Services, and each spared address costs every packet on the host one comparison.
const MAX_SPARED: usize = 256;

/// One of cloudStream's two ports, each of which the gateway has too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Entrance {
    Kubelet,
    Tunnel,
}

/// Where the connections to an entrance go.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::relay) enum Exit {
    /// Gateways on this host, which see the peer's own address.
    Here(Vec<SocketAddr>),
    /// Gateways on other hosts. Their answers return through this host only if it masquerades.
    Elsewhere(Vec<SocketAddr>),
    /// The relay's own process.
    Relay,
    Refused,
}

/// What the cluster says about cloudcore and the gateways.
#[derive(Debug, Default)]
pub(in crate::relay) struct Facts {
    /// Oldest first. cloudcore reads its settings only at start, so it may still listen on the older ports.
    pub stream_ports: Vec<StreamPorts>,
    /// The ports of the edges' control link.
    pub hub_ports: Vec<u16>,
    pub services: BTreeMap<String, ServiceFacts>,
    /// The addresses of cloudcore's pods on this host's pod network.
    pub pods: BTreeMap<String, Vec<IpAddr>>,
    pub gateways: Vec<GatewayPod>,
}

/// The part of a Service that steering needs.
#[derive(Debug, PartialEq)]
pub(in crate::relay) struct ServiceFacts {
    is_cloudcores: bool,
    cluster_ips: Vec<IpAddr>,
    external_ips: Vec<IpAddr>,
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
        Some(Self {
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

    fn entrance(&self, listening: &BTreeMap<u16, Entrance>) -> Option<Entrance> {
        match &self.target {
            // The names that KubeEdge's chart gives the container's ports.
            Some(IntOrString::String(name)) if name == "cloudstream" => Some(Entrance::Kubelet),
            Some(IntOrString::String(name)) if name == "tunnelport" => Some(Entrance::Tunnel),
            Some(IntOrString::Int(target)) => listening.get(&u16::try_from(*target).ok()?).copied(),
            Some(IntOrString::String(_)) | None => listening.get(&self.port).copied(),
        }
    }
}

/// The steering that one host needs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::relay) struct Steering {
    /// Ports that are steered on every address of this host.
    pub host_ports: BTreeMap<u16, Entrance>,
    /// The addresses of cloudcore's Services and pods.
    pub addresses: BTreeMap<SocketAddr, Entrance>,
    /// Other Services that use one of `host_ports`. kube-proxy's IPVS mode makes their cluster IPs this host's.
    pub spared: BTreeSet<SocketAddr>,
    local_gateways: Vec<IpAddr>,
    remote_gateways: Vec<IpAddr>,
    gateway_ports: StreamPorts,
}

impl Steering {
    pub(in crate::relay) fn plan(facts: &Facts, node_name: &str, gateway_ports: StreamPorts) -> Self {
        let mut listening: BTreeMap<_, _> = (facts.stream_ports.iter())
            .flat_map(|ports| [(ports.kubelet, Entrance::Kubelet), (ports.tunnel, Entrance::Tunnel)])
            .collect();
        listening.retain(|port, _| *port != 0 && !facts.hub_ports.contains(port));
        let (local, remote): (Vec<_>, Vec<_>) =
            facts.gateways.iter().filter(|pod| pod.is_ready).partition(|pod| pod.node == node_name);
        let mut steering = Self {
            host_ports: listening.clone(),
            local_gateways: local.iter().map(|pod| pod.ip).collect(),
            remote_gateways: remote.iter().map(|pod| pod.ip).collect(),
            gateway_ports,
            ..Self::default()
        };
        // A gateway can be given an address before the watch has shown that cloudcore's pod let it go.
        for ip in facts.pods.values().flatten().filter(|ip| facts.gateways.iter().all(|pod| pod.ip != **ip)) {
            steering.addresses.extend(listening.iter().map(|(port, entrance)| ((*ip, *port).into(), *entrance)));
        }
        for service in facts.services.values().filter(|service| service.is_cloudcores) {
            for (port, entrance) in service.ports.iter().filter_map(|port| Some((port, port.entrance(&listening)?))) {
                let ips = service.cluster_ips.iter().chain(&service.external_ips);
                steering.addresses.extend(ips.map(|ip| ((*ip, port.port).into(), entrance)));
                steering.host_ports.extend(port.node_port.map(|node_port| (node_port, entrance)));
            }
        }
        let others = facts.services.values().filter(|service| !service.is_cloudcores).flat_map(|service| {
            service.cluster_ips.iter().flat_map(|ip| service.ports.iter().map(|port| SocketAddr::new(*ip, port.port)))
        });
        steering.spared =
            others.filter(|address| steering.host_ports.contains_key(&address.port())).take(MAX_SPARED).collect();
        steering
    }

    pub(in crate::relay) fn exit(&self, entrance: Entrance, family: Family) -> Exit {
        // A masquerade would give an outsider this host's address, which the gateway trusts. The relay names the peer.
        if entrance == Entrance::Kubelet {
            return self.exit_without_a_rule();
        }
        let port = self.gateway_ports.tunnel;
        let in_family = |ips: &[IpAddr]| {
            let addresses: Vec<_> = ips.iter().filter(|ip| family.has(**ip)).map(|ip| (*ip, port).into()).collect();
            Some(addresses).filter(|addresses| !addresses.is_empty())
        };
        (in_family(&self.local_gateways).map(Exit::Here))
            .or_else(|| in_family(&self.remote_gateways).map(Exit::Elsewhere))
            .unwrap_or_else(|| self.exit_without_a_rule())
    }

    /// For connections that no rule can deliver: those to loopback, and those in a family that no gateway has.
    pub(in crate::relay) fn exit_without_a_rule(&self) -> Exit {
        if self.local_gateways.is_empty() && self.remote_gateways.is_empty() { Exit::Refused } else { Exit::Relay }
    }

    /// The ready gateways' ports, with those on this host first.
    pub(in crate::relay) fn listeners(&self, entrance: Entrance) -> Vec<SocketAddr> {
        let port = match entrance {
            Entrance::Kubelet => self.gateway_ports.kubelet,
            Entrance::Tunnel => self.gateway_ports.tunnel,
        };
        let ips = self.local_gateways.iter().chain(&self.remote_gateways);
        ips.map(|ip| SocketAddr::new(*ip, port)).collect()
    }

    /// The entrance that `destination` stands for, if any.
    pub(in crate::relay) fn entrance_at(
        &self,
        destination: SocketAddr,
        is_this_host: impl Fn(IpAddr) -> bool,
    ) -> Option<Entrance> {
        let on_host = || self.host_ports.get(&destination.port()).filter(|_| is_this_host(destination.ip()));
        self.addresses.get(&destination).or_else(on_host).copied()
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

    fn gateway(ip: &str, node: &str) -> GatewayPod {
        let is_ready = true;
        GatewayPod { ip: ip.parse().unwrap(), node: node.into(), is_ready, is_stopping: false }
    }

    fn plan(facts: &Facts) -> Steering {
        Steering::plan(facts, "here", StreamPorts { kubelet: 13, tunnel: 14 })
    }

    fn entrances(steering: &Steering) -> Vec<String> {
        let on_host = steering.host_ports.iter().map(|(port, entrance)| format!(":{port} {entrance:?}"));
        on_host.chain(steering.addresses.iter().map(|(address, entrance)| format!("{address} {entrance:?}"))).collect()
    }

    #[test]
    fn every_way_to_cloud_stream_is_steered_and_the_control_link_is_not() {
        let mut facts = facts();
        facts.pods.insert("kubeedge/cloudcore-1".into(), vec!["10.80.0.5".parse().unwrap()]);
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
        facts.pods.insert("kubeedge/cloudcore-1".into(), vec!["10.80.0.5".parse().unwrap()]);
        facts.gateways.push(GatewayPod { is_ready: false, ..gateway("10.80.0.5", "here") });
        assert!(plan(&facts).addresses.is_empty());
    }

    #[test]
    fn a_ready_gateway_on_this_host_comes_first_and_none_means_a_refusal() {
        let at = |text: &str| vec![text.parse().unwrap()];
        let near = gateway("10.80.0.2", "here");
        let far = gateway("10.80.1.2", "there");
        let unready = GatewayPod { is_ready: false, ..gateway("10.80.0.3", "here") };
        for (gateways, entrance, family, expected) in [
            (vec![far.clone(), near.clone()], Entrance::Tunnel, Family::V4, Exit::Here(at("10.80.0.2:14"))),
            (vec![unready.clone(), far.clone()], Entrance::Tunnel, Family::V4, Exit::Elsewhere(at("10.80.1.2:14"))),
            (vec![near.clone()], Entrance::Tunnel, Family::V6, Exit::Relay),
            (vec![near, far], Entrance::Kubelet, Family::V4, Exit::Relay),
            (vec![unready.clone()], Entrance::Kubelet, Family::V4, Exit::Refused),
            (vec![unready], Entrance::Tunnel, Family::V4, Exit::Refused),
        ] {
            assert_eq!(plan(&Facts { gateways, ..facts() }).exit(entrance, family), expected);
        }
    }
}
