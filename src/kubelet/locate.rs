//! Which node a request is for.
//!
//! It is decided per request, because the API server pools connections by address and sites
//! reuse addresses.

use std::ops::RangeInclusive;
use std::sync::Arc;

use http::header::{CONNECTION, HOST, UPGRADE};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, StatusCode};

use super::route::{PodTarget, Route};
use crate::auth::Target;
use crate::config::{EDGED_PORT, STANDARD_KUBELET_PORT};
use crate::exchange::query_of;
use crate::https::Cause;
use crate::kube::ApiError;
use crate::nodes::{Candidates, Claim, Directory, Mismatch, Names, some_names};
use crate::pods::{PodTable, Pods};
use crate::wire::NodeName;
use crate::wire::diagnosis::Code;

/// KubeEdge numbers its cloudcores from edged's port up, and a caller may still know an earlier one.
const RECENT_KUBELET_PORTS: RangeInclusive<u16> = EDGED_PORT..=10399;
const ANY_KUBELET_PORT: RangeInclusive<u16> = EDGED_PORT..=19999;

/// Why a request cannot be matched to exactly one node.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Lost {
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
    #[error("nothing in the request names an edge node; dial the node's own address or name")]
    Unnamed,
    #[error("X-Forwarded-Uri names no node; use /api/v1/nodes/NAME/proxy/PATH")]
    BadProxyPath,
    #[error(
        "{} nodes share that address ({}), so the request could be for any of them. Go through \
         /api/v1/nodes/NAME/proxy, name the node in SNI, or use sharedAddressPorts with the relay",
        .0.len(), some_names(.0.iter())
    )]
    SharedAddress(Names),
    #[error(
        "this upgrade does not show which node it is for. Run the relay on the API server's host, with the chart or \
         as `edgegate relay`"
    )]
    UpgradeWithoutRelay,
    #[error(
        "this upgrade does not show which node it is for. Several nodes share the address. With the relay and \
         sharedAddressPorts, each gets a port of its own seconds after it connects"
    )]
    UpgradeToSharedAddress,
    #[error(
        "the request was sent to port {1} of node {0}, which is not its kubelet port. Remove the rule that sends \
         that port to the gateway, and list it in reach.nodePorts instead"
    )]
    ForeignPort(NodeName, u16),
    #[error("pod {0} cannot be looked up: {1}")]
    PodUnchecked(String, ApiError),
    #[error("pod {0} does not exist, or has no node yet")]
    NoPod(String),
    #[error("pod {0} runs on {1}, which is not the edge node that was dialled")]
    PodElsewhere(String, NodeName),
}

