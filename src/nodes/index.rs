//! The directory's tables. Whether a node may use an address is decided on each look-up, so the answer is never
//! stale.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::{LeftOut, Listing, Multimap, NamePolicy, Names, Node, Owner};
use crate::wire::{Address, NodeName};

#[derive(Default)]
pub(super) struct Index {
    pub policy: NamePolicy,
    pub complete: bool,
    pub nodes: HashMap<NodeName, Arc<Node>>,
    /// The nodes that report each address. A node's own name is found in `nodes` instead.
    claimants: BTreeMap<Address, Names>,
    /// The nodes that have a port, or have been given it, at an address that several report.
    ports: BTreeMap<(IpAddr, u16), Names>,
    pub holdings: HashMap<Owner, Vec<Address>>,
    pub owners: Multimap<Address, Owner>,
}

impl Index {
    /// Replaces or removes a node. Returns the other nodes whose addresses or ports may change with that.
    pub(super) fn put(&mut self, name: &NodeName, new: Option<Arc<Node>>) -> BTreeSet<NodeName> {
        let old = self.nodes.get(name).cloned();
        let has_moved = old.as_ref().map(|old| &old.addresses) != new.as_ref().map(|new| &new.addresses);
        let mut affected = BTreeSet::new();
        self.nodes.remove(name);
        self.nodes.extend(new.clone().map(|node| (name.clone(), node)));
        for (node, change) in [(old, Change::Leaves), (new, Change::Joins)] {
            let Some(node) = node else { continue };
            for address in &node.addresses {
                let others = self.claim(&node, address, change);
                affected.extend(others.into_iter().filter(|_| has_moved));
            }
        }
        affected
    }

    fn claim(&mut self, node: &Node, address: &Address, change: Change) -> Vec<NodeName> {
        if matches!(address, Address::Dns(name) if *name == node.name) {
            return self.claimants.get(address).map_or_else(Vec::new, |others| others.to_vec());
        }
        // An IP address becomes shared with its second node. Further ones change nothing for those already there.
        let before = self.claimants.get(address).map_or(0, |names| names.len());
        set_member(&mut self.claimants, address.clone(), &node.name, change);
        let (Some(ip), Some(names)) = (address.ip(), self.claimants.get(address)) else { return Vec::new() };
        let others = match (before, names.len()) {
            (1, 2) | (2, 1) => names.iter().filter(|other| **other != node.name).cloned().collect(),
            (0, _) => return Vec::new(),
            _ => Vec::new(),
        };
        for member in others.iter().filter_map(|name| self.nodes.get(name)).map(|other| &**other).chain([node]) {
            let ports = [member.kubelet_port, member.holder.and_then(|holder| holder.shared_port)];
            for port in ports.into_iter().flatten() {
                set_member(&mut self.ports, (ip, port), &member.name, change);
            }
        }
        others
    }

    /// Returns the addresses that `owner` held before.
    pub(super) fn reserve(&mut self, owner: &Owner, addresses: &[Address]) -> Vec<Address> {
        let old = self.holdings.remove(owner).unwrap_or_default();
        old.iter().for_each(|address| self.owners.remove(address, owner));
        addresses.iter().for_each(|address| self.owners.insert(address.clone(), owner.clone()));
        if !addresses.is_empty() {
            self.holdings.insert(owner.clone(), addresses.to_vec());
        }
        old
    }

    pub(super) fn listing(&self, name: &str) -> Option<Listing> {
        let node = self.nodes.get(name)?;
        let mut listing = Listing { node: node.clone(), addresses: Vec::new(), left_out: node.unusable.clone() };
        for address in &node.addresses {
            let other = self.node_named(address).filter(|other| **other != node.name);
            match self.check(address).and(other.map_or(Ok(()), |other| Err(LeftOut::OtherNode(other.clone())))) {
                Ok(()) => listing.addresses.push(address.clone()),
                Err(reason) => listing.left_out.push((address.to_string(), reason)),
            }
        }
        Some(listing)
    }

    /// The nodes that may be known by `address`.
    pub(super) fn names_at(&self, address: &Address) -> Option<Names> {
        let names = self.node_named(address).cloned().map(Names::One).or_else(|| self.claimants.get(address).cloned());
        names.filter(|_| self.complete && self.check(address).is_ok())
    }

    /// The nodes with `port` at a shared address.
    pub(super) fn names_on(&self, ip: IpAddr, port: u16) -> Option<Names> {
        self.ports.get(&(ip, port)).cloned()
    }

    /// Every node that reports `address`, rightly or not.
    pub(super) fn claimants_of<'a>(&'a self, address: &'a Address) -> impl Iterator<Item = &'a NodeName> {
        self.claimants.get(address).into_iter().flat_map(|names| names.iter()).chain(self.node_named(address))
    }

    /// In order, which `Address` puts before every name.
    pub(super) fn allowed_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.claimants.keys().map_while(Address::ip).filter(|ip| self.complete && self.check(&(*ip).into()).is_ok())
    }

    pub(super) fn check(&self, address: &Address) -> Result<(), LeftOut> {
        self.policy.check(address)?;
        // Only gateways hold the keys, so a certificate for a gateway's own address lets nobody pose as anything.
        let owner = self.owners.get(address).iter().find(|owner| **owner != Owner::Gateways);
        owner.map_or(Ok(()), |owner| Err(LeftOut::Owned(owner.clone())))
    }

    fn node_named(&self, address: &Address) -> Option<&NodeName> {
        let Address::Dns(name) = address else { return None };
        self.nodes.get_key_value(name).map(|(name, _)| name)
    }
}

#[derive(Clone, Copy)]
enum Change {
    Joins,
    Leaves,
}

fn set_member<Key: Ord>(table: &mut BTreeMap<Key, Names>, key: Key, name: &NodeName, change: Change) {
    match (table.get_mut(&key), change) {
        (Some(names), Change::Joins) => names.insert(name),
        (None, Change::Joins) => drop(table.insert(key, Names::One(name.clone()))),
        (Some(names), Change::Leaves) if **names == *std::slice::from_ref(name) => drop(table.remove(&key)),
        (Some(names), Change::Leaves) => names.remove(name),
        (None, Change::Leaves) => {}
    }
}
