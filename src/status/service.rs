//! Reaching each gateway's admin port through the API server's proxy for their Service, as the chart's roles allow.
//!
//! A right to forward ports cannot be limited to the gateways' pods, whose names change, but this one can be limited to
//! one port of one Service. The API server picks a pod at random, so a request names its pod and is repeated until it
//! gets there. The API server also drops the caller's credentials. So the caller shows a short-lived token of one of
//! the chart's accounts, which have rights at gateways alone.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::{Method, Request, StatusCode};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::client::Body;
use tokio::time::timeout;

use super::pods::{GATEWAY, GatewayPods};
use crate::kube::{Cluster, call};
use crate::local::read_text;
use crate::telemetry::printable;

pub(crate) const TOKEN_HEADER: &str = "edgegate-token";
pub(crate) const TOKEN_AUDIENCE: &str = "edgegate-admin";
pub(crate) const POD_HEADER: &str = "edgegate-pod";

pub(crate) const READER: &str = "edgegate-reader";
pub(crate) const OPERATOR: &str = "edgegate-operator";
/// The shortest that Kubernetes gives, and the longest that a gateway accepts.
pub(crate) const TOKEN_SECONDS: i64 = 600;
/// For each pod behind the Service. One is then missed less than once in a million times.
const TRIES: usize = 14;
/// A gateway begins its answer at once, so a try that takes this long has probably gone to a dead host.
const OVERLAP_AFTER: Duration = Duration::from_secs(1);
/// How long a try may take to begin its answer.
const PATIENCE: Duration = Duration::from_secs(10);

/// The way through the Service, as one account.
pub(super) struct Proxy<'a> {
    cluster: &'a Cluster,
    token: String,
    pods: usize,
}

impl<'a> Proxy<'a> {
    pub(super) async fn open(cluster: &'a Cluster, pods: &GatewayPods, account: &str) -> anyhow::Result<Self> {
        if let Some(pod) = &pods.impostor {
            bail!(
                "the pod {} has the gateways' labels on an edge node, and could answer in their place; delete it",
                printable(pod)
            );
        }
        let spec = TokenRequestSpec {
            audiences: vec![TOKEN_AUDIENCE.into()],
            expiration_seconds: Some(TOKEN_SECONDS),
            ..TokenRequestSpec::default()
        };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let accounts = cluster.own::<ServiceAccount>();
        let issued = call(accounts.create_token_request(account, &PostParams::default(), &request)).await;
        let issued = issued.map_err(|error| match error.code() {
            Some(403) => {
                anyhow!("you lack the role {}. Ask someone who has it to run this, or an administrator to give it to you as \
                     docs/fleet.md shows", account.replace('-', ":"))
            }
            _ => anyhow!("cannot get a token for the account {account}: {error}"),
        })?;
        Ok(Self {
            cluster,
            token: issued.status.context("the API server gave no token")?.token,
            pods: pods.running.len(),
        })
    }

    /// Returns the text of that pod's answer. A pod on a dead host keeps a try waiting, so tries overlap.
    pub(super) async fn ask(&self, pod: &str, method: &Method, path: &str) -> anyhow::Result<String> {
        let namespace = &self.cluster.namespace;
        let uri = format!("/api/v1/namespaces/{namespace}/services/https:{GATEWAY}:admin/proxy{path}");
        let try_once = async || {
            let request = Request::builder().method(method).uri(&uri).header(TOKEN_HEADER, &self.token);
            let request = request.header(POD_HEADER, pod).body(Body::empty())?;
            anyhow::Ok(timeout(PATIENCE, self.cluster.client.send(request)).await.context("no answer in time")??)
        };
        let mut tries_left = TRIES * self.pods;
        let mut open = FuturesUnordered::new();
        let mut failure = anyhow!("the API server's requests do not get to it");
        while tries_left > 0 || !open.is_empty() {
            if tries_left > 0 {
                tries_left -= 1;
                open.push(try_once());
            }
            let Ok(Some(tried)) = timeout(OVERLAP_AFTER, open.next()).await else { continue };
            match tried {
                Ok(response) if response.status() == StatusCode::MISDIRECTED_REQUEST => {}
                Ok(response) if response.status() == StatusCode::OK => {
                    drop(open);
                    return Ok(read_text(response).await?.1);
                }
                Ok(response) => {
                    let (status, body) = read_text(response).await?;
                    let words = serde_json::from_str::<kube::core::Status>(&body).map_or(body, |it| it.message);
                    failure = anyhow!("{}", printable(words.trim().trim_start_matches("edgegate: ")));
                    // An earlier try may still succeed, and be the reason why this one found its stream gone.
                    if status.is_client_error() {
                        tries_left = 0;
                    }
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// Has this gateway end a stream. `path` is that of the admin port's route.
pub(crate) async fn end_stream_through_service(cluster: &Cluster, pod: &str, path: &str) -> anyhow::Result<()> {
    let pods = GatewayPods::list(cluster).await.context("cannot find the gateways' pods")?;
    Proxy::open(cluster, &pods, OPERATOR).await?.ask(pod, &Method::DELETE, path).await.map(drop)
}
