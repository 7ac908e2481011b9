//! An edge node.

use std::net::IpAddr;
use std::sync::Arc;

use super::{Holder, Labels, LeftOut, Reason, TunnelCondition};
use crate::wire::{Address, NodeName};

pub(crate) const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";
/// Bounds the size of a node's certificate, and its share of the fleet's.
const MAX_ADDRESSES: usize = 32;

/// An edge node as it describes itself. Nothing here is trusted yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    /// The Node's resource version, on which writes are conditional.
    pub version: Option<Box<str>>,
    /// The port that the API server dials.
    pub kubelet_port: Option<u16>,
    pub holder: Option<Holder>,
    /// The address that the node dials to reach its own ports.
    pub own_ip: Option<IpAddr>,
    /// The minor number of its KubeEdge release, as in 23 for 1.23.
    pub release: Option<u8>,
    /// `None` for a node that has no such condition.
    pub is_ready: Option<bool>,
    pub condition: Option<TunnelCondition>,
    /// Whether it has the condition under its former name.
    pub has_former_condition: bool,
    pub labels: Labels,
    pub(crate) addresses: Vec<Address>,
    pub(super) unusable: Vec<(String, LeftOut)>,
}

impl Node {
    /// Makes a node from the addresses that it reports, and sets aside those that cannot be used.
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
        Self {
            name,
            version: None,
            kubelet_port: None,
            holder: None,
            own_ip,
            release: None,
            is_ready: None,
            condition: None,
            has_former_condition: false,
            labels: Labels::default(),
            addresses,
            unusable,
        }
    }

    /// Says whether its condition has it as connected.
    pub(crate) fn is_said_connected(&self) -> bool {
        self.condition.as_ref().is_some_and(|condition| condition.reason == Reason::Connected)
    }

    /// Says whether a gateway that has its tunnel should write the condition.
    pub(crate) fn lacks_connected_condition(&self) -> bool {
        self.keeps_conditions() && (!self.is_said_connected() || self.has_former_condition)
    }

    /// Says whether its status updates leave other conditions alone. Older edges replace the whole status every 10 s.
    pub(crate) fn keeps_conditions(&self) -> bool {
        self.release.is_none_or(|minor| minor >= 12)
    }

    /// Says whether its release gives every edge the same certificate subject.
    pub(crate) fn has_shared_identity(&self) -> bool {
        self.release.is_some_and(|minor| minor < 16)
    }

    /// Says whether its edgecore is known to neither wait for a pong nor set a read deadline.
    pub(crate) fn ignores_pongs(&self) -> bool {
        self.release.is_some_and(|minor| (11..=23).contains(&minor))
    }

    /// Says whether its edged is known to put a time only at a line's start. Older ones put one on each piece.
    pub(crate) fn stamps_whole_lines(&self) -> bool {
        self.release.is_some_and(|minor| minor >= 13)
    }
}

/// Whether a Node is an edge or belongs to the cloud.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Edge,
    /// It is not served, and not trusted either.
    UnlabelledEdge,
    Cloud,
}

/// A node's addresses, divided into those it may be known by and the rest.
#[derive(Debug)]
pub struct Listing {
    pub node: Arc<Node>,
    pub addresses: Vec<Address>,
    pub left_out: Vec<(String, LeftOut)>,
}
