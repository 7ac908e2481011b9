//! Which node ports and pod ports the relay captures, and whose they are.
//!
//! Edges report their own addresses and their pods', so an address is captured only if nothing in the cloud is
//! known to hold it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use parking_lot::RwLock;
use tracing::warn;

use super::links::on_link_ranges;
use crate::nodes::{Directory, NamePolicy, Names, some_names};
use crate::pods::{Pod, PodTable};
use crate::wire::NodeName;

/// What the relay's flags let it capture for reach.
pub(crate) struct ReachPolicy {
    pub node_ports: Vec<u16>,
    pub pods: bool,
    pub ranges: Vec<IpNet>,
}

/// The relay's view of the addresses that reach captures.
pub(crate) struct ReachAddresses {
    policy: ReachPolicy,
    pub(super) directory: Arc<Directory>,
    pub pods: Arc<PodTable>,
    /// Sorted, and without overlaps. They are set once the pods are listed, and nothing is captured before that.
    cloud_ranges: RwLock<Option<Vec<IpNet>>>,
}

/// A node, and the route on which the gateway carries a connection there.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Reached {
    pub node: NodeName,
    pub path: String,
}

/// Why a captured connection has no single node. The words are for its caller.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Unresolved {
    #[error("{0} is no longer a port of an edge node or of a labelled pod")]
    Gone(SocketAddr),
    #[error(
        "{} edge nodes use the address {ip} ({}), so the connection could be for any of them. Use the /reach routes on \
         the kubelet port, which name the node",
        nodes.len(), some_names(nodes)
    )]
    Shared { ip: IpAddr, nodes: Vec<NodeName> },
}

/// What the edges report at one address.
struct Holders {
    nodes: Option<Names>,
    pods: Vec<Arc<Pod>>,
}

impl ReachAddresses {
    /// Makes a view with no pods in it yet.
    pub(crate) fn new(policy: ReachPolicy, directory: Arc<Directory>) -> Self {
        Self { policy, directory, pods: Arc::default(), cloud_ranges: RwLock::default() }
    }

    /// Reads again which ranges are the cloud's: those of its pods, and those on this host's links. Says whether they
    /// have changed, as they do when they are first read.
    pub(crate) async fn refresh_cloud_ranges(&self) -> bool {
        if !self.pods.is_complete() {
            return false;
        }
        let on_link = on_link_ranges().await;
        let has_changed = self.set_cloud_ranges(match &on_link {
            Ok(on_link) => [&self.directory.cloud_pod_ranges()[..], on_link].concat(),
            Err(_) => vec![IpNet::V4(Ipv4Net::default()), IpNet::V6(Ipv6Net::default())],
        });
        if let (Err(error), true) = (on_link, has_changed) {
            warn!(
                "{error:#}. Any address may be a neighbour's, so none is captured for reach; let the relay read /proc/net"
            );
        }
        has_changed
    }

    fn set_cloud_ranges(&self, ranges: impl IntoIterator<Item = IpNet>) -> bool {
        let ranges = Some(IpNet::aggregate(&ranges.into_iter().collect()));
        let mut current = self.cloud_ranges.write();
        std::mem::replace(&mut *current, ranges) != *current
    }

    /// Returns the ports that are captured at `ip`.
    pub(crate) fn ports_at(&self, ip: IpAddr) -> Vec<u16> {
        let Some(Holders { nodes, pods }) = self.holders(ip) else { return Vec::new() };
        let of_pods = pods.iter().filter(|_| self.policy.pods).flat_map(|pod| pod.reachable_ports());
        let mut ports: Vec<_> =
            self.policy.node_ports.iter().filter(|_| nodes.is_some()).chain(of_pods).copied().collect();
        ports.retain(|port| !self.directory.is_service_port((ip, *port).into()));
        ports
    }

    pub(super) fn resolve(&self, destination: SocketAddr) -> Result<Reached, Unresolved> {
        let ip = destination.ip();
        let port = destination.port();
        let unknown = || Unresolved::Gone(destination);
        let Holders { nodes, pods } =
            self.holders(ip).filter(|_| !self.directory.is_service_port(destination)).ok_or_else(unknown)?;
        let all = nodes.iter().flat_map(|names| names.iter()).chain(pods.iter().map(|pod| &pod.node));
        let all: BTreeSet<_> = all.collect();
        if all.len() > 1 {
            return Err(Unresolved::Shared { ip, nodes: all.into_iter().cloned().collect() });
        }
        let pod = pods.iter().find(|pod| self.policy.pods && pod.reachable_ports().contains(&port));
        let path = match pod {
            Some(pod) => format!("/relay/pods/{}/{port}", pod.key),
            None if nodes.is_some() && self.policy.node_ports.contains(&port) => format!("/relay/ports/{port}"),
            None => return Err(unknown()),
        };
        Ok(Reached { node: all.first().copied().ok_or_else(unknown)?.clone(), path })
    }

    /// `None` if the address may be the cloud's.
    fn holders(&self, ip: IpAddr) -> Option<Holders> {
        let mut pods = self.pods.at(ip);
        pods.retain(|pod| !self.directory.is_unlabelled_edge(pod.node.as_str()));
        let is_edges = self.policy.ranges.iter().any(|range| range.contains(&ip))
            && NamePolicy::default().check(&ip.into()).is_ok()
            && !self.directory.is_reserved(&ip.into())
            && self.is_outside_cloud_ranges(ip)
            && pods.iter().all(|pod| self.directory.node(pod.node.as_str()).is_some());
        is_edges.then(|| Holders { nodes: self.directory.names_at(&ip.into()), pods })
    }

