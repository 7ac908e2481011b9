//! The set of edge nodes, indexed by name and by address.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use super::index::Index;
use super::service_ports::ServicePorts;
use super::{
    Changes, EDGE_LABEL, LeftOut, Listing, NamePolicy, Names, Node, Owner, Replica, Replicas, Role, Subscription,
};
use crate::config::EDGED_PORT;
use crate::wire::{Address, NodeName};

/// The edge nodes, and whatever else holds addresses in the cluster.
#[derive(Default)]
pub struct Directory {
    index: RwLock<Index>,
    changes: Changes<NodeName>,
    address_changes: Changes<Address>,
    /// Counts the changes that can alter a certificate.
    address_generation: watch::Sender<u64>,
    /// The ranges from which each cloud node's pods get their addresses.
    cloud_pod_ranges: RwLock<HashMap<String, Vec<IpNet>>>,
    unlabelled_edges: RwLock<HashSet<String>>,
    service_ports: RwLock<ServicePorts>,
    replicas: watch::Sender<Replicas>,
    complete: watch::Sender<bool>,
}

impl Directory {
    /// Makes an empty directory.
    pub fn new(policy: NamePolicy) -> Self {
        let directory = Self::default();
        directory.index.write().policy = policy;
        directory
    }

    /// Adds a node, or replaces the one with its name.
    pub fn upsert(&self, node: Node) {
        self.put(&node.name.clone(), Some(&Arc::new(node)));
    }

    /// Removes a node.
    pub fn remove(&self, name: &str) {
        if let Some(node) = self.node(name) {
            self.put(&node.name, None);
        }
    }

    fn put(&self, name: &NodeName, new: Option<&Arc<Node>>) {
        let mut index = self.index.write();
        let old = index.nodes.get(name).cloned();
        // Most updates of a Node change nothing that anyone here follows.
        if old.as_deref().map(without_version) == new.map(|new| without_version(new)) {
            return index.nodes.extend(new.map(|new| (name.clone(), new.clone())));
        }
        let mut affected = index.put(name, new.cloned());
        drop(index);
        affected.insert(name.clone());
        let has_moved = old.as_ref().map(|old| &old.addresses) != new.map(|new| &new.addresses);
        if has_moved {
            self.log_left_out(name);
            self.outdate_certificates();
        }
        self.announce(&affected, old.iter().chain(new).flat_map(|node| &node.addresses));
    }

    /// Replaces what `owner` holds. No edge may be known by those addresses, unless they are only a gateway's.
    pub fn reserve(&self, owner: &Owner, addresses: &[Address]) {
        let mut index = self.index.write();
        if index.holdings.get(owner).map_or(&[][..], Vec::as_slice) == addresses {
            return;
        }
        let old = index.reserve(owner, addresses);
        let affected: BTreeSet<_> =
            old.iter().chain(addresses).flat_map(|address| index.claimants_of(address)).cloned().collect();
        drop(index);
        affected.iter().for_each(|name| self.log_left_out(name));
        if !affected.is_empty() {
            self.outdate_certificates();
        }
        self.announce(&affected, old.iter().chain(addresses));
    }

    /// Replaces the list of gateways.
    pub(crate) fn set_replicas(&self, replicas: Vec<Replica>) {
        self.reserve(&Owner::Gateways, &replicas.iter().map(|replica| replica.ip.into()).collect::<Vec<_>>());
        self.replicas.send_if_modified(|known| known.replace(replicas, Instant::now()));
    }

    /// Returns the list of gateways, and follows it.
    pub(crate) fn replicas(&self) -> watch::Receiver<Replicas> {
        self.replicas.subscribe()
    }

    /// Notes the ranges from which a cloud node's pods get their addresses.
    pub(crate) fn set_cloud_pod_ranges(&self, node: &str, ranges: Vec<IpNet>) {
        match ranges.is_empty() {
            true => self.cloud_pod_ranges.write().remove(node),
            false => self.cloud_pod_ranges.write().insert(node.to_owned(), ranges),
        };
    }

    /// Notes a Node's role, which is `None` once it is deleted.
    pub(crate) fn note_role(&self, node: &str, role: Option<Role>) {
        let is_one = role == Some(Role::UnlabelledEdge);
        let mut edges = self.unlabelled_edges.write();
        let has_changed = if is_one { edges.insert(node.to_owned()) } else { edges.remove(node) };
        if has_changed && is_one {
            warn!(%node, "it looks like a KubeEdge node, but lacks the label {EDGE_LABEL}, so it is neither served nor trusted");
        }
    }

