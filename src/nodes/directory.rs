//! The set of edge nodes, indexed by name and by address.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::{broadcast, watch};
use tracing::warn;

use super::{LeftOut, NamePolicy};
use crate::wire::{Address, NodeName};

/// Bounds the size of a node's certificate, and its share of the fleet's.
const MAX_ADDRESSES: usize = 32;
/// A subscriber that falls further behind than this must look at every node again.
const CHANGE_BACKLOG: usize = 1024;

/// An edge node as it describes itself. Nothing here is trusted yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    /// The port that the API server dials.
    pub kubelet_port: Option<u16>,
    /// The annotation in which a gateway names itself as the holder of this node's tunnel.
    pub holder: Option<String>,
    addresses: Vec<Address>,
    unusable: Vec<(String, LeftOut)>,
}

impl Node {
    pub fn new<'a>(name: NodeName, reported: impl IntoIterator<Item = &'a str>) -> Self {
        let mut addresses: Vec<Address> = name.as_str().parse().into_iter().collect();
        let mut unusable = Vec::new();
        for text in reported {
            let mut leave_out = |reason| {
                if unusable.len() < MAX_ADDRESSES {
                    unusable.push((text.escape_debug().take(253).collect(), reason));
                }
            };
            match text.parse() {
                Ok(address) if addresses.contains(&address) => {}
                Ok(address) if addresses.len() < MAX_ADDRESSES => addresses.push(address),
                Ok(_) => leave_out(LeftOut::TooMany(MAX_ADDRESSES)),
                Err(_) => leave_out(LeftOut::Malformed),
            }
        }
        addresses.sort();
        addresses.shrink_to_fit();
        Self { name, kubelet_port: None, holder: None, addresses, unusable }
    }
}

/// A node's addresses, divided into those it may be known by and the rest.
#[derive(Debug)]
pub struct Listing {
    pub node: Arc<Node>,
    pub addresses: Vec<Address>,
    pub left_out: Vec<(String, LeftOut)>,
}

/// Something other than an edge node that holds addresses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    ApiServer(String),
    Service(String),
    CloudNode(String),
    Gateways,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ApiServer(_) => f.write_str("the API server"),
            Self::Service(name) => write!(f, "the Service {name}"),
            Self::CloudNode(name) => write!(f, "the non-edge node {name}"),
            Self::Gateways => f.write_str("a gateway"),
        }
    }
}

/// A node was added, removed or changed, or one of its addresses may have become allowed or forbidden.
#[derive(Clone, Debug)]
pub struct Change(pub NodeName);

pub struct Directory {
    index: RwLock<Index>,
    changes: broadcast::Sender<Change>,
    /// Counts the changes that can alter a certificate.
    address_generation: watch::Sender<u64>,
    complete: watch::Sender<bool>,
}

impl Directory {
    pub fn new(policy: NamePolicy) -> Self {
        Self {
            index: RwLock::new(Index { policy, ..Index::default() }),
            changes: broadcast::Sender::new(CHANGE_BACKLOG),
            address_generation: watch::Sender::new(0),
            complete: watch::Sender::new(false),
        }
    }

    pub fn upsert(&self, node: Node) {
        let node = Arc::new(node);
        let mut index = self.index.write();
        let old = index.nodes.insert(node.name.clone(), node.clone());
        let old_addresses = match &old {
            Some(old) if *old == node => return,
            Some(old) => &old.addresses[..],
            None => &[],
        };
        let mut affected = BTreeSet::from([node.name.clone()]);
        let moved = old_addresses != node.addresses;
        if moved {
            reindex(&mut index.claimants, &node.name, old_addresses, &node.addresses);
            affected.extend(index.claimants_of(old_addresses.iter().chain(&node.addresses)));
        }
        drop(index);
        if moved {
            self.log_left_out(&node.name);
        }
        self.announce(affected, moved);
    }

