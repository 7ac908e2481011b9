//! Reading a page of the admin port: from the gateway on this host, or from every replica in a cluster.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use futures::future::join_all;
use http::Method;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::pods::GatewayPods;
use super::service::{Proxy, READER};
use crate::kube::{Cluster, call};
use crate::local::fetch;

/// The list of 10,000 nodes is 4 MB, which takes a slow link this long.
const TIMEOUT: Duration = Duration::from_secs(30);

/// What the gateways said.
pub(crate) struct Answers<Page> {
    /// Each with its gateway's pod, if that has one.
    pub pages: Vec<(Option<String>, Page)>,
    /// Why the others did not answer.
    pub failures: Vec<anyhow::Error>,
}

/// Asks the gateway at the other end of a connection to its loopback.
pub(crate) async fn ask_local<Page: DeserializeOwned>(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    path: &str,
) -> anyhow::Result<Page> {
    let (code, text) = timeout(TIMEOUT, fetch(io, "localhost", path)).await??;
    ensure!(code.is_success(), "the admin port answered {code}");
    Ok(serde_json::from_str(&text)?)
}

/// Asks every gateway's pod, and fails if none answers. A port-forward goes first for those who may make one, since it
/// needs no route from the API server to the pods.
pub(crate) async fn ask_pods<Page: DeserializeOwned>(cluster: &Cluster, path: &str) -> anyhow::Result<Answers<Page>> {
    let pods = GatewayPods::list(cluster).await.map_err(|error| match error.code() {
        Some(403) => anyhow!("you lack the role edgegate:reader; docs/fleet.md shows how it is given"),
        _ => anyhow!("cannot find the gateways' pods: {error}"),
    })?;
    ensure!(
        !pods.running.is_empty(),
        "no gateway's pod runs in the namespace {}. Give --namespace, or run `edgegate doctor`. Without the chart, run \
         this on the gateway's host",
        cluster.namespace
    );
    let may_forward = may(cluster, "get", "pods/portforward", Some(&cluster.namespace), None).await;
    let proxy = OnceCell::new();
    let ask = async |pod: &str, port| {
        if may_forward
            && let Ok(mut forward) = call(cluster.own::<Pod>().portforward(pod, &[port])).await
            && let Some(stream) = forward.take_stream(port)
        {
            return ask_local(stream, path).await;
        }
        let proxy = proxy.get_or_try_init(|| Proxy::open(cluster, &pods, READER)).await?;
        Ok(serde_json::from_str(&timeout(TIMEOUT, proxy.ask(pod, &Method::GET, path)).await??)?)
    };
    let mut answers = Answers { pages: Vec::new(), failures: Vec::new() };
    for (pod, page) in join_all(pods.running.iter().map(async |(pod, port)| (pod, ask(pod, *port).await))).await {
        match page {
            Ok(page) => answers.pages.push((Some(pod.clone()), page)),
            Err(error) => answers.failures.push(error.context(format!("cannot ask the gateway {pod}"))),
        }
    }
    match answers.failures.pop_if(|_| answers.pages.is_empty()) {
        Some(failure) => Err(failure),
        None => Ok(answers),
    }
}

/// Says whether the caller may use a core `RESOURCE/SUBRESOURCE`. If that cannot be asked, it is worth a try.
pub(crate) async fn may(
    cluster: &Cluster,
    verb: &str,
    path: &str,
    namespace: Option<&str>,
    name: Option<&str>,
) -> bool {
    let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
    let attributes = ResourceAttributes {
        verb: Some(verb.into()),
        resource: Some(resource.into()),
        subresource: Some(subresource.into()),
        namespace: namespace.map(String::from),
        name: name.map(String::from),
        ..ResourceAttributes::default()
    };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), non_resource_attributes: None };
    let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
    let reviewed = call(cluster.all().create(&PostParams::default(), &review)).await;
    reviewed.ok().and_then(|review| review.status).is_none_or(|status| status.allowed)
}
