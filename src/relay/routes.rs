//! Which connections the relay captures, and where it may send them.
//!
//! An edge can write its own Node, so the Node's port and annotation are checked before they are used.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures::future::OptionFuture;
use tokio::sync::watch;
use tracing::warn;

use super::reach::ReachRoutes;
use super::steering::{Entrance, Steering, SteeringWatch};
use crate::config::STANDARD_KUBELET_PORT;
use crate::net::is_local_address;
use crate::nodes::{Directory, Holder, Node, TunnelPorts};
use crate::telemetry::Throttle;

/// Of the nodes on one address and port, this many have a say in which gateway is tried first.
const MAX_VOTERS: usize = 16;
const POD_LIST_WAIT: Duration = Duration::from_secs(20);

#[derive(Clone)]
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
    pub reach: Option<ReachRoutes>,
    pub steering_watch: Option<Arc<SteeringWatch>>,
    /// The steering that the rules were last made from.
    pub steering: ArcSwapOption<Steering>,
    pub warnings: Throttle,
}

impl Routes {
    /// Resolves when everything that decides on a target has been listed.
    pub(super) async fn loaded(&self) {
        self.directory.completed().await;
        OptionFuture::from(self.steering_watch.as_deref().map(SteeringWatch::loaded)).await;
        // A relay that may not list pods still serves the kubelet ports.
        let pods = OptionFuture::from(self.reach.as_ref().map(|reach| reach.pods.completed()));
        tokio::time::timeout(POD_LIST_WAIT, pods).await.ok();
    }

    /// Every address that may have a target.
    pub(super) fn addresses(&self) -> BTreeSet<IpAddr> {
        let of_pods = self.reach.iter().flat_map(|reach| reach.pods.ips());
        self.directory.fleet_addresses(usize::MAX).into_iter().chain(of_pods).collect()
    }

    pub(super) fn targets_at(&self, ip: IpAddr) -> BTreeSet<SocketAddr> {
        let names = self.directory.names_at(&ip.into());
        let nodes = names.iter().flat_map(|names| names.iter()).filter_map(|name| self.directory.node(name.as_str()));
        let reached = self.reach.iter().flat_map(|reach| reach.ports_at(ip));
        let targets = nodes.flat_map(|node| self.ports_of(&node)).chain(reached).map(|port| SocketAddr::new(ip, port));
        // Capturing our own dial would loop.
        let is_gateway = |target: &SocketAddr| {
            self.policy.extra_gateways.contains(target)
                || (target.port() == self.policy.gateway_port && self.directory.is_gateway(&ip.into()))
        };
        targets.filter(|target| !is_gateway(target)).collect()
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

    /// Where the connection goes instead, if `destination` is one of cloudStream's.
    pub(super) fn steered(&self, destination: SocketAddr) -> Option<(Entrance, Vec<SocketAddr>)> {
        let steering = self.steering.load_full()?;
        let entrance = steering.entrance_at(destination, is_local_address)?;
        Some((entrance, steering.listeners(entrance)))
    }

    /// The nodes whose kubelet is expected at `destination`.
    pub(super) fn kubelets_at(&self, destination: SocketAddr) -> Vec<Arc<Node>> {
        let (ip, port) = (destination.ip(), destination.port());
        let Some(all) = self.directory.names_at(&ip.into()) else { return Vec::new() };
        let names = self.directory.sharers_on(ip, port).unwrap_or(all);
        let nodes = names.iter().take(MAX_VOTERS).filter_map(|name| self.directory.node(name.as_str()));
        nodes.filter(|node| self.ports_of(node).any(|own| own == port)).collect()
    }

    /// The gateway that holds a node's tunnel comes first. Any other can at least say why the node is
    /// unreachable.
    pub(super) fn gateways_for(&self, nodes: &[Arc<Node>], dialled_port: u16) -> Vec<SocketAddr> {
        let holders: Vec<_> = nodes.iter().filter_map(|node| Holder::of(node)?.address).collect();
        let record = self.record.borrow();
        let recorded = record.keys().map(|ip| SocketAddr::new(*ip, self.policy.gateway_port));
        let mut gateways: Vec<_> = self.policy.extra_gateways.iter().copied().chain(recorded).collect();
        gateways.sort_by_key(|gateway| {
            let port = record.get(&gateway.ip()).copied();
            // Then the one whose port was dialled, then the newest, which has the highest port.
            std::cmp::Reverse((holders.contains(&gateway.ip()), port == Some(dialled_port), port.unwrap_or(u16::MAX)))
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
        directory.reserve(&Owner::CloudNode("cloud".into()), &["10.0.0.50".parse().unwrap()]);
        let record = [("10.0.0.3", 10351), ("10.0.0.4", 10352)].map(|(ip, port)| (ip.parse().unwrap(), port));
        let policy = Policy { ports: 10350..=19999, capture_10250, gateway_port: 10003, extra_gateways: Vec::new() };
        Routes {
            directory,
            record: watch::channel(record.into()).1,
            policy,
            reach: None,
            steering_watch: None,
            steering: ArcSwapOption::empty(),
            warnings: Throttle::default(),
        }
    }

    fn targets(routes: &Routes) -> Vec<String> {
        texts(routes.addresses().into_iter().flat_map(|ip| routes.targets_at(ip)))
    }

    fn texts(addresses: impl IntoIterator<Item = SocketAddr>) -> Vec<String> {
        addresses.into_iter().map(|address| address.to_string()).collect()
    }

    #[test]
    fn neither_a_cloud_node_nor_an_unrelated_port_is_captured() {
        assert_eq!(targets(&routes(false)), ["192.168.1.100:10351", "192.168.1.101:10352", "[fd00::a]:10351"]);
        let with_10250 = targets(&routes(true));
        assert!(with_10250.contains(&"192.168.1.100:10250".into()) && !with_10250.contains(&"10.0.0.50:10250".into()));
    }

    #[test]
    fn the_holder_comes_first_and_a_foreign_address_never() {
        let routes = routes(false);
        let gateways = |destination: &str| {
            let destination = destination.parse().unwrap();
            texts(routes.gateways_for(&routes.kubelets_at(destination), destination.port()))
        };
        assert_eq!(gateways("[fd00::a]:10351"), ["10.0.0.4:10003", "10.0.0.3:10003"]);
        assert_eq!(gateways("192.168.1.101:10352"), ["10.0.0.4:10003", "10.0.0.3:10003"]);
        assert!(routes.kubelets_at("10.0.0.60:5432".parse().unwrap()).is_empty());
    }
}
