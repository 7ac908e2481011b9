//! Narrowing the directory down to the nodes that a caller may mean.

use std::fmt;
use std::ops::RangeInclusive;

use super::Directory;
use crate::wire::{Address, NodeName};

/// What a caller says about the node that it wants. It need not be trusted, because the caller is then
/// authorized for that node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    /// SNI, an original destination or a `Host` header. It may well be the gateway's own address.
    Dialled(Address, Option<u16>),
    /// The node named in an API server proxy path.
    Named(NodeName),
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dialled(address, _) => address.fmt(f),
            Self::Named(name) => name.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Candidates {
    Any,
    /// Never empty.
    Among(Vec<NodeName>),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Mismatch {
    #[error("{0} is not an edge node")]
    NotAnEdgeNode(NodeName),
    #[error("the request names {0}, but the connection was made to another node")]
    Contradiction(Claim),
}

impl Candidates {
    /// Only a port in `shared_ports` identifies a node. Other ports change when a tunnel moves or an edge resets
    /// them, so the one that the caller dialled may be out of date.
    pub(crate) fn narrow(
        self,
        claim: &Claim,
        directory: &Directory,
        shared_ports: Option<&RangeInclusive<u16>>,
    ) -> Result<Self, Mismatch> {
        let mut matching = match claim {
            Claim::Named(name) => match directory.node(name.as_str()) {
                Some(node) => vec![node],
                None => return Err(Mismatch::NotAnEdgeNode(name.clone())),
            },
            Claim::Dialled(address, _) => directory.nodes_at(address),
        };
        if let (Claim::Dialled(_, Some(port)), Some(shared_ports)) = (claim, shared_ports)
            && shared_ports.contains(port)
            && matching.iter().any(|node| node.kubelet_port == Some(*port))
        {
            matching.retain(|node| node.kubelet_port == Some(*port));
        }
        if matching.is_empty() {
            return Ok(self);
        }
        let left: Vec<_> = matching.iter().map(|node| node.name.clone()).filter(|name| self.includes(name)).collect();
        match left.is_empty() {
            true => Err(Mismatch::Contradiction(claim.clone())),
            false => Ok(Self::Among(left)),
        }
    }

    pub(crate) fn includes(&self, name: &NodeName) -> bool {
        match self {
            Self::Any => true,
            Self::Among(names) => names.contains(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::Node;

    fn search(claims: &[Claim]) -> Result<Candidates, Mismatch> {
        let directory = Directory::of(&[("c", &["10.0.0.3"])]);
        for (name, port) in [("a", 10400), ("b", 10351)] {
            let mut node = Node::new(name.parse().unwrap(), ["10.0.0.1"]);
            node.kubelet_port = Some(port);
            directory.upsert(node);
        }
        claims.iter().try_fold(Candidates::Any, |left, claim| left.narrow(claim, &directory, Some(&(10400..=10499))))
    }

    fn dialled(address: &str, port: u16) -> Claim {
        Claim::Dialled(address.parse().unwrap(), Some(port))
    }

    fn among(names: &[&str]) -> Candidates {
        Candidates::Among(names.iter().map(|name| name.parse().unwrap()).collect())
    }

    #[test]
    fn only_a_port_from_the_shared_range_tells_two_nodes_apart() {
        assert_eq!(search(&[dialled("10.0.0.1", 10400)]), Ok(among(&["a"])));
        assert_eq!(search(&[dialled("10.0.0.1", 10351)]), Ok(among(&["a", "b"])));
    }

    #[test]
    fn claims_intersect() {
        let named = |name: &str| Claim::Named(name.parse().unwrap());
        assert_eq!(search(&[dialled("10.9.9.9", 1)]), Ok(Candidates::Any));
        assert_eq!(search(&[dialled("10.0.0.1", 1), named("B")]), Ok(among(&["b"])));
        assert_eq!(search(&[dialled("10.0.0.1", 1), named("c")]), Err(Mismatch::Contradiction(named("c"))));
        assert!(matches!(search(&[named("z")]), Err(Mismatch::NotAnEdgeNode(_))));
    }
}
