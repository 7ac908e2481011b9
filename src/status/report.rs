//! What a gateway knows of each node. `edgegate nodes -o json` prints it as it is.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::breaks::{Break, are_frequent, joined};
use crate::wire::{Address, NodeName};

/// The gateway's report on its nodes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub nodes: Vec<NodeStatus>,
    pub certificates: Progress,
    #[serde(default)]
    pub rules: RulesStatus,
    /// Whether the stored breaks could not be read, so that only the latest are counted.
    #[serde(default)]
    pub lacks_stored_breaks: bool,
}

/// What is wrong with the access rules.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RulesStatus {
    /// Why the latest ones are not in force.
    pub fault: Option<String>,
    pub covering_no_node: Vec<String>,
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
    #[serde(default)]
    pub last_breaks: Vec<Break>,
    /// The names of the access rules that cover it, and what they allow. With no rule, that is `None`.
    #[serde(default)]
    pub rules: Vec<String>,
    pub allows: Option<Vec<String>>,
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
    /// The same in the form that `doctor` reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diagnosis: Option<String>,
    /// It is open, but the edge has owed an answer for seconds.
    #[serde(default)]
    pub silent: bool,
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

/// What a gateway has counted for a node since it started. In a report, the breaks include the stored ones.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Totals {
    pub breaks: u64,
    pub link_bytes_to_edge: u64,
    pub link_bytes_from_edge: u64,
}

/// How many certificates a gateway has, and how many it still needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Progress {
    pub signed: usize,
    pub waiting: usize,
    /// Why certificates are not being stored, and what to do about it.
    pub store_fault: Option<String>,
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} certificates are signed", self.signed, self.signed + self.waiting)
    }
}

impl NodeStatus {
    /// Says whether the node is Ready and has no tunnel.
    pub(crate) fn is_unreachable(&self) -> bool {
        self.ready != Some(false) && self.tunnel.state != TunnelState::Connected
    }

    /// Says whether the node has no tunnel that answers, whatever Kubernetes thinks of it.
    pub(crate) fn is_offline(&self) -> bool {
        self.tunnel.state != TunnelState::Connected || self.tunnel.silent
    }

    /// Says whether its link has broken often of late.
    pub(crate) fn is_flapping(&self) -> bool {
        are_frequent(&self.last_breaks)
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
            self.tunnel.diagnosis = self.tunnel.diagnosis.take().or(other.tunnel.diagnosis);
        }
        self.totals.breaks = self.totals.breaks.max(other.totals.breaks);
        self.last_breaks = joined(&self.last_breaks, &other.last_breaks);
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
        let rules = RulesStatus { fault: self.rules.fault.or(other.rules.fault), ..self.rules };
        Self { nodes, certificates, rules, lacks_stored_breaks: self.lacks_stored_breaks && other.lacks_stored_breaks }
    }
}
