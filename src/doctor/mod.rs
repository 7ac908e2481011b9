//! Why a node is unreachable. Facts are gathered first; each cause is then a plain function of them.

mod api_server;
mod attempt;
mod before;
mod causes;
mod cloud_stream;
mod facts;
mod local;
mod pod_health;
mod probe;
mod reach;
mod report;
mod rights;
mod symptom;
mod workloads;

use anyhow::{Context, bail};
pub(crate) use cloud_stream::cloud_stream_answers;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
pub(crate) use report::Report;

use self::facts::{ClusterFacts, NodeFacts};
use self::report::NodeReport;
use self::symptom::Symptom;
use crate::kube::{Cluster, call};
use crate::nodes::EDGE_LABEL;
use crate::wire::NodeName;

const MAX_NODES: u32 = 20;
const CONCURRENT_NODES: usize = 10;

/// Examines a cluster, and changes nothing in it.
pub(crate) struct Doctor {
    pub cluster: Cluster,
    pub gateway_user: Option<String>,
    pub gateway_port: u16,
}

impl Doctor {
    /// Examines the workloads, and the node `only` or else the first few edge nodes.
    pub(crate) async fn examine(&self, only: Option<NodeName>) -> anyhow::Result<Report> {
        let (nodes, more_nodes) = self.nodes_to_examine(only.as_ref()).await?;
        let mut cluster = Box::pin(ClusterFacts::gather(self, nodes)).await;
        let gathering = futures::stream::iter(&cluster.edges).map(|node| NodeFacts::gather(self, &cluster, node));
        let facts: Vec<_> = gathering.buffered(CONCURRENT_NODES).filter_map(std::future::ready).collect().await;
        cluster.cannot_connect = facts.iter().any(|facts| facts.symptom == Symptom::NoConnection);
        let workloads = causes::of_workloads(&cluster);
        let report = async |facts: &NodeFacts| {
            let mut hops = causes::of_path(&cluster, facts);
            if facts.symptom == Symptom::Healthy {
                hops.extend(reach::examine(&self.cluster, &cluster.settings.reach, &facts.node.name).await);
            }
            NodeReport::new(facts.node.name.clone(), &workloads, hops)
        };
        let reports = futures::future::join_all(facts.iter().map(report)).await;
        let report = Report { more_nodes, ..Report::new(workloads, reports) };
        match only {
            _ if !report.nodes.is_empty() => Ok(report),
            Some(name) => bail!("{name} is not an edge node, because it lacks the label {EDGE_LABEL}"),
            None if cluster.has_chart() || !report.ok => Ok(report),
            None => bail!("no node has the label {EDGE_LABEL}"),
        }
    }

    async fn nodes_to_examine(&self, only: Option<&NodeName>) -> anyhow::Result<(Vec<Node>, bool)> {
        let api = self.cluster.all::<Node>();
        let Some(name) = only else {
            let list = call(api.list(&ListParams::default().labels(EDGE_LABEL).limit(MAX_NODES)))
                .await
                .context("cannot list the nodes")?;
            return Ok((list.items, list.metadata.continue_.is_some_and(|token| !token.is_empty())));
        };
        match call(api.get(name.as_str())).await {
            Err(error) if error.code() == Some(404) => bail!("there is no node {name}; `kubectl get nodes` lists them"),
            found => Ok((vec![found.context("cannot get the node")?], false)),
        }
    }
}
