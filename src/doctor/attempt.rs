//! Having the API server itself try a node.

use std::time::Duration;

use http::header::{CONNECTION, UPGRADE};
use http::request::Builder;
use http::{Request, StatusCode};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use tokio::time::timeout;

use super::symptom::Symptom;
use crate::kube::{ApiError, Cluster, call};
use crate::telemetry::printable;

const UNVERIFIED_WAIT: Duration = Duration::from_secs(3);

/// How the API server's request to a node ended.
pub(crate) struct Attempt {
    /// `None` with no answer in time.
    pub symptom: Option<Symptom>,
    pub answer: String,
}

impl Attempt {
    /// A plain request can use a connection that was opened before the fault. For an upgrade the
    /// API server always dials anew, but it hides a good answer, so both are tried.
    pub(super) async fn make(cluster: &Cluster, node: &str, patience: Duration) -> Self {
        let upgrade = health(node).header(CONNECTION, "Upgrade").header(UPGRADE, "SPDY/3.1");
        let (pooled, fresh) = tokio::join!(Self::plain(cluster, node, patience), ask(cluster, upgrade, patience));
        let cannot_connect = |symptom| (Symptom::Unresolved..=Symptom::ClientRejected).contains(&symptom);
        match fresh.symptom.is_none_or(cannot_connect) && pooled.symptom > Some(Symptom::ClientRejected) {
            true => fresh,
            false => pooled,
        }
    }

    pub(super) async fn plain(cluster: &Cluster, node: &str, patience: Duration) -> Self {
        let attempt = ask(cluster, health(node), patience).await;
        match attempt.symptom {
            Some(Symptom::NotTried) => Self::by_log(cluster, node, patience).await.unwrap_or(attempt),
            _ => attempt,
        }
    }

    /// The right to a node's proxy is a shell on it, so `helm test` does without, and asks for no lines of a log.
    pub(crate) async fn by_log(cluster: &Cluster, node: &str, patience: Duration) -> Option<Self> {
        Some(match log_on(cluster, node).await.ok()? {
            Some(log) => ask(cluster, Request::get(format!("{log}&tailLines=0")), patience).await,
            None => Self { symptom: Some(Symptom::NoPodToTry), answer: String::new() },
        })
    }
}

/// Says whether the API server gets the first byte of a log from the node, if it verifies nothing. cloudStream also
/// answers 200 for a tunnel that has ended, but with no byte.
pub(crate) async fn reads_unverified_log(cluster: &Cluster, node: &str) -> bool {
    let Ok(Some(log)) = log_on(cluster, node).await else { return false };
    let request = Request::get(format!("{log}&limitBytes=1&insecureSkipTLSVerifyBackend=true"));
    matches!(timeout(UNVERIFIED_WAIT, cluster.fetch(request)).await, Ok(Ok((StatusCode::OK, text))) if !text.is_empty())
}

/// Returns the path of the log of a pod that runs on the node.
async fn log_on(cluster: &Cluster, node: &str) -> Result<Option<String>, ApiError> {
    let running = ListParams::default().fields(&format!("spec.nodeName={node},status.phase=Running")).match_any();
    Ok(call(cluster.all::<Pod>().list(&running)).await?.items.pop().and_then(|pod| {
        let container = &pod.spec.as_ref()?.containers.last()?.name;
        Some(format!("/api/v1/namespaces/{}/pods/{}/log?container={container}", pod.namespace()?, pod.name_any()))
    }))
}

fn health(node: &str) -> Builder {
    Request::get(format!("/api/v1/nodes/{node}/proxy/healthz"))
}

async fn ask(cluster: &Cluster, request: Builder, patience: Duration) -> Attempt {
    let (symptom, answer) = match timeout(patience, cluster.fetch(request)).await {
        Ok(Ok((status, body))) => {
            let message = serde_json::from_str::<kube::core::Status>(&body).map_or(body, kubelets_words);
            (Some(Symptom::of(status, &message)), printable(message.trim()))
        }
        Ok(Err(error)) => (Some(Symptom::NotTried), format!("{error:#}")),
        Err(_) => (None, format!("no answer in {patience:?}")),
    };
    Attempt { symptom, answer }
}

/// For a log, the API server wraps the kubelet's answer in words of its own, and repeats it as the cause.
fn kubelets_words(status: kube::core::Status) -> String {
    let causes = status.details.into_iter().flat_map(|details| details.causes);
    let mut quoted = causes.filter(|cause| cause.message.starts_with("edgegate:"));
    quoted.next().map_or(status.message, |cause| cause.message)
}
