//! The flags that say which gateways to ask: the one on this host, or every replica in a cluster.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::is_kubectl_plugin;
use crate::config::ADMIN_PORT;
use crate::kube::{ApiError, ClusterFlags, list_each};
use crate::nodes::EDGE_LABEL;
use crate::status::{Answers, ask_local, ask_pods};
use crate::telemetry::printable;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Gateways {
    /// Ask only the gateway at this admin listener, on loopback [default: the one at 127.0.0.1:10005 if there is one,
    /// and otherwise every replica in the cluster]
    #[arg(long, global = true, value_name = "IP:PORT")]
    admin: Option<SocketAddr>,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

impl Gateways {
    /// Returns each gateway's page with its pod, and the exit code, which is a failure if one did not answer.
    pub(super) async fn ask<Page: DeserializeOwned>(
        &self,
        path: &str,
    ) -> anyhow::Result<(Vec<(Option<String>, Page)>, ExitCode)> {
        let Answers { pages, failures } = self.answers(path).await?;
        for error in &failures {
            eprintln!("Warning: this list is incomplete: {}", printable(&format!("{error:#}")));
        }
        Ok((pages, if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }))
    }

    async fn answers<Page: DeserializeOwned>(&self, path: &str) -> anyhow::Result<Answers<Page>> {
        let address = self.admin.unwrap_or((Ipv4Addr::LOCALHOST, ADMIN_PORT).into());
        let no_answer =
            || format!("no gateway answers at {address}; run this in its pod or on its host, or give --admin");
        if self.admin.is_none() && (self.cluster.are_given() || is_kubectl_plugin()) {
            return ask_pods(&self.cluster.connect()?, path).await;
        }
        let page = match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.with_context(no_answer)? {
            Ok(socket) => ask_local(socket, path).await,
            Err(_) if self.admin.is_none() => {
                return ask_pods(&self.cluster.connect().with_context(no_answer)?, path).await;
            }
            Err(error) => Err(error.into()),
        };
        Ok(Answers { pages: vec![(None, page.with_context(no_answer)?)], failures: Vec::new() })
    }

    /// Returns the names of the edge nodes that match a label selector, if there is one.
    pub(super) async fn selected(&self, selector: Option<&str>) -> anyhow::Result<Option<HashSet<String>>> {
        let Some(selector) = selector else { return Ok(None) };
        let selection = ListParams::default().labels(&format!("{EDGE_LABEL},{selector}"));
        let mut names = HashSet::new();
        let nodes = self.cluster.connect()?.all::<Node>();
        let listed = list_each(&nodes, selection, |node| names.extend(node.metadata.name)).await;
        listed.map_err(ApiError::for_a_person).context("cannot list the nodes")?;
        Ok(Some(names))
    }
}
