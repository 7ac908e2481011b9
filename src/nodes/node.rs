//! An edge node, and the other things that can hold an address.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::LeftOut;
use crate::wire::{Address, NodeName};

/// Bounds the size of a node's certificate, and its share of the fleet's.
const MAX_ADDRESSES: usize = 32;

/// An edge node as it describes itself. Nothing here is trusted yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    /// The port that the API server dials.
    pub kubelet_port: Option<u16>,
    /// The annotation in which a gateway names itself as the holder of this node's tunnel.
    pub holder: Option<String>,
    /// The address that the node dials to reach its own ports.
    pub own_ip: Option<IpAddr>,
    pub(super) addresses: Vec<Address>,
    pub(super) unusable: Vec<(String, LeftOut)>,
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
        let own_ip = addresses.iter().find_map(Address::ip);
        addresses.sort();
        addresses.shrink_to_fit();
        Self { name, kubelet_port: None, holder: None, own_ip, addresses, unusable }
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

impl Owner {
    pub(super) fn is_host(&self) -> bool {
        matches!(self, Self::ApiServer(_) | Self::CloudNode(_))
    }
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
