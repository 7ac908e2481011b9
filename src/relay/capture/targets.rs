//! Which of the edges' addresses and ports are captured, and which gateways a connection to one may go to.
//!
//! An edge can write its own Node, so the Node's port and annotation are checked before they are used.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::config::{KUBELET_PORT, PortRange, STANDARD_KUBELET_PORT};
use crate::nodes::{Directory, Node, Replica, Replicas};
use crate::reach::ReachAddresses;
use crate::wire::NodeName;

/// Of the nodes on one address and port, this many have a say in which gateway is tried first.
const MAX_VOTERS: usize = 16;

/// The operator's part in what is captured.
#[derive(Clone, clap::Args)]
pub(crate) struct Policy {
    /// Kubelet ports that may be captured, besides those in the tunnelport record
    #[arg(long, value_name = "FIRST-LAST", default_value = "10350-19999")]
    pub ports: PortRange,
    /// Also capture edge addresses on port 10250, where prometheus-operator scrapes
    #[arg(long)]
    pub capture_10250: bool,
    /// A gateway that the tunnelport record does not list; repeatable
    #[arg(long = "gateway", value_name = "IP:PORT")]
    pub extra_gateways: Vec<SocketAddr>,
    /// The kubelet port of the gateways in the record or behind the Service
    #[arg(long, value_name = "PORT", default_value_t = KUBELET_PORT)]
    pub gateway_port: u16,
}

/// Everything that the targets depend on.
pub(in crate::relay) struct Facts<'a> {
    pub policy: &'a Policy,
    pub directory: &'a Directory,
    pub replicas: Replicas,
    pub reach: Option<&'a ReachAddresses>,
    pub may_be_this_host: fn(IpAddr) -> bool,
    /// cloudStream still serves the nodes whose tunnels are not at a gateway.
    pub leaves_nodes_to_cloud_stream: bool,
}