    pub fn remove(&self, name: &str) {
        let mut index = self.index.write();
        let Some(old) = index.nodes.remove(name) else { return };
        let affected = index.claimants_of(&old.addresses);
        reindex(&mut index.claimants, &old.name, &old.addresses, &[]);
        drop(index);
        self.announce(affected, true);
    }

    /// Replaces what `owner` holds. No edge may be known by those addresses.
    pub fn reserve(&self, owner: Owner, addresses: Vec<Address>) {
        let mut index = self.index.write();
        let old = index.holdings.get(&owner).cloned().unwrap_or_default();
        if old == addresses {
            return;
        }
        reindex(&mut index.owners, &owner, &old, &addresses);
        let affected = index.claimants_of(old.iter().chain(&addresses));
        match addresses.is_empty() {
            true => index.holdings.remove(&owner),
            false => index.holdings.insert(owner, addresses),
        };
        drop(index);
        affected.iter().for_each(|name| self.log_left_out(name));
        self.announce(affected, true);
    }

    fn announce(&self, affected: BTreeSet<NodeName>, addresses_moved: bool) {
        if addresses_moved && !affected.is_empty() {
            self.address_generation.send_modify(|generation| *generation += 1);
        }
        for name in affected {
            self.changes.send(Change(name)).ok();
        }
    }

    fn log_left_out(&self, name: &NodeName) {
        let listing = self.index.read().listing(name.as_str());
        for (address, reason) in listing.into_iter().flat_map(|listing| listing.left_out) {
            warn!(node = %name, "{address} is never minted for this node: {reason}");
        }
    }

    /// Call this when every watch has listed its objects. Before that no address is allowed, because its real
    /// owner might not be known yet.
    pub fn mark_complete(&self) {
        self.index.write().complete = true;
        self.complete.send_replace(true);
        self.address_generation.send_modify(|generation| *generation += 1);
    }

    pub fn is_complete(&self) -> bool {
        *self.complete.borrow()
    }

    pub async fn completed(&self) {
        self.complete.subscribe().wait_for(|complete| *complete).await.ok();
    }

    pub fn changes(&self) -> broadcast::Receiver<Change> {
        self.changes.subscribe()
    }

    pub fn address_generation(&self) -> watch::Receiver<u64> {
        self.address_generation.subscribe()
    }

    pub fn node(&self, name: &str) -> Option<Arc<Node>> {
        self.index.read().nodes.get(name).cloned()
    }

    pub fn is_cloud_node(&self, name: &str) -> bool {
        self.index.read().holdings.contains_key(&Owner::CloudNode(name.to_owned()))
    }

    pub fn count(&self) -> usize {
        self.index.read().nodes.len()
    }

    /// In name order.
    pub fn names(&self) -> Vec<NodeName> {
        let mut names: Vec<_> = self.index.read().nodes.keys().cloned().collect();
        names.sort_unstable();
        names
    }

    pub fn listing(&self, name: &str) -> Option<Listing> {
        let index = self.index.read();
        index.listing(name).filter(|_| index.complete)
    }

    /// The nodes that may be known by `address`, in name order.
    pub fn nodes_at(&self, address: &Address) -> Vec<Arc<Node>> {
        let index = self.index.read();
        let mut nodes: Vec<_> = index.rightful_claimants(address).cloned().collect();
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        nodes
    }

    /// Why no edge may be known by `address`, if that is so.
    pub fn objection(&self, address: &Address) -> Option<LeftOut> {
        self.index.read().check(address).err()
    }

    /// Every IP address that some edge node may be known by, sorted.
    pub fn fleet_addresses(&self) -> Vec<IpAddr> {
        let index = self.index.read();
        let mut ips: Vec<_> = (index.claimants.keys())
            .filter_map(|address| match address {
                Address::Ip(ip) => index.rightful_claimants(address).next().map(|_| *ip),
                Address::Dns(_) => None,
            })
            .collect();
        ips.sort_unstable();
        ips
    }
}

