//! Narrowing the directory down to the nodes that a caller may mean.

use std::ops::RangeInclusive;

use derive_more::Display;

use super::{Directory, Names};
use crate::wire::{Address, NodeName};

/// What a caller says about the node that it wants. It need not be trusted, because the caller is then
/// authorized for that node.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Claim {
    /// SNI, an original destination or a `Host` header. It may well be the gateway's own address.
    #[display("{_0}")]
    Dialled(Address, Option<u16>),
    /// The node, and perhaps the port, named in an API server proxy path.
    #[display("{_0}")]
    Named(NodeName, Option<u16>),
}

/// The nodes that a caller may still mean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Candidates {
    Any,
    /// Never empty.
    Among(Names),
}

/// Why no node fits a claim.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Mismatch {
    #[error("{0} is not an edge node")]
    NotAnEdgeNode(NodeName),
    #[error("the request names {0}, but the connection was made to another node")]
    Contradiction(Claim),
}

impl Candidates {
    /// Keeps the candidates that fit `claim`. Only a port in `shared_ports` identifies a node. Other ports change when
    /// a tunnel moves or an edge resets them, so the one that the caller dialled may be out of date.
    pub(crate) fn narrow(
        self,
        claim: &Claim,
        directory: &Directory,
        shared_ports: Option<&RangeInclusive<u16>>,
    ) -> Result<Self, Mismatch> {
        let matching = match claim {
            Claim::Named(name, _) if directory.node(name.as_str()).is_some() => Names::One(name.clone()),
            Claim::Named(name, _) => return Err(Mismatch::NotAnEdgeNode(name.clone())),
            Claim::Dialled(address, port) => {
                let Some(all) = directory.names_at(address) else { return Ok(self) };
                let port = port.filter(|port| shared_ports.is_some_and(|range| range.contains(port)));
                address.ip().zip(port).and_then(|(ip, port)| directory.sharers_on(ip, port)).unwrap_or(all)
            }
        };
        match self {
            Self::Any => Ok(Self::Among(matching)),
            Self::Among(names) => {
                names.intersect(&matching).map(Self::Among).ok_or_else(|| Mismatch::Contradiction(claim.clone()))
            }
        }
    }

    /// Says whether `name` is still a candidate.
    pub(crate) fn includes(&self, name: &NodeName) -> bool {
        match self {
            Self::Any => true,
            Self::Among(names) => names.includes(name),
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
        Candidates::Among(Names::Many(names.iter().map(|name| name.parse().unwrap()).collect::<Vec<_>>().into()))
    }

    #[test]
    fn only_a_port_from_the_shared_range_tells_two_nodes_apart() {
        assert_eq!(search(&[dialled("10.0.0.1", 10400)]), Ok(among(&["a"])));
        assert_eq!(search(&[dialled("10.0.0.1", 10351)]), Ok(among(&["a", "b"])));
    }

    #[test]
    fn claims_intersect() {
        let named = |name: &str| Claim::Named(name.parse().unwrap(), None);
        assert_eq!(search(&[dialled("10.9.9.9", 1)]), Ok(Candidates::Any));
        assert_eq!(search(&[dialled("10.0.0.1", 1), named("B")]), Ok(among(&["b"])));
        assert_eq!(search(&[dialled("10.0.0.1", 1), named("c")]), Err(Mismatch::Contradiction(named("c"))));
        assert!(matches!(search(&[named("z")]), Err(Mismatch::NotAnEdgeNode(_))));
    }
}