impl Facts<'_> {
    /// Returns every address that may have a target.
    pub(in crate::relay) fn addresses(&self) -> BTreeSet<IpAddr> {
        let of_pods = self.reach.iter().flat_map(|reach| reach.pods.ips());
        self.directory.fleet_addresses(usize::MAX).into_iter().chain(of_pods).collect()
    }

    /// Returns the destinations at `ip` whose connections are redirected to the relay.
    pub(in crate::relay) fn targets_at(&self, ip: IpAddr) -> BTreeSet<SocketAddr> {
        if self.leaves_nodes_to_cloud_stream {
            let held = self.nodes_at(ip).filter_map(|node| self.directory.port_from_a_gateway(&node));
            return held.filter(|port| self.allows(*port)).map(|port| SocketAddr::new(ip, port)).collect();
        }
        let reached = self.reach.map(|reach| reach.ports_at(ip));
        let reached = reached.filter(|ports| !ports.is_empty() && !(self.may_be_this_host)(ip)).unwrap_or_default();
        let ports = self.nodes_at(ip).flat_map(|node| self.ports_of(&node)).chain(reached);
        // Capturing our own dial would loop.
        let is_gateway = |target: &SocketAddr| {
            self.policy.extra_gateways.contains(target)
                || (target.port() == self.policy.gateway_port && self.directory.is_gateway(&ip.into()))
        };
        ports.map(|port| SocketAddr::new(ip, port)).filter(|target| !is_gateway(target)).collect()
    }

    /// Returns the nodes at `ip` whose kubelet port may not be captured, each with that port.
    pub(in crate::relay) fn left_out_at(&self, ip: IpAddr) -> impl Iterator<Item = (NodeName, u16)> {
        let with_ports = self.nodes_at(ip).filter_map(|node| Some((node.name.clone(), node.kubelet_port?)));
        with_ports.filter(|(_, port)| *port != 0 && !self.allows(*port))
    }

    fn nodes_at(&self, ip: IpAddr) -> impl Iterator<Item = Arc<Node>> {
        let names = self.directory.names_at(&ip.into()).map_or_else(Vec::new, |names| names.to_vec());
        names.into_iter().filter_map(|name| self.directory.node(name.as_str()))
    }

    fn allows(&self, port: u16) -> bool {
        self.policy.ports.0.contains(&port) || self.replicas.has_port(port)
    }

    fn ports_of(&self, node: &Node) -> impl Iterator<Item = u16> + use<> {
        let own = node.kubelet_port.filter(|port| self.allows(*port));
        own.into_iter().chain(self.policy.capture_10250.then_some(STANDARD_KUBELET_PORT))
    }

    /// The nodes whose kubelet is expected at `destination`.
    pub(in crate::relay) fn kubelets_at(&self, destination: SocketAddr) -> Vec<Arc<Node>> {
        let ip = destination.ip();
        let port = destination.port();
        let Some(all) = self.directory.names_at(&ip.into()) else { return Vec::new() };
        let names = self.directory.sharers_on(ip, port).unwrap_or(all);
        let nodes = names.iter().take(MAX_VOTERS).filter_map(|name| self.directory.node(name.as_str()));
        nodes.filter(|node| self.ports_of(node).any(|own| own == port)).collect()
    }

    /// The gateway that holds a node's tunnel comes first. Any other can at least say why the node is
    /// unreachable.
    pub(in crate::relay) fn gateways_for(&self, nodes: &[Arc<Node>], dialled_port: u16) -> Vec<SocketAddr> {
        let holders: Vec<_> = nodes.iter().filter_map(|node| node.holder?.address).collect();
        let recorded = self.replicas.all().map(|it| SocketAddr::new(it.ip, self.policy.gateway_port));
        let mut gateways: Vec<_> = self.policy.extra_gateways.iter().copied().chain(recorded).collect();
        // One that is starting would hold the connection, and one on a dead host takes seconds to fail.
        let is_up = |it: &SocketAddr| self.replicas.get(it.ip()).is_none_or(Replica::may_hold_tunnels);
        if gateways.iter().any(is_up) {
            gateways.retain(|gateway| is_up(gateway) || holders.contains(&gateway.ip()));
        }
        gateways.sort_by_key(|gateway| {
            let replica = self.replicas.get(gateway.ip());
            let (port, stays) = (replica.map(Replica::kubelet_port), !replica.is_some_and(Replica::is_stopping));
            // Then those that stay, the one whose port was dialled, and the newest, which has the highest port.
            Reverse((holders.contains(&gateway.ip()), stays, port == Some(dialled_port), port.unwrap_or(u16::MAX)))
        });
        gateways
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::{Holder, Owner, Source};

    fn with_facts<T>(adjust: impl FnOnce(&mut Policy), decide: impl FnOnce(Facts<'_>) -> T) -> T {
        let directory = Directory::of(&[]);
        for (name, addresses, port, holder) in [
            ("a", &["192.168.1.100", "fd00::a"][..], 10351, "10.0.0.4"),
            ("cloud-twin", &["10.0.0.50"], 10351, "10.0.0.3"),
            ("liar", &["192.168.1.101"], 10352, "203.0.113.9"),
            ("hijacker", &["10.0.0.60"], 5432, "10.0.0.3"),
        ] {
            let mut node = Node::new(name.parse().unwrap(), addresses.iter().copied());
            node.kubelet_port = Some(port);
            node.holder = Some(Holder::new(holder.parse().ok(), None));
            directory.upsert(node);
        }
        directory.reserve(&Owner::CloudNode("cloud".into()), &["10.0.0.50".parse().unwrap()]);
        let replicas = Replicas::of(&[(3, Source::Record { port: 10351 }), (4, Source::Record { port: 10352 })]);
        let ports = PortRange(10350..=19999);
        let mut policy = Policy { ports, capture_10250: false, gateway_port: 10003, extra_gateways: Vec::new() };
        adjust(&mut policy);
        decide(Facts {
            policy: &policy,
            directory: &directory,
            replicas,
            reach: None,
            may_be_this_host: |_| false,
            leaves_nodes_to_cloud_stream: false,
        })
    }

    fn texts(addresses: impl IntoIterator<Item = SocketAddr>) -> Vec<String> {
        addresses.into_iter().map(|address| address.to_string()).collect()
    }

    #[test]
    fn neither_a_cloud_node_nor_an_unrelated_port_is_captured() {
        let targets = |facts: Facts<'_>| texts(facts.addresses().into_iter().flat_map(|ip| facts.targets_at(ip)));
        assert_eq!(with_facts(|_| {}, targets), ["192.168.1.100:10351", "192.168.1.101:10352", "[fd00::a]:10351"]);
        let with_10250 = with_facts(|policy| policy.capture_10250 = true, targets);
        assert!(with_10250.contains(&"192.168.1.100:10250".into()) && !with_10250.contains(&"10.0.0.50:10250".into()));
    }

    #[test]
    fn before_the_takeover_only_a_port_that_a_gateway_has_written_is_captured() {
        let targets = |facts: Facts<'_>| {
            let facts = Facts { leaves_nodes_to_cloud_stream: true, ..facts };
            facts.directory.reserve(&Owner::Gateways, &["10.0.0.4".parse().unwrap()]);
            let mut moved = Node::new("moved".parse().unwrap(), ["192.168.1.102"]);
            (moved.kubelet_port, moved.holder) = (Some(10350), Some(Holder::new("10.0.0.4".parse().ok(), None)));
            facts.directory.upsert(moved);
            texts(facts.addresses().into_iter().flat_map(|ip| facts.targets_at(ip)))
        };
        assert_eq!(with_facts(|policy| policy.capture_10250 = true, targets), ["192.168.1.102:10350"]);
    }

    #[test]
    fn the_holder_comes_first_and_a_foreign_address_never() {
        let gateways = |to: &str| {
            let to = to.parse().unwrap();
            with_facts(|_| {}, |facts| texts(facts.gateways_for(&facts.kubelets_at(to), to.port())))
        };
        assert_eq!(gateways("[fd00::a]:10351"), ["10.0.0.4:10003", "10.0.0.3:10003"]);
        assert_eq!(gateways("192.168.1.101:10352"), ["10.0.0.4:10003", "10.0.0.3:10003"]);
        assert!(with_facts(|_| {}, |facts| facts.kubelets_at("10.0.0.60:5432".parse().unwrap()).is_empty()));
    }
}
