//! What the edge may be told to dial.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use http::StatusCode;

use crate::auth::{Permit, Target};
use crate::config;
use crate::https::Refusal;
use crate::nodes::{Directory, Pod, PodTable, REACH_LABEL};

#[derive(Clone, Debug)]
pub(super) enum Destination {
    Node(SocketAddr),
    Pod(Arc<Pod>, u16),
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(address) => write!(f, "port {}", address.port()),
            Self::Pod(pod, port) => write!(f, "port {port} of pod {}", pod.key),
        }
    }
}

pub(super) struct Policy {
    pub settings: config::Reach,
    pub edge: config::Edge,
    pub directory: Arc<Directory>,
    pub pods: Arc<PodTable>,
}

impl Policy {
    pub(super) fn destination(&self, permit: &Permit) -> Result<Destination, Refusal> {
        let forbidden = |reason: String| Err(Refusal::new(StatusCode::FORBIDDEN, reason));
        let node = permit.node();
        match permit.target() {
            Target::Kubelet => Err(Refusal::no_such_route()),
            // A pod on the host's network shares edged's loopback.
            Target::NodePort(port) | Target::PodPort { port, .. } if *port == self.edge.port_of(node) => {
                forbidden(format!("port {port} is edged's own on node {node}, and is never reached this way"))
            }
            Target::NodePort(port) if !self.settings.node_ports.contains(port) => {
                forbidden(format!("port {port} is not listed in reach.nodePorts"))
            }
            Target::NodePort(port) => {
                let own_ip = self.directory.node(node.as_str()).and_then(|node| node.own_ip);
                match own_ip.filter(|ip| self.directory.objection(&(*ip).into()).is_none()) {
                    Some(ip) => Ok(Destination::Node(SocketAddr::new(ip, *port))),
                    None => Err(Refusal::new(
                        StatusCode::BAD_GATEWAY,
                        format!(
                            "node {node} reports no usable InternalIP; see `edgegate nodes`, and set edged.nodeIP in its edgecore.yaml"
                        ),
                    )),
                }
            }
            Target::PodPort { .. } if !self.settings.pods => forbidden("pods are not reached; set reach.pods".into()),
            Target::PodPort { .. } if !self.pods.is_complete() => Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the gateway has not listed the labelled pods yet. If this lasts, check that it may list and watch pods",
            )),
            Target::PodPort { namespace, name, port } => match self.pods.get(namespace, name) {
                Some(pod) if pod.node == *node && pod.reachable_ports().contains(port) => {
                    Ok(Destination::Pod(pod, *port))
                }
                Some(pod) if pod.node == *node && pod.ports.is_some() => forbidden(format!(
                    "pod {namespace}/{name} does not declare the TCP port {port}; add it to a container's ports"
                )),
                // The same words wherever else the pod may be, since the caller has rights to this node only.
                _ => forbidden(format!(
                    "no pod {namespace}/{name} with the label {REACH_LABEL}=true runs on node {node}"
                )),
            },
        }
    }
}
