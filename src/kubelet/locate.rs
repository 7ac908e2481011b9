//! Which node a request is for.
//!
//! It is decided per request, because the API server pools connections by address and sites
//! reuse addresses.

use std::ops::RangeInclusive;
use std::sync::Arc;

use http::StatusCode;
use http::header::{HOST, UPGRADE};
use http::request::Parts;
use http::uri::Authority;

use super::Refusal;
use super::route::{PodTarget, Route};
use crate::cluster::Pods;
use crate::nodes::{Candidates, Claim, Directory, NodeName};

pub struct Locator {
    pub directory: Arc<Directory>,
    pub shared_ports: Option<RangeInclusive<u16>>,
    /// `None` with no cluster.
    pub pods: Option<Pods>,
}

impl Locator {
    pub async fn locate(&self, route: &Route, connection: &[Claim], head: &Parts) -> Result<NodeName, Refusal> {
        let candidates = (connection.iter().chain(&header_claim(head)))
            .try_fold(Candidates::Any, |left, claim| left.narrow(claim, &self.directory, self.shared_ports.as_ref()))
            .map_err(|mismatch| Refusal::new(StatusCode::NOT_FOUND, mismatch.to_string()))?;
        let candidates = match (candidates, route) {
            // A pod's name is evidence enough: on the wrong node there is no such pod.
            (Candidates::Any, Route::Pod(..)) if self.directory.count() == 1 => {
                Candidates::Among(self.directory.names())
            }
            (candidates, _) => candidates,
        };
        match (&candidates, route, &self.pods) {
            (Candidates::Among(names), ..) if let [only] = &names[..] => Ok(only.clone()),
            (_, Route::Pod(_, pod), Some(pods)) => self.node_of(pod, pods, &candidates).await,
            (Candidates::Among(names), ..) => Err(ambiguous(names)),
            (Candidates::Any, ..) => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "nothing in the request names an edge node; dial the node's own address or name",
            )),
        }
    }

    async fn node_of(&self, pod: &PodTarget, pods: &Pods, candidates: &Candidates) -> Result<NodeName, Refusal> {
        let problem =
            |status, problem: String| Refusal::new(status, format!("pod {}/{} {problem}", pod.namespace, pod.name));
        match pods.node_of(&pod.namespace, &pod.name).await {
            Err(error) => Err(problem(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot be looked up: {error}"))),
            Ok(None) => Err(problem(StatusCode::NOT_FOUND, "does not exist, or has no node yet".into())),
            Ok(Some(node)) if candidates.includes(&node) && self.directory.node(node.as_str()).is_some() => Ok(node),
            Ok(Some(node)) => Err(problem(
                StatusCode::NOT_FOUND,
                format!("runs on {node}, which is not the edge node that was dialled"),
            )),
        }
    }
}

/// On an upgrade, both headers are the end user's and not the API server's.
fn header_claim(Parts { headers, uri, .. }: &Parts) -> Option<Claim> {
    if headers.contains_key(UPGRADE) {
        return None;
    }
    let text = |name: &str| headers.get(name)?.to_str().ok();
    text("x-forwarded-uri").and_then(proxied_node).map(Claim::Named).or_else(|| {
        // HTTP/2 has the host in the target.
        let host: Authority = uri.authority().cloned().or_else(|| text(HOST.as_str())?.parse().ok())?;
        Some(Claim::Dialled(host.host().parse().ok()?, host.port_u16()))
    })
}

/// From `/api/v1/nodes/[SCHEME:]NAME[:PORT]/proxy/…`.
fn proxied_node(uri: &str) -> Option<NodeName> {
    let target = uri.strip_prefix("/api/v1/nodes/")?.split('/').next()?;
    match target.split(':').collect::<Vec<_>>()[..] {
        [name] | [name, _] | [_, name, _] => name.parse().ok(),
        _ => None,
    }
}

fn ambiguous(names: &[NodeName]) -> Refusal {
    const NAMED: usize = 10;
    let named = names.iter().take(NAMED).map(NodeName::as_str).collect::<Vec<_>>().join(", ");
    let message = format!(
        "{} nodes share that address ({named}{}), so the request could be for any of them. Go through \
         /api/v1/nodes/NAME/proxy, name the node in SNI, or use sharedAddressPorts with the relay",
        names.len(),
        if names.len() > NAMED { ", …" } else { "" }
    );
    Refusal::new(StatusCode::BAD_GATEWAY, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_name_a_node_except_on_an_upgrade() {
        let claim = |pairs: &[(&'static str, &str)]| {
            let request =
                pairs.iter().fold(http::Request::builder(), |request, (name, value)| request.header(*name, *value));
            header_claim(&request.body(()).unwrap().into_parts().0)
        };
        let host = ("host", "[fd00::1]:10351");
        assert_eq!(claim(&[host]), Some(Claim::Dialled("fd00::1".parse().unwrap(), Some(10351))));
        for target in ["a", "a:10351", "https:a:10351"] {
            let uri = format!("/api/v1/nodes/{target}/proxy/metrics");
            assert_eq!(claim(&[host, ("x-forwarded-uri", &uri)]), Some(Claim::Named("a".parse().unwrap())));
            assert_eq!(claim(&[host, ("x-forwarded-uri", &uri), ("upgrade", "SPDY/3.1")]), None);
        }
    }
}
