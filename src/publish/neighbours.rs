//! Giving each of the nodes that share an address a port of its own.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::nodes::{Directory, Node};
use crate::wire::Address;

/// The IP addresses that a node shares with others.
pub(super) struct Neighbourhood<'a> {
    node: &'a Node,
    ips: Vec<IpAddr>,
    directory: &'a Directory,
}

impl<'a> Neighbourhood<'a> {
    /// `None` for a node that is alone on all its addresses.
    pub(super) fn of(node: &'a Node, directory: &'a Directory) -> Option<Self> {
        let is_shared = |address: &&Address| directory.names_at(address).is_some_and(|names| names.len() > 1);
        let ips: Vec<_> = node.addresses.iter().filter(is_shared).filter_map(Address::ip).collect();
        (!ips.is_empty()).then_some(Self { node, ips, directory })
    }

    /// The neighbours that have `port`, or have been given it.
    pub(super) fn on(&self, port: u16) -> Vec<Arc<Node>> {
        let groups: Vec<_> = self.ips.iter().filter_map(|ip| self.directory.sharers_on(*ip, port)).collect();
        let others = groups.iter().flat_map(|names| names.iter()).filter(|name| **name != self.node.name);
        others.filter_map(|name| self.directory.node(name.as_str())).collect()
    }

    /// A port that no neighbour has, or `None` when all are taken.
    ///
    /// Two replicas can pick the same port at the same moment. Both then see the clash, and both
    /// know that the node whose name sorts first keeps it.
    pub(super) fn shared_port(&self, range: &RangeInclusive<u16>) -> Option<u16> {
        let port_of = |node: &Node| node.holder?.shared_port;
        let kept = port_of(self.node).filter(|port| {
            range.contains(port)
                && !self.on(*port).iter().any(|other| other.name < self.node.name && port_of(other) == Some(*port))
        });
        kept.or_else(|| {
            // Starting from the name makes such clashes rare.
            let [high, low, ..] = crate::wire::sha256(self.node.name.as_str().as_bytes());
            let start = usize::from(u16::from_be_bytes([high, low])) % range.len();
            range.clone().cycle().skip(start).take(range.len()).find(|port| self.on(*port).is_empty())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::nodes::Holder;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// Every node decides at once on the same stale view, which is the worst that replicas can do.
        #[test]
        fn racing_replicas_settle_on_distinct_ports_and_keep_them(start in vec(proptest::option::of(10398..10408u16), 2..8)) {
            let round = |ports: &[Option<u16>]| -> Vec<Option<u16>> {
                let nodes: Vec<_> = (ports.iter().enumerate())
                    .map(|(index, port)| {
                        let mut node = Node::new(format!("n{index}").parse().unwrap(), ["10.0.0.1"]);
                        node.holder = Some(Holder::new(None, *port));
                        node
                    })
                    .collect();
                let directory = Directory::of(&[]);
                nodes.iter().for_each(|node| directory.upsert(node.clone()));
                nodes.iter().map(|own| Neighbourhood::of(own, &directory).unwrap().shared_port(&(10400..=10406))).collect()
            };
            let settled = (0..start.len()).fold(start.clone(), |ports, _| round(&ports));
            prop_assert_eq!(settled.iter().flatten().collect::<HashSet<_>>().len(), start.len());
            prop_assert_eq!(round(&settled), settled);
        }
    }
}
