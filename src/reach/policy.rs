//! What the edge may be told to dial.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use derive_more::Display;
use http::StatusCode;
use tokio::time::sleep;

use crate::auth::{Permit, Revocation, Target};
use crate::config;
use crate::https::Cause;
use crate::nodes::Directory;
use crate::pods::{Pod, PodTable, REACH_LABEL};
use crate::wire::NodeName;

/// An open stream ends this soon after its pod has lost the label.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

/// A port that the edge is told to dial.
#[derive(Clone, Debug, Display)]
pub(super) enum Destination {
    #[display("port {}", _0.port())]
    Node(SocketAddr),
    #[display("port {_1} of pod {}", _0.key)]
    Pod(Arc<Pod>, u16),
}

/// Why a port is not reached, although the caller has the right.
#[derive(Debug, thiserror::Error)]
pub(super) enum OutOfReach {
    #[error("port {1} is edged's own on node {0}, and is never reached this way")]
    EdgedsPort(NodeName, u16),
    #[error("port {0} is not listed in reach.nodePorts")]
    Unlisted(u16),
    #[error("node {0} reports no usable InternalIP; see `edgegate nodes`, and set edged.nodeIP in its edgecore.yaml")]
    NoAddress(NodeName),
    #[error("pods are not reached; set reach.pods")]
    PodsOff,
    #[error("the gateway has not listed the labelled pods yet. If this lasts, check that it may list and watch pods")]
    PodsUnknown,
    #[error("pod {0} does not declare the TCP port {1}; add it to a container's ports")]
    Undeclared(Arc<str>, u16),
    /// The words are the same wherever else the pod may be, since the caller has rights to this node only.
    #[error("no pod {1} with the label {REACH_LABEL}=true runs on node {0}")]
    NoPod(NodeName, String),
    #[error("this route is the relay's; use /reach instead")]
    NoRelay,
    #[error("this address has its share of the connections that relays carry (limits.reachConnections)")]
    NoSlot,
    #[error("a node port takes a request's line and headers only up to {0} bytes")]
    HeadTooLong(usize),
    #[error(
        "a node port carries only GET and HEAD, with no body and no upgrade; a labelled pod's port carries anything"
    )]
    NoRead,
}

impl Cause for OutOfReach {
    fn status(&self) -> StatusCode {
        match self {
            Self::EdgedsPort(..) | Self::Unlisted(_) | Self::PodsOff | Self::Undeclared(..) | Self::NoPod(..) => {
                StatusCode::FORBIDDEN
            }
            Self::NoAddress(_) => StatusCode::BAD_GATEWAY,
            Self::PodsUnknown | Self::NoSlot => StatusCode::SERVICE_UNAVAILABLE,
            Self::NoRelay => StatusCode::BAD_REQUEST,
            Self::HeadTooLong(_) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::NoRead => StatusCode::METHOD_NOT_ALLOWED,
        }
    }
}

/// The settings and the facts that decide which ports may be reached.
pub(super) struct Policy {
    pub settings: config::Reach,
    pub edge: config::Edge,
    pub directory: Arc<Directory>,
    pub pods: Arc<PodTable>,
}

impl Policy {
    /// Returns what the edge dials for `permit`, and a permit that also ends when that may no longer be reached.
    pub(super) fn admit(self: &Arc<Self>, permit: &Permit) -> Result<(Destination, Permit), OutOfReach> {
        let destination = self.destination(permit)?;
        let policy = self.clone();
        let asked = permit.clone();
        Ok((destination, permit.clone().until(move || Box::pin(policy.clone().withdrawal(asked.clone())))))
    }

    async fn withdrawal(self: Arc<Self>, permit: Permit) -> Revocation {
        loop {
            sleep(RECHECK_EVERY).await;
            if let Err(reason) = self.destination(&permit) {
                return Revocation::Withdrawn(reason.to_string());
            }
        }
    }

    fn destination(&self, permit: &Permit) -> Result<Destination, OutOfReach> {
        let node = permit.node();
        let edged_port = self.edge.port_of(node);
        match permit.target() {
            Target::Kubelet => Err(OutOfReach::EdgedsPort(node.clone(), edged_port)),
            // A pod on the host's network shares edged's loopback.
            Target::NodePort(port) | Target::PodPort { port, .. } if *port == edged_port => {
                Err(OutOfReach::EdgedsPort(node.clone(), edged_port))
            }
            Target::NodePort(port) if !self.settings.node_ports.contains(port) => Err(OutOfReach::Unlisted(*port)),
            Target::NodePort(port) => {
                let own_ip = self.directory.node(node.as_str()).and_then(|node| node.own_ip);
                let usable = own_ip.filter(|ip| self.directory.objection(&(*ip).into()).is_none());
                Ok(Destination::Node((usable.ok_or_else(|| OutOfReach::NoAddress(node.clone()))?, *port).into()))
            }
            Target::PodPort { .. } if !self.settings.pods => Err(OutOfReach::PodsOff),
            Target::PodPort { .. } if !self.pods.is_complete() => Err(OutOfReach::PodsUnknown),
            Target::PodPort { namespace, name, port } => {
                match self.pods.get(namespace, name).filter(|it| it.node == *node) {
                    Some(pod) if pod.reachable_ports().contains(port) => Ok(Destination::Pod(pod, *port)),
                    Some(pod) if pod.ports.is_some() => Err(OutOfReach::Undeclared(pod.key.clone(), *port)),
                    _ => Err(OutOfReach::NoPod(node.clone(), format!("{namespace}/{name}"))),
                }
            }
        }
    }
}
