//! Whether a node's listed ports and labelled pods answer at their real addresses.
//!
//! These findings are only warnings, since logs and exec work without them.

use std::time::Duration;

use futures::future::join_all;
use http::Request;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use tokio::time::timeout;

use super::exporters;
use super::finding::{Finding, Hop};
use super::node_facts::Depth;
use crate::config::Reach;
use crate::kube::{Cluster, call};
use crate::pods::{Pod, REACH_LABEL};
use crate::telemetry::printable;
use crate::wire::NodeName;

const ATTEMPT: Duration = Duration::from_secs(6);
/// Of each node.
const PODS_TRIED: usize = 5;
/// What a server in Go answers to plain HTTP on a port with TLS.
const WANTS_TLS: &str = "Client sent an HTTP request to an HTTPS server";

pub(super) async fn examine(cluster: &Cluster, settings: &Reach, node: &NodeName, depth: Depth) -> Vec<Hop> {
    let of_ports = settings.node_ports.iter().map(async |port| {
        judge(&format!("port {port}"), ask(cluster, &format!("/api/v1/nodes/{node}:{port}/proxy/")).await)
    });
    let of_pods = async {
        if !settings.pods && depth == Depth::Quick {
            return Vec::new();
        }
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}")).match_any();
        let pods = match call(cluster.all::<core::Pod>().list(&on_node)).await {
            Ok(pods) => pods,
            Err(error) if settings.pods => return vec![Finding::unseen(format!("the pods cannot be listed: {error}"))],
            Err(_) => return Vec::new(),
        };
        let labelled: Vec<_> =
            pods.iter().filter_map(Pod::of).filter(|pod| pod.ports.is_some()).take(PODS_TRIED).collect();
        let tried = match labelled.is_empty() {
            _ if !settings.pods => Vec::new(),
            true => vec![Finding::ok(format!("no pod here has the label {REACH_LABEL}=true"))],
            false => join_all(labelled.iter().map(|pod| try_pod(cluster, pod))).await,
        };
        pods.iter().filter_map(exporters::examine).take(PODS_TRIED).chain(tried).collect()
    };
    let (of_ports, of_pods) = tokio::join!(join_all(of_ports), of_pods);
    of_ports.into_iter().chain(of_pods).map(|finding| Hop { hop: "reach", finding }).collect()
}

async fn try_pod(cluster: &Cluster, pod: &Pod) -> Finding {
    let (namespace, name) = pod.key.split_once('/').unwrap_or_default();
    let Some(port) = pod.reachable_ports().first() else {
        let detail = format!("pod {} has the label, but declares no TCP port", pod.key);
        return Finding::warning("reach-no-port", detail, "Add the port to a container's ports.");
    };
    let answer = ask(cluster, &format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy/")).await;
    judge(&format!("port {port} of pod {}", pod.key), answer)
}

/// The words of the API server or of the gateway, which are empty if the port itself answered. `None` without an
/// answer in time.
async fn ask(cluster: &Cluster, path: &str) -> Option<String> {
    Some(match timeout(ATTEMPT, cluster.fetch(Request::get(path))).await.ok()? {
        Ok((_, body)) if body.starts_with("edgegate: ") || body.starts_with(WANTS_TLS) => body,
        Ok((_, body)) => {
            serde_json::from_str::<kube::core::Status>(&body).map(|status| status.message).unwrap_or_default()
        }
        Err(error) => format!("{error:#}"),
    })
}

fn judge(what: &str, answer: Option<String>) -> Finding {
    match answer.map(|words| printable(words.trim())) {
        Some(words) if words.starts_with(WANTS_TLS) && !what.contains("pod") => exporters::tls_on_node_address(what),
        Some(words) if words.is_empty() || words.starts_with(WANTS_TLS) => Finding::ok(format!("{what} answers")),
        Some(words) if words.starts_with("edgegate: ") => {
            Finding::warning("reach-refused", format!("{what} is refused"), words.trim_start_matches("edgegate: "))
        }
        Some(words) if !words.contains("dial tcp") => Finding::unseen(format!("{what} gave no HTTP answer: {words}")),
        _ => Finding::warning(
            "reach-not-captured",
            format!("{what} does not answer the API server"),
            "Check that the relay has --reach-port or --reach-pods, that the address is within its --reach-range \
             (the chart's relay.reachRanges), \
             and that nothing in the cloud holds that address.",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_tells_a_refusal_from_a_port_that_no_relay_captures() {
        for (answer, cause) in [
            (Some(""), None),
            (Some("tls: first record does not look like a TLS handshake"), None),
            (Some("edgegate: port 80 is not in reach.nodePorts"), Some("reach-refused")),
            (Some("dial tcp 192.168.1.100:9100: connect: no route to host"), Some("reach-not-captured")),
            (Some(WANTS_TLS), Some("reach-tls")),
            (None, Some("reach-not-captured")),
        ] {
            assert_eq!(judge("port 80", answer.map(String::from)).cause, cause, "{answer:?}");
        }
    }
}
