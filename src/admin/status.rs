//! What the gateway knows of each node. `edgegate nodes -o json` prints it as it is.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Admin;
use crate::nodes::Listing;
use crate::pki::{Progress, Subject};
use crate::telemetry::timestamp;
use crate::tunnel::Absence;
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
    pub tunnel: TunnelStatus,
    pub kubelet_port: Option<u16>,
    pub addresses: Vec<Address>,
    pub left_out: Vec<LeftOutName>,
    pub certificate_expires: Option<String>,
    pub certificate_error: Option<String>,
}

/// A tunnel that this gateway holds.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TunnelStatus {
    /// `connected`, `refused`, `lost` or `absent`.
    pub state: String,
    pub since: Option<String>,
    pub reason: Option<String>,
    pub peer: Option<SocketAddr>,
    pub round_trip_ms: Option<f64>,
    pub streams: usize,
    pub shared_identity: bool,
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
            tunnel: self.tunnel_status(&node.name),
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

    fn tunnel_status(&self, node: &NodeName) -> TunnelStatus {
        let (state, last) = match self.tunnels.session(node) {
            Ok(session) => {
                return TunnelStatus {
                    state: "connected".into(),
                    since: Some(timestamp(session.since)),
                    reason: self.tunnels.recent_refusal(node).map(|reason| reason.to_string()),
                    peer: Some(session.peer),
                    round_trip_ms: session.round_trip().map(|round_trip| round_trip.as_secs_f64() * 1000.0),
                    streams: session.open_streams(),
                    shared_identity: session.has_shared_identity(),
                };
            }
            Err(Absence { refused: Some(refused), .. }) => ("refused", Some(refused)),
            Err(Absence { lost: Some(lost), .. }) => ("lost", Some(lost)),
            Err(_) => ("absent", None),
        };
        let (since, reason) = last.map(|(time, reason)| (timestamp(time), reason.to_string())).unzip();
        TunnelStatus { state: state.into(), since, reason, ..TunnelStatus::default() }
    }
}
