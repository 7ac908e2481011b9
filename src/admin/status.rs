//! What the gateway knows of each node. `edgegate nodes -o json` prints it as it is.

use std::net::{IpAddr, SocketAddr};
use std::time::SystemTime;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::Admin;
use crate::nodes::{Listing, Node, Reason};
use crate::pki::{Progress, Subject};
use crate::telemetry::timestamp;
use crate::tunnel::Totals;
use crate::wire::{Address, NodeName};

/// The gateway's report on its nodes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub nodes: Vec<NodeStatus>,
    pub certificates: Progress,
}

/// What `doctor` needs to know of the signing. Anyone may read it, so it does not give the fleet's size.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Signing {
    pub waiting: usize,
    pub store_fault: Option<String>,
}

/// One node's names, certificate and tunnel.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeStatus {
    pub name: NodeName,
    pub ready: Option<bool>,
    pub tunnel: TunnelStatus,
    #[serde(flatten)]
    pub totals: Totals,
    pub kubelet_port: Option<u16>,
    pub addresses: Vec<Address>,
    pub left_out: Vec<LeftOutName>,
    pub certificate_expires: Option<String>,
    pub certificate_error: Option<String>,
}

/// A node's tunnel. Only the gateway that holds it knows its peer, round trip and streams.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TunnelStatus {
    pub state: TunnelState,
    pub since: Option<String>,
    pub reason: Option<String>,
    /// The gateway that has it, or had it last.
    pub gateway: Option<IpAddr>,
    pub peer: Option<SocketAddr>,
    pub round_trip_ms: Option<f64>,
    pub streams: usize,
    pub shared_identity: bool,
}

/// Whether a node has a tunnel, and if not, what it last did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub(crate) enum TunnelState {
    Connected,
    Refused,
    Lost,
    #[default]
    Absent,
}

/// An address that is not in a node's certificate, and why.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LeftOutName {
    pub name: String,
    pub reason: String,
}

impl Admin {
    pub(super) fn status(&self) -> Status {
        let listings = self.directory.names().into_iter().filter_map(|name| self.directory.listing(name.as_str()));
        Status {
            nodes: listings.map(|listing| self.node_status(listing)).collect(),
            certificates: self.certificates.progress(),
        }
    }

    fn node_status(&self, Listing { node, addresses, left_out }: Listing) -> NodeStatus {
        let (expires, certificate_error) = self.certificates.status(&Subject::Node(node.name.clone()));
        NodeStatus {
            name: node.name.clone(),
            ready: node.is_ready,
            tunnel: TunnelStatus {
                gateway: node.holder.and_then(|holder| holder.address),
                ..self.tunnel_status(&node)
            },
            totals: self.tunnels.totals(&node.name),
            kubelet_port: node.kubelet_port,
            addresses,
            left_out: left_out
                .into_iter()
                .map(|(name, reason)| LeftOutName { name, reason: reason.to_string() })
                .collect(),
            certificate_expires: expires.map(timestamp),
            certificate_error,
        }
    }

    /// Says whether this gateway or another has the node's tunnel. Its condition follows a break only after a while.
    pub(super) fn has_tunnel_anywhere(&self, node: &Node) -> bool {
        node.is_said_connected()
            || self.tunnels.session(&node.name).is_ok()
            || self.router.other_holder(&node.name).is_some()
    }

    fn tunnel_status(&self, node: &Node) -> TunnelStatus {
        let condition = node.condition.as_ref();
        let refusal = self.tunnels.recent_refusal(&node.name).map(|reason| reason.to_string());
        if self.router.other_holder(&node.name).is_some() {
            let since = condition.map(|it| timestamp(it.since));
            return TunnelStatus { state: TunnelState::Connected, since, reason: refusal, ..TunnelStatus::default() };
        }
        let absence = match self.tunnels.session(&node.name) {
            Ok(session) => {
                return TunnelStatus {
                    state: TunnelState::Connected,
                    since: Some(timestamp(session.since)),
                    reason: refusal,
                    gateway: None,
                    peer: Some(session.peer),
                    round_trip_ms: session.round_trip().map(|round_trip| round_trip.as_secs_f64() * 1000.0),
                    streams: session.open_streams(),
                    shared_identity: session.has_shared_identity(),
                };
            }
            Err(absence) => absence,
        };
        // The condition is the same for every replica, and outlives a restart.
        let down = condition.filter(|condition| condition.is_down());
        let (state, since, reason) = match (absence.refusal_at(SystemTime::now()), down, &absence.lost) {
            (Some((when, why)), ..) => {
                (TunnelState::Refused, Some(down.map_or(*when, |it| it.since)), Some(why.to_string()))
            }
            (None, Some(down), _) => {
                let state = match down.reason {
                    Reason::Refused => TunnelState::Refused,
                    Reason::NeverConnected => TunnelState::Absent,
                    _ => TunnelState::Lost,
                };
                (state, Some(down.since), Some(down.message.to_string()))
            }
            (None, None, Some((when, why))) => (TunnelState::Lost, Some(*when), Some(why.to_string())),
            (None, None, None) => (TunnelState::Absent, None, None),
        };
        TunnelStatus { state, since: since.map(timestamp), reason, ..TunnelStatus::default() }
    }
}

impl NodeStatus {
    /// Says whether the node is Ready and has no tunnel.
    pub(crate) fn is_unreachable(&self) -> bool {
        self.ready != Some(false) && self.tunnel.state != TunnelState::Connected
    }

    /// Adds what another gateway says of the node. The one that has the tunnel knows best, and then the last holder.
    fn merge(&mut self, mut other: Self) {
        let rank =
            |it: &Self| (it.tunnel.peer.is_some(), it.tunnel.state != TunnelState::Connected, it.tunnel.since.clone());
        if rank(&other) > rank(self) {
            std::mem::swap(self, &mut other);
        }
        // A clone is known only to the gateway that it dials.
        if other.tunnel.state == TunnelState::Connected {
            self.tunnel.reason = self.tunnel.reason.take().or(other.tunnel.reason);
        }
        self.totals.breaks += other.totals.breaks;
        self.totals.link_bytes_to_edge += other.totals.link_bytes_to_edge;
        self.totals.link_bytes_from_edge += other.totals.link_bytes_from_edge;
    }
}

impl Status {
    /// Joins the reports of two gateways.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        self.nodes.extend(other.nodes);
        self.nodes.sort_by(|one, another| one.name.cmp(&another.name));
        let mut nodes: Vec<NodeStatus> = Vec::new();
        for node in self.nodes {
            match nodes.last_mut().filter(|last| last.name == node.name) {
                Some(last) => last.merge(node),
                None => nodes.push(node),
            }
        }
        let certificates = Progress {
            signed: self.certificates.signed.max(other.certificates.signed),
            waiting: self.certificates.waiting + other.certificates.waiting,
            store_fault: self.certificates.store_fault.or(other.certificates.store_fault),
        };
        Self { nodes, certificates }
    }
}
