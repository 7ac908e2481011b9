//! Which connections the relay captures, and where it may send them.
//!
//! An edge can write its own Node, so the Node's port and annotation are checked before they are used.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use tokio::sync::watch;
use tracing::warn;

use crate::nodes::{Directory, Holder, Node, TunnelPorts};
use crate::telemetry::Throttle;
use crate::wire::Address;

/// Where prometheus-operator scrapes, whatever the Node says.
const STANDARD_KUBELET_PORT: u16 = 10250;

pub(crate) struct Policy {
    /// Kubelet ports that may be captured, besides those in the `tunnelport` record.
    pub ports: RangeInclusive<u16>,
    pub capture_10250: bool,
    /// The port of the gateways in the record.
    pub gateway_port: u16,
    pub extra_gateways: Vec<SocketAddr>,
}

pub(super) struct Routes {
    pub directory: Arc<Directory>,
    pub record: watch::Receiver<TunnelPorts>,
    pub policy: Policy,
    pub warnings: Throttle,
}

impl Routes {
    pub(super) fn targets(&self) -> BTreeSet<SocketAddr> {
        let mut targets = BTreeSet::new();
        for listing in self.directory.names().iter().filter_map(|name| self.directory.listing(name.as_str())) {
            for port in self.ports_of(&listing.node) {
                let ips = listing
                    .addresses
                    .iter()
                    .filter_map(|address| if let Address::Ip(ip) = address { Some(*ip) } else { None });
                targets.extend(ips.map(|ip| SocketAddr::new(ip, port)));
            }
        }
        // Capturing our own dial would loop.
        targets.retain(|target| !self.policy.extra_gateways.contains(target));
        targets
    }

    fn ports_of(&self, node: &Node) -> impl Iterator<Item = u16> + use<> {
        let own = node.kubelet_port.filter(|port| {
            let allowed =
                self.policy.ports.contains(port) || self.record.borrow().values().any(|recorded| recorded == port);
            if !allowed && *port != 0 && self.warnings.allow() {
                warn!(node = %node.name, "its kubelet port {port} is outside --ports, and is not captured");
            }
            allowed
        });
        own.into_iter().chain(self.policy.capture_10250.then_some(STANDARD_KUBELET_PORT))
    }

    /// The gateway that holds the node's tunnel comes first. Any other can at least say why the node is
    /// unreachable.
    pub(super) fn gateways_for(&self, destination: SocketAddr) -> Vec<SocketAddr> {
        let mut nodes = self.directory.nodes_at(&destination.ip().into());
        nodes.retain(|node| self.ports_of(node).any(|port| port == destination.port()));
        if nodes.is_empty() {
            return Vec::new();
        }
        let holders: Vec<_> = nodes.iter().filter_map(|node| Holder::of(node)?.address).collect();
        let record = self.record.borrow();
        let recorded = record.keys().map(|ip| SocketAddr::new(*ip, self.policy.gateway_port));
        let mut gateways: Vec<_> = self.policy.extra_gateways.iter().copied().chain(recorded).collect();
        gateways.sort_by_key(|gateway| {
            let port = record.get(&gateway.ip()).copied();
            // Then the one whose port was dialled, then the newest, which has the highest port.
            std::cmp::Reverse((
                holders.contains(&gateway.ip()),
                port == Some(destination.port()),
                port.unwrap_or(u16::MAX),
            ))
        });
        gateways
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::Owner;

    fn routes(capture_10250: bool) -> Routes {
        let directory = Arc::new(Directory::of(&[]));
        for (name, addresses, port, holder) in [
            ("a", &["192.168.1.100", "fd00::a"][..], 10351, "10.0.0.4"),
            ("cloud-twin", &["10.0.0.50"], 10351, "10.0.0.3"),
            ("liar", &["192.168.1.101"], 10352, "203.0.113.9"),
            ("hijacker", &["10.0.0.60"], 5432, "10.0.0.3"),
        ] {
            let mut node = Node::new(name.parse().unwrap(), addresses.iter().copied());
            (node.kubelet_port, node.holder) = (Some(port), Some(Holder::new(holder.parse().ok(), None).encode()));
            directory.upsert(node);
        }
        directory.reserve(Owner::CloudNode("cloud".into()), vec!["10.0.0.50".parse().unwrap()]);
        let record = [("10.0.0.3", 10351), ("10.0.0.4", 10352)].map(|(ip, port)| (ip.parse().unwrap(), port));
        let policy = Policy { ports: 10350..=19999, capture_10250, gateway_port: 10003, extra_gateways: Vec::new() };
        Routes { directory, record: watch::channel(record.into()).1, policy, warnings: Throttle::default() }
    }

    fn texts(addresses: impl IntoIterator<Item = SocketAddr>) -> Vec<String> {
        addresses.into_iter().map(|address| address.to_string()).collect()
    }

    #[test]
    fn neither_a_cloud_node_nor_an_unrelated_port_is_captured() {
        assert_eq!(texts(routes(false).targets()), ["192.168.1.100:10351", "192.168.1.101:10352", "[fd00::a]:10351"]);
        let with_10250 = texts(routes(true).targets());
        assert!(with_10250.contains(&"192.168.1.100:10250".into()) && !with_10250.contains(&"10.0.0.50:10250".into()));
    }

    #[test]
    fn the_holder_comes_first_and_a_foreign_address_never() {
        let gateways = |destination: &str| texts(routes(false).gateways_for(destination.parse().unwrap()));
        assert_eq!(gateways("[fd00::a]:10351"), ["10.0.0.4:10003", "10.0.0.3:10003"]);
        assert_eq!(gateways("192.168.1.101:10352"), ["10.0.0.4:10003", "10.0.0.3:10003"]);
        assert!(gateways("10.0.0.60:5432").is_empty());
    }
}
