//! Reading a page of the admin port: from the gateway on this host, or from every replica in a cluster.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::cluster::ClusterFlags;
use super::is_kubectl_plugin;
use crate::config::ADMIN_PORT;
use crate::doctor::running_gateways;
use crate::kube::{Cluster, call, list_each};
use crate::net::fetch;
use crate::nodes::EDGE_LABEL;
use crate::telemetry::printable;

/// The list of 10,000 nodes is 4 MB, which takes a slow link this long.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(super) struct Gateways {
    /// Ask only the gateway at this admin listener, on loopback [default: the one at 127.0.0.1:10005 if there is one,
    /// and otherwise every replica in the cluster]
    #[arg(long, global = true, value_name = "IP:PORT")]
    admin: Option<SocketAddr>,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

/// What the gateways said, and the exit code, which is a failure if one of them did not answer.
pub(super) struct Answers<Page> {
    pub pages: Vec<Page>,
    pub code: ExitCode,
}

impl Gateways {
    pub(super) async fn ask<Page: DeserializeOwned>(&self, path: &str) -> anyhow::Result<Answers<Page>> {
        let address = self.admin.unwrap_or((Ipv4Addr::LOCALHOST, ADMIN_PORT).into());
        let no_answer =
            || format!("no gateway answers at {address}; run this in its pod or on its host, or give --admin");
        if self.admin.is_none() && (self.cluster.are_given() || is_kubectl_plugin()) {
            return ask_pods(&self.cluster.connect()?, path).await;
        }
        let page = match timeout(TIMEOUT, TcpStream::connect(address)).await.with_context(no_answer)? {
            Ok(socket) => read(socket, path).await,
            Err(_) if self.admin.is_none() => {
                return ask_pods(&self.cluster.connect().with_context(no_answer)?, path).await;
            }
            Err(error) => Err(error.into()),
        };
        Ok(Answers { pages: vec![page.with_context(no_answer)?], code: ExitCode::SUCCESS })
    }

    /// Returns the names of the edge nodes that match a label selector, if there is one.
    pub(super) async fn selected(&self, selector: Option<&str>) -> anyhow::Result<Option<HashSet<String>>> {
        let Some(selector) = selector else { return Ok(None) };
        let selection = ListParams::default().labels(&format!("{EDGE_LABEL},{selector}"));
        let mut names = HashSet::new();
        let nodes = self.cluster.connect()?.all::<Node>();
        list_each(&nodes, selection, |node| names.extend(node.metadata.name)).await.context("cannot list the nodes")?;
        Ok(Some(names))
    }
}

async fn ask_pods<Page: DeserializeOwned>(cluster: &Cluster, path: &str) -> anyhow::Result<Answers<Page>> {
    let gateways = running_gateways(cluster).await.context("cannot find the gateways' pods")?;
    ensure!(
        !gateways.is_empty(),
        "no gateway's pod runs in the namespace {}. Give --namespace, or run `edgegate doctor`. Without the chart, run \
         this on the gateway's host",
        cluster.namespace
    );
    let ask = async |pod: &Pod, port| {
        let mut forward = call(cluster.own::<Pod>().portforward(&pod.name_any(), &[port])).await.ok().context(
            "cannot forward a port to it. That needs the verbs get and create on pods/portforward, and a working kubelet",
        )?;
        read(forward.take_stream(port).context("the port-forward has no stream")?, path).await
    };
    let asked = gateways.iter().map(async |(pod, port)| {
        ask(pod, *port).await.with_context(|| format!("the gateway {} does not answer", pod.name_any()))
    });
    let (pages, failures): (Vec<_>, Vec<_>) = join_all(asked).await.into_iter().partition(Result::is_ok);
    if pages.is_empty() {
        return failures.into_iter().collect::<Result<_, _>>().map(|pages| Answers { pages, code: ExitCode::FAILURE });
    }
    for error in failures.iter().filter_map(|failure| failure.as_ref().err()) {
        eprintln!("Warning: this list is incomplete, because {}", printable(&format!("{error:#}")));
    }
    let code = if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    Ok(Answers { pages: pages.into_iter().flatten().collect(), code })
}

async fn read<Page: DeserializeOwned>(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    path: &str,
) -> anyhow::Result<Page> {
    let (code, text) = timeout(TIMEOUT, fetch(io, "localhost", path)).await??;
    ensure!(code.is_success(), "the admin port answered {code}");
    Ok(serde_json::from_str(&text)?)
}