    /// Notes the ports that a Service offers at its external addresses.
    pub(crate) fn set_service_ports(&self, key: &str, service: &Service) {
        let changed = self.service_ports.write().put(key, service);
        changed.into_iter().for_each(|ip| self.address_changes.announce(&ip.into()));
    }

    fn announce<'a>(&self, nodes: &BTreeSet<NodeName>, addresses: impl Iterator<Item = &'a Address>) {
        nodes.iter().for_each(|name| self.changes.announce(name));
        addresses.for_each(|address| self.address_changes.announce(address));
    }

    fn log_left_out(&self, name: &NodeName) {
        let listing = self.index.read().listing(name.as_str());
        for (address, reason) in listing.into_iter().flat_map(|listing| listing.left_out) {
            warn!(node = %name, "{address} is never minted for this node: {reason}");
        }
    }

    /// Notes that every watch has listed its objects. Before that no address is allowed, because its real owner might
    /// not be known yet.
    pub fn mark_complete(&self) {
        self.index.write().complete = true;
        self.complete.send_replace(true);
        self.outdate_certificates();
    }

    fn outdate_certificates(&self) {
        self.address_generation.send_modify(|generation| *generation += 1);
    }

    /// Says whether every watch has listed its objects.
    pub fn is_complete(&self) -> bool {
        *self.complete.borrow()
    }

    /// Waits until every watch has listed its objects.
    pub async fn completed(&self) {
        self.complete.subscribe().wait_for(|complete| *complete).await.ok();
    }

    /// Subscribes to the nodes that are added, removed or changed, or whose addresses may have become allowed or
    /// forbidden.
    pub fn changes(&self) -> Subscription<NodeName> {
        self.changes.subscribe()
    }

    /// Subscribes to the addresses whose owners or nodes change in any way.
    pub fn address_changes(&self) -> Subscription<Address> {
        self.address_changes.subscribe()
    }

    /// Returns the pod ranges of all cloud nodes.
    pub fn cloud_pod_ranges(&self) -> Vec<IpNet> {
        self.cloud_pod_ranges.read().values().flatten().copied().collect()
    }

    /// Returns a counter that grows when the set of allowed addresses may have changed.
    pub fn address_generation(&self) -> watch::Receiver<u64> {
        self.address_generation.subscribe()
    }

    /// Returns the edge node with this name.
    pub fn node(&self, name: &str) -> Option<Arc<Node>> {
        self.index.read().nodes.get(name).cloned()
    }

    /// Says whether the Node with this name belongs to the cloud.
    pub fn is_cloud_node(&self, name: &str) -> bool {
        self.index.read().holdings.contains_key(&Owner::CloudNode(name.to_owned()))
    }

    /// Says whether the Node with this name is KubeEdge's but lacks the edge label.
    pub fn is_unlabelled_edge(&self, name: &str) -> bool {
        self.unlabelled_edges.read().contains(name)
    }

    /// Says whether a cloud node has this address.
    pub fn is_cloud_node_at(&self, ip: IpAddr) -> bool {
        self.index.read().owners.get(&ip.into()).iter().any(|owner| matches!(owner, Owner::CloudNode(_)))
    }

    /// Says whether the API server or a cloud node has this address.
    pub fn is_cloud_host(&self, ip: IpAddr) -> bool {
        self.index.read().owners.get(&ip.into()).iter().any(Owner::is_host)
    }

    /// Says whether the API server has this address.
    pub(crate) fn is_api_server(&self, ip: IpAddr) -> bool {
        self.index.read().owners.get(&ip.into()).iter().any(|owner| matches!(owner, Owner::ApiServer(_)))
    }

    /// Says whether `owner` holds any address.
    pub(crate) fn knows(&self, owner: &Owner) -> bool {
        self.index.read().holdings.contains_key(owner)
    }

    /// Says whether a gateway has this address.
    pub fn is_gateway(&self, address: &Address) -> bool {
        self.index.read().owners.get(address).contains(&Owner::Gateways)
    }

    /// Returns the node's kubelet port, if one of the chart's gateways has written it and cloudStream has not since.
    pub(crate) fn port_from_a_gateway(&self, node: &Node) -> Option<u16> {
        let holder = node.holder.filter(|holder| holder.address.is_some_and(|ip| self.is_gateway(&ip.into())))?;
        node.kubelet_port.filter(|port| *port == holder.shared_port.unwrap_or(EDGED_PORT))
    }

    /// Says whether the address is in a cloud node's pod range.
    pub fn is_in_cloud_pod_range(&self, ip: IpAddr) -> bool {
        self.cloud_pod_ranges.read().values().flatten().any(|range| range.contains(&ip))
    }

    /// Returns the number of edge nodes.
    pub fn count(&self) -> usize {
        self.index.read().nodes.len()
    }

    /// Returns the names of the edge nodes, sorted.
    pub fn names(&self) -> Vec<NodeName> {
        let mut names: Vec<_> = self.index.read().nodes.keys().cloned().collect();
        names.sort_unstable();
        names
    }

    /// Returns the edge nodes, in no order.
    pub(crate) fn nodes(&self) -> Vec<Arc<Node>> {
        self.index.read().nodes.values().cloned().collect()
    }

    /// Returns the names of the cloud nodes that have an API server's address.
    pub(crate) fn api_server_nodes(&self) -> BTreeSet<String> {
        let index = self.index.read();
        let of_api_servers = index.holdings.iter().filter(|(owner, _)| matches!(owner, Owner::ApiServer(_)));
        let owners = of_api_servers.flat_map(|(_, addresses)| addresses).flat_map(|address| index.owners.get(address));
        owners.filter_map(|owner| if let Owner::CloudNode(name) = owner { Some(name.clone()) } else { None }).collect()
    }

    /// Returns a node with its allowed addresses and those that are left out.
    pub fn listing(&self, name: &str) -> Option<Listing> {
        let index = self.index.read();
        index.listing(name).filter(|_| index.complete)
    }

    /// Returns the nodes that may be known by `address`.
    pub fn names_at(&self, address: &Address) -> Option<Names> {
        self.index.read().names_at(address)
    }

    /// Returns those of several nodes at `ip` that have `port` as their kubelet port or have been given it.
    pub fn sharers_on(&self, ip: IpAddr, port: u16) -> Option<Names> {
        self.index.read().names_on(ip, port)
    }

    /// Returns why no edge may be known by `address`, if that is so.
    pub fn objection(&self, address: &Address) -> Option<LeftOut> {
        self.index.read().check(address).err()
    }

    /// Says whether something in the cloud holds `address`.
    pub fn is_reserved(&self, address: &Address) -> bool {
        !self.index.read().owners.get(address).is_empty()
    }

    /// Says whether a Service offers this port at an external address or on its load balancer.
    pub fn is_service_port(&self, target: SocketAddr) -> bool {
        self.service_ports.read().contains(target)
    }

    /// Returns the lowest IP addresses that some edge node may be known by, sorted.
    pub fn fleet_addresses(&self, most: usize) -> Vec<IpAddr> {
        self.index.read().allowed_ips().take(most).collect()
    }
}