/// Whether a node may use an address is decided on each look-up, so the answer is never stale.
#[derive(Default)]
struct Index {
    policy: NamePolicy,
    complete: bool,
    nodes: HashMap<NodeName, Arc<Node>>,
    claimants: HashMap<Address, Vec<NodeName>>,
    holdings: HashMap<Owner, Vec<Address>>,
    owners: HashMap<Address, Vec<Owner>>,
}

impl Index {
    fn listing(&self, name: &str) -> Option<Listing> {
        let node = self.nodes.get(name)?;
        let mut listing = Listing { node: node.clone(), addresses: Vec::new(), left_out: node.unusable.clone() };
        for address in &node.addresses {
            match self.check_claim(&node.name, address) {
                Ok(()) => listing.addresses.push(address.clone()),
                Err(reason) => listing.left_out.push((address.to_string(), reason)),
            }
        }
        Some(listing)
    }

    fn rightful_claimants(&self, address: &Address) -> impl Iterator<Item = &Arc<Node>> {
        (self.claimants.get(address).into_iter().flatten())
            .filter(move |name| self.complete && self.check_claim(name, address).is_ok())
            .filter_map(|name| self.nodes.get(name))
    }

    fn claimants_of<'a>(&self, addresses: impl IntoIterator<Item = &'a Address>) -> BTreeSet<NodeName> {
        addresses.into_iter().filter_map(|address| self.claimants.get(address)).flatten().cloned().collect()
    }

    fn check_claim(&self, claimant: &NodeName, address: &Address) -> Result<(), LeftOut> {
        self.check(address)?;
        match address {
            Address::Dns(name) if name != claimant && self.nodes.contains_key(name) => {
                Err(LeftOut::OtherNode(name.clone()))
            }
            _ => Ok(()),
        }
    }

    fn check(&self, address: &Address) -> Result<(), LeftOut> {
        self.policy.check(address)?;
        match self.owners.get(address).and_then(|owners| owners.first()) {
            Some(owner) => Err(LeftOut::Owned(owner.clone())),
            None => Ok(()),
        }
    }
}

fn reindex<T: Clone + Eq + Hash>(index: &mut HashMap<Address, Vec<T>>, entry: &T, old: &[Address], new: &[Address]) {
    for address in old {
        if let Some(entries) = index.get_mut(address) {
            entries.retain(|other| other != entry);
            if entries.is_empty() {
                index.remove(address);
            }
        }
    }
    for address in new {
        index.entry(address.clone()).or_insert_with(|| Vec::with_capacity(1)).push(entry.clone());
    }
}

#[cfg(test)]
impl Directory {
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
        directory.reserve(owner.clone(), addresses(&["10.0.0.1"]));
        assert_eq!(minted(&directory, "a"), ["a"]);
        assert!(directory.fleet_addresses().is_empty());
        directory.reserve(owner, Vec::new());
        assert_eq!(minted(&directory, "a"), ["10.0.0.1", "a"]);
    }

    #[test]
    fn ranges_narrow_addresses_and_nothing_is_vouched_for_before_the_first_listing() {
        let directory = Directory::new(NamePolicy { address_ranges: vec!["10.0.0.0/8".parse().unwrap()] });
        directory.upsert(Node::new("a".parse().unwrap(), ["10.0.0.1", "192.168.0.1"]));
        assert!(directory.listing("a").is_none() && directory.fleet_addresses().is_empty());
        directory.mark_complete();
        assert_eq!(minted(&directory, "a"), ["10.0.0.1", "a"]);
    }

    #[test]
    fn a_status_update_that_changes_nothing_wakes_nobody() {
        let directory = Directory::of(&[("a", &["10.0.0.1", "10.0.0.2"])]);
        let (mut changes, generation) = (directory.changes(), directory.address_generation());
        directory.upsert(Node::new("a".parse().unwrap(), ["10.0.0.2", "10.0.0.1"]));
        assert!(changes.try_recv().is_err() && !generation.has_changed().unwrap());
        directory.remove("a");
        assert!(changes.try_recv().is_ok() && generation.has_changed().unwrap());
        assert!(directory.nodes_at(&"10.0.0.1".parse().unwrap()).is_empty());
    }
}