    fn is_outside_cloud_ranges(&self, ip: IpAddr) -> bool {
        self.cloud_ranges.read().as_ref().is_some_and(|ranges| {
            ranges.get(ranges.partition_point(|range| range.broadcast() < ip)).is_none_or(|range| !range.contains(&ip))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::nodes::{Owner, Role};

    /// A pod is its name, node, address and whether it is labelled. Each declares 8080 and the UDP port 53.
    fn routes(pods: &[(&str, &str, &str, bool)]) -> ReachAddresses {
        let directory =
            Directory::of(&[("a", &["192.168.201.1"]), ("b", &["192.168.202.1"]), ("c", &["192.168.202.1"])]);
        directory.reserve(&Owner::Service("default/db".into()), &["10.96.0.7".parse().unwrap()]);
        let ranges = ["10.0.0.0/8", "192.168.0.0/16", "127.0.0.0/8"].map(|range| range.parse().unwrap()).into();
        let routes =
            ReachAddresses::new(ReachPolicy { node_ports: vec![9100], pods: true, ranges }, Arc::new(directory));
        routes.set_cloud_ranges(["10.244.9.0/24", "fd00::/8", "10.244.1.0/24"].map(|range| range.parse().unwrap()));
        for (name, node, ip, is_labelled) in pods {
            let ports = json!([{ "containerPort": 8080 }, { "containerPort": 53, "protocol": "UDP" }]);
            let pod = json!({
                "metadata": { "name": name, "namespace": "ns", "labels": { "edgegate/reach": is_labelled.to_string() } },
                "spec": { "nodeName": node, "containers": [{ "name": "main", "ports": ports }] },
                "status": { "podIP": ip },
            });
            routes.pods.put(&format!("ns/{name}"), Pod::of(&serde_json::from_value(pod).unwrap()));
        }
        routes
    }

    #[test]
    fn only_listed_node_ports_and_declared_ports_of_labelled_pods_are_captured() {
        let routes = routes(&[
            ("web", "a", "10.201.0.2", true),
            ("plain", "a", "10.201.0.3", false),
            ("host", "a", "192.168.201.1", true),
        ]);
        for (ip, ports) in [("10.201.0.2", &[8080][..]), ("10.201.0.3", &[]), ("192.168.201.1", &[9100, 8080])] {
            assert_eq!(routes.ports_at(ip.parse().unwrap()), ports);
        }
        for (destination, path) in
            [("192.168.201.1:9100", "/relay/ports/9100"), ("192.168.201.1:8080", "/relay/pods/ns/host/8080")]
        {
            assert_eq!(
                routes.resolve(destination.parse().unwrap()),
                Ok(Reached { node: "a".parse().unwrap(), path: path.into() })
            );
        }
        assert!(routes.resolve("10.201.0.2:9100".parse().unwrap()).is_err());
    }

    #[test]
    fn an_edge_draws_no_cloud_address_to_itself() {
        for ip in ["10.96.0.7", "10.244.1.5", "10.244.9.255", "10.200.0.9", "203.0.113.9", "127.0.0.1"] {
            let routes = routes(&[("liar", "a", ip, true), ("real", "cloud", "10.200.0.9", false)]);
            assert!(routes.ports_at(ip.parse().unwrap()).is_empty(), "{ip}");
            assert!(routes.resolve(SocketAddr::new(ip.parse().unwrap(), 8080)).is_err(), "{ip}");
        }
        let routes = routes(&[("real", "cloud", "192.168.201.1", false)]);
        assert!(routes.ports_at("192.168.201.1".parse().unwrap()).is_empty());
    }

    #[test]
    fn a_pod_on_an_edge_without_its_label_is_not_the_clouds() {
        let routes = routes(&[("web", "a", "10.201.0.2", true), ("twin", "stray", "10.201.0.2", false)]);
        for (role, ports) in [(Role::Cloud, &[][..]), (Role::UnlabelledEdge, &[8080])] {
            routes.directory.note_role("stray", Some(role));
            assert_eq!(routes.ports_at("10.201.0.2".parse().unwrap()), ports);
        }
    }

    #[test]
    fn a_load_balancer_keeps_its_own_ports_and_no_others() {
        let routes = routes(&[("host", "a", "192.168.201.1", true)]);
        let target: SocketAddr = "192.168.201.1:8080".parse().unwrap();
        let service = json!({
            "spec": { "ports": [{ "port": 8080 }] },
            "status": { "loadBalancer": { "ingress": [{ "ip": target.ip() }] } },
        });
        for (service, ports) in [(service, &[9100][..]), (json!({}), &[9100, 8080])] {
            routes.directory.set_service_ports("ns/web", &serde_json::from_value(service).unwrap());
            assert_eq!(routes.ports_at(target.ip()), ports);
            assert_eq!(routes.resolve(target).is_ok(), ports.contains(&8080));
        }
    }

    #[test]
    fn an_address_that_two_edges_share_is_refused_with_both_names() {
        let routes = routes(&[("one", "a", "10.201.0.2", true), ("two", "b", "10.201.0.2", false)]);
        for (destination, names) in [("10.201.0.2:8080", ["a", "b"]), ("192.168.202.1:9100", ["b", "c"])] {
            let destination: SocketAddr = destination.parse().unwrap();
            assert_eq!(routes.ports_at(destination.ip()), [destination.port()]);
            let nodes = names.map(|name| name.parse().unwrap()).into();
            assert_eq!(routes.resolve(destination), Err(Unresolved::Shared { ip: destination.ip(), nodes }));
        }
    }
}