impl Cause for Lost {
    fn status(&self) -> StatusCode {
        match self {
            Self::Mismatch(_) | Self::Unnamed | Self::NoPod(_) | Self::PodElsewhere(..) => StatusCode::NOT_FOUND,
            Self::BadProxyPath => StatusCode::BAD_REQUEST,
            Self::SharedAddress(_) => StatusCode::BAD_GATEWAY,
            Self::UpgradeWithoutRelay | Self::UpgradeToSharedAddress => StatusCode::FORBIDDEN,
            Self::ForeignPort(..) => StatusCode::MISDIRECTED_REQUEST,
            Self::PodUnchecked(..) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn code(&self) -> Option<Code> {
        matches!(self, Self::PodUnchecked(_, error) if error.code() == Some(403)).then_some(Code::MissingRights)
    }
}

/// Finds the node that a request is for.
pub(crate) struct Locator {
    pub directory: Arc<Directory>,
    pub shared_ports: Option<RangeInclusive<u16>>,
    /// `None` with no cluster.
    pub pods: Option<Pods>,
    pub labelled_pods: Arc<PodTable>,
    pub listen_port: u16,
    /// `cluster.kubeletPort`, which the gateway writes on Nodes.
    pub published_port: Option<u16>,
    /// `reach.nodePorts`, where other programs listen.
    pub node_ports: Vec<u16>,
}

impl Locator {
    /// Returns the one node that fits the connection's claims and the request's.
    pub(crate) async fn locate(&self, route: &Route, connection: &[Claim], head: &Parts) -> Result<NodeName, Lost> {
        let in_header = header_claim(head)?.filter(|claim| !self.is_gateways_own(claim));
        let name = self.choose(route, connection, in_header.as_ref(), head).await?;
        match connection.iter().chain(&in_header).find_map(|claim| self.foreign_port(claim, &name)) {
            None => Ok(name),
            Some(port) => Err(Lost::ForeignPort(name, port)),
        }
    }

    /// An edge can run on a gateway's host. A caller that dials the gateway there does not mean that edge.
    fn is_gateways_own(&self, claim: &Claim) -> bool {
        matches!(claim, Claim::Dialled(address, Some(port)) if *port == self.listen_port && self.directory.is_gateway(address))
    }

    /// The port that was dialled at one of the node's addresses, unless a kubelet is expected there.
    fn foreign_port(&self, claim: &Claim, name: &NodeName) -> Option<u16> {
        let port = match claim {
            Claim::Named(_, port) => (*port)?,
            Claim::Dialled(address, port) => {
                port.filter(|_| self.directory.names_at(address).is_some_and(|names| names.includes(name)))?
            }
        };
        let current = self.directory.node(name.as_str())?.kubelet_port;
        let is_usual = (if current.is_some() { RECENT_KUBELET_PORTS } else { ANY_KUBELET_PORT }).contains(&port)
            || port == STANDARD_KUBELET_PORT
            || [Some(self.listen_port), self.published_port].contains(&Some(port))
            || self.shared_ports.as_ref().is_some_and(|range| range.contains(&port));
        (current != Some(port) && (!is_usual || self.node_ports.contains(&port))).then_some(port)
    }

    async fn choose(
        &self,
        route: &Route,
        connection: &[Claim],
        in_header: Option<&Claim>,
        head: &Parts,
    ) -> Result<NodeName, Lost> {
        let candidates = (connection.iter().chain(in_header))
            .try_fold(Candidates::Any, |left, claim| left.narrow(claim, &self.directory, self.shared_ports.as_ref()))?;
        let is_unsure = may_be_from_node_proxy(route, head);
        let candidates = match (candidates, route) {
            // With only one edge node, a pod route can go there at once. If the pod runs elsewhere, edged
            // answers 404.
            (Candidates::Any, Route::Pod(..)) if self.directory.count() == 1 && (self.pods.is_none() || !is_unsure) => {
                Candidates::Among(Names::Many(self.directory.names().into()))
            }
            (candidates, _) => candidates,
        };
        match (&candidates, route, &self.pods) {
            (Candidates::Among(names), ..) if let [only] = &names[..] => Ok(only.clone()),
            (_, Route::Reach(Target::PodPort { namespace, name, .. }, _), _)
                if !is_upgrade(&head.headers)
                    && let Some(pod) = self.labelled_pods.get(namespace, name)
                    && candidates.includes(&pod.node) =>
            {
                Ok(pod.node.clone())
            }
            (Candidates::Any, Route::Pod(..), Some(_)) if is_unsure => Err(Lost::UpgradeWithoutRelay),
            (Candidates::Among(_), Route::Pod(..), Some(_)) if is_unsure => Err(Lost::UpgradeToSharedAddress),
            (_, Route::Pod(_, pod), Some(pods)) => self.node_of(pod, pods, &candidates).await,
            (Candidates::Among(names), ..) => Err(Lost::SharedAddress(names.clone())),
            (Candidates::Any, ..) => Err(Lost::Unnamed),
        }
    }

    async fn node_of(&self, pod: &PodTarget, pods: &Pods, candidates: &Candidates) -> Result<NodeName, Lost> {
        let key = || format!("{}/{}", pod.namespace, pod.name);
        match pods.node_of(&pod.namespace, &pod.name).await.map_err(|error| Lost::PodUnchecked(key(), error))? {
            None => Err(Lost::NoPod(key())),
            Some(node) if self.directory.node(node.as_str()).is_some() && candidates.includes(&node) => Ok(node),
            Some(node) => Err(Lost::PodElsewhere(key(), node)),
        }
    }
}

/// The API server passes on an upgrade through `nodes/NAME/proxy` with neither NAME nor the query, so the pod must
/// not choose the node for it. kubectl's own port-forward looks the same, and only the dialled address tells them apart.
fn may_be_from_node_proxy(route: &Route, head: &Parts) -> bool {
    is_upgrade(&head.headers) && (!route.upgrades() || query_of(head).is_empty())
}

/// The API server goes by `Connection` alone.
fn is_upgrade(headers: &HeaderMap) -> bool {
    let asks = |value: &HeaderValue| value.as_bytes().windows(7).any(|word| word.eq_ignore_ascii_case(b"upgrade"));
    headers.contains_key(UPGRADE) || headers.get_all(CONNECTION).iter().any(asks)
}

/// On an upgrade, both headers are the end user's and not the API server's.
fn header_claim(Parts { headers, uri, .. }: &Parts) -> Result<Option<Claim>, Lost> {
    if is_upgrade(headers) {
        return Ok(None);
    }
    if let Some(forwarded) = headers.get("x-forwarded-uri") {
        // A user can take the node's name out of it with `..`, and then chooses `Host` and the pod too.
        let (node, port) = proxied_node(&String::from_utf8_lossy(forwarded.as_bytes())).ok_or(Lost::BadProxyPath)?;
        return Ok(Some(Claim::Named(node, port)));
    }
    // HTTP/2 has the host in the target.
    let host: Option<Authority> = uri.authority().cloned().or_else(|| headers.get(HOST)?.to_str().ok()?.parse().ok());
    Ok(host.and_then(|host| Some(Claim::Dialled(host.host().parse().ok()?, host.port_u16()))))
}

/// From `/api/v1/nodes/[SCHEME:]NAME[:PORT]/proxy/…`.
fn proxied_node(uri: &str) -> Option<(NodeName, Option<u16>)> {
    let (target, _) =
        uri.strip_prefix("/api/v1/nodes/")?.split_once('/').filter(|(_, rest)| rest.starts_with("proxy"))?;
    match target.split(':').collect::<Vec<_>>()[..] {
        [name] => Some((name.parse().ok()?, None)),
        [name, port] | [_, name, port] => Some((name.parse().ok()?, port.parse().ok())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_name_a_node_except_on_an_upgrade() {
        let claim = |pairs: &[(&'static str, &str)]| {
            let request =
                pairs.iter().fold(http::Request::builder(), |request, (name, value)| request.header(*name, *value));
            header_claim(&request.body(()).unwrap().into_parts().0).map_err(|lost| matches!(lost, Lost::BadProxyPath))
        };
        let host = ("host", "[fd00::1]:10351");
        assert_eq!(claim(&[host]), Ok(Some(Claim::Dialled("fd00::1".parse().unwrap(), Some(10351)))));
        for collapsed in ["/api/v1/metrics", "/api/v1/nodes/metrics/cadvisor", "/metrics"] {
            assert_eq!(claim(&[host, ("x-forwarded-uri", collapsed)]), Err(true));
        }
        for (target, port) in [("a", None), ("a:10351", Some(10351)), ("https:a:10351", Some(10351))] {
            let uri = format!("/api/v1/nodes/{target}/proxy/metrics");
            assert_eq!(claim(&[host, ("x-forwarded-uri", &uri)]), Ok(Some(Claim::Named("a".parse().unwrap(), port))));
            for upgrade in [("upgrade", "SPDY/3.1"), ("connection", "keep-alive, Upgrade")] {
                assert_eq!(claim(&[host, ("x-forwarded-uri", &uri), upgrade]), Ok(None));
            }
        }
    }
}
