//! Whether a node's listed ports and labelled pods answer at their real addresses.
//!
//! These findings are only warnings, since logs and exec work without them.

use std::time::Duration;

use futures::future::join_all;
use http::Request;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use tokio::time::timeout;

use super::report::{Finding, Hop};
use crate::config::Reach;
use crate::kube::{Cluster, call};
use crate::pods::{Pod, REACH_LABEL};
use crate::telemetry::printable;
use crate::wire::NodeName;

const ATTEMPT: Duration = Duration::from_secs(6);
/// Of each node.
const PODS_TRIED: u32 = 5;

pub(super) async fn examine(cluster: &Cluster, settings: &Reach, node: &NodeName) -> Vec<Hop> {
    let of_ports = settings.node_ports.iter().map(async |port| {
        judge(&format!("port {port}"), ask(cluster, &format!("/api/v1/nodes/{node}:{port}/proxy/")).await)
    });
    let of_pods = async {
        let selection =
            ListParams::default().labels(&format!("{REACH_LABEL}=true")).fields(&format!("spec.nodeName={node}"));
        match call(cluster.all::<core::Pod>().list(&selection.limit(PODS_TRIED))).await {
            Ok(pods) => {
                let pods: Vec<_> = pods.iter().filter_map(Pod::of).collect();
                match pods.is_empty() {
                    true => vec![Finding::ok(format!("no pod here has the label {REACH_LABEL}=true"))],
                    false => join_all(pods.iter().map(|pod| try_pod(cluster, pod))).await,
                }
            }
            Err(error) => vec![Finding::unseen(format!("the pods cannot be listed: {error}"))],
        }
    };
    let (of_ports, of_pods) =
        tokio::join!(join_all(of_ports), async { if settings.pods { of_pods.await } else { Vec::new() } });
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
        Ok((_, body)) if body.starts_with("edgegate: ") => body,
        Ok((_, body)) => {
            serde_json::from_str::<kube::core::Status>(&body).map(|status| status.message).unwrap_or_default()
        }
        Err(error) => format!("{error:#}"),
    })
}

fn judge(what: &str, answer: Option<String>) -> Finding {
    match answer.map(|words| printable(words.trim())) {
        Some(words) if words.is_empty() => Finding::ok(format!("{what} answers")),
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
            (None, Some("reach-not-captured")),
        ] {
            assert_eq!(judge("port 80", answer.map(String::from)).cause, cause, "{answer:?}");
        }
    }
}