fn without_version(node: &Node) -> Node {
    Node { version: None, ..node.clone() }
}

#[cfg(test)]
impl Directory {
    /// Makes a complete directory of these nodes and addresses.
    pub fn of(nodes: &[(&str, &[&str])]) -> Self {
        let directory = Self::new(NamePolicy::default());
        for (name, addresses) in nodes {
            directory.upsert(Node::new(name.parse().unwrap(), addresses.iter().copied()));
        }
        directory.mark_complete();
        directory
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minted(directory: &Directory, name: &str) -> Vec<String> {
        directory.listing(name).unwrap().addresses.iter().map(Address::to_string).collect()
    }

    fn addresses(texts: &[&str]) -> Vec<Address> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn a_bad_address_is_left_out_and_the_node_kept() {
        let bad = [
            "127.0.0.2",
            "::1",
            "::ffff:127.0.0.1",
            "0.0.0.0",
            "169.254.1.1",
            "fe80::1",
            "224.0.0.1",
            "LOCALHOST.localdomain",
            "kubernetes.default",
            "db.prod.svc.cluster.local",
            "*.example",
            "b",
        ];
        let directory = Directory::of(&[("a", &[&bad[..], &["10.0.0.1"]].concat()), ("b", &[])]);
        assert_eq!(minted(&directory, "a"), ["10.0.0.1", "a"]);
        assert_eq!(directory.listing("a").unwrap().left_out.len(), bad.len());
    }

    #[test]
    fn an_address_is_left_out_only_while_it_has_an_owner() {
        let directory = Directory::of(&[("a", &["10.0.0.1"])]);
        let owner = Owner::Service("default/db".into());
        directory.reserve(&owner, &addresses(&["10.0.0.1"]));
        assert_eq!(minted(&directory, "a"), ["a"]);
        assert!(directory.fleet_addresses(9).is_empty());
        directory.reserve(&owner, &[]);
        assert_eq!(minted(&directory, "a"), ["10.0.0.1", "a"]);
    }

    #[test]
    fn an_edge_may_share_a_gateways_host_unless_the_api_server_does_too() {
        let directory = Directory::of(&[("a", &["10.0.0.1"])]);
        let host = addresses(&["10.0.0.1"]);
        directory.reserve(&Owner::Gateways, &host);
        assert_eq!(minted(&directory, "a"), ["10.0.0.1", "a"]);
        directory.reserve(&Owner::ApiServer(String::new()), &host);
        assert_eq!(minted(&directory, "a"), ["a"]);
    }

    #[test]
    fn ranges_narrow_addresses_and_nothing_is_vouched_for_before_the_first_listing() {
        let directory = Directory::new(NamePolicy { address_ranges: vec!["10.0.0.0/8".parse().unwrap()] });
        directory.upsert(Node::new("a".parse().unwrap(), ["10.0.0.1", "192.168.0.1"]));
        assert!(directory.listing("a").is_none() && directory.fleet_addresses(9).is_empty());
        directory.mark_complete();
        assert_eq!(minted(&directory, "a"), ["10.0.0.1", "a"]);
    }

    #[test]
    fn a_status_update_that_changes_nothing_wakes_nobody() {
        let directory = Directory::of(&[("a", &["10.0.0.1", "10.0.0.2", "10.0.0.3"])]);
        let mut changes = directory.changes();
        let generation = directory.address_generation();
        directory.upsert(Node::new("a".parse().unwrap(), ["10.0.0.1", "10.0.0.3", "10.0.0.2"]));
        assert!(changes.take().is_empty() && !generation.has_changed().unwrap());
        directory.remove("a");
        assert!(changes.take().contains("a") && generation.has_changed().unwrap());
        assert!(directory.names_at(&"10.0.0.1".parse().unwrap()).is_none());
    }

    #[test]
    fn a_third_node_on_an_address_wakes_nobody_else() {
        let directory = Directory::of(&[("a", &["10.0.0.1"])]);
        let mut changes = directory.changes();
        for (name, woken) in [("b", 2), ("c", 1)] {
            directory.upsert(Node::new(name.parse().unwrap(), ["10.0.0.1"]));
            assert_eq!(changes.take().len(), woken);
        }
        for (name, woken) in [("a", 1), ("b", 2)] {
            directory.remove(name);
            assert_eq!(changes.take().len(), woken);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// A step is a node, and the address and port that it now has, or its removal.
        #[test]
        fn the_indexes_agree_with_a_scan(
            steps in proptest::collection::vec((0..5u8, proptest::option::weighted(0.8, (1..3u8, 1..3u16))), 0..40),
        ) {
            let directory = Directory::of(&[]);
            for (number, place) in steps {
                let name = format!("n{number}");
                match place {
                    Some((host, port)) => {
                        let mut node = Node::new(name.parse().unwrap(), [format!("10.0.0.{host}").as_str()]);
                        node.kubelet_port = Some(port);
                        directory.upsert(node);
                    }
                    None => directory.remove(&name),
                }
                for (host, port) in [(1, 1), (1, 2), (2, 1), (2, 2)] {
                    let ip = IpAddr::from([10, 0, 0, host]);
                    let mut scanned = directory.names();
                    scanned.retain(|name| directory.node(name.as_str()).unwrap().own_ip == Some(ip));
                    assert_eq!(directory.names_at(&ip.into()).as_deref().unwrap_or_default(), scanned);
                    let is_shared = scanned.len() > 1;
                    scanned.retain(|name| is_shared && directory.node(name.as_str()).unwrap().kubelet_port == Some(port));
                    assert_eq!(directory.sharers_on(ip, port).as_deref().unwrap_or_default(), scanned);
                }
            }
        }
    }
}
