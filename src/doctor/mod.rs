//! Why a node is unreachable. Facts are gathered first; each hop is then a plain function of them.

mod api_server;
mod attempt;
mod before;
mod cloud_stream;
mod facts;
mod hops;
mod local;
mod platform;
mod pod_health;
mod probe;
mod reach;
mod report;
mod rights;
mod setup;
mod symptom;
mod workloads;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;

pub(crate) use cloud_stream::cloud_stream_answers;
pub(crate) use report::Report;

use self::facts::{ClusterFacts, NodeFacts};
use self::report::{Finding, Hop, NodeReport};
use self::setup::Surroundings;
use self::symptom::Symptom;
use crate::kube::{Cluster, call};
use crate::nodes::EDGE_LABEL;
use crate::wire::NodeName;

const MAX_NODES: u32 = 20;
const CONCURRENT_NODES: usize = 10;

pub(crate) struct Doctor {
    pub cluster: Cluster,
    pub gateway_user: Option<String>,
    pub gateway_port: u16,
}

impl Doctor {
    pub(crate) async fn examine(&self, only: Option<NodeName>) -> anyhow::Result<Report> {
        let (nodes, more_nodes) = self.nodes_to_examine(only.as_ref()).await?;
        let (report, has_chart) = self.examine_these(&nodes, more_nodes).await;
        match only {
            Some(name) => {
                ensure!(!report.nodes.is_empty(), "{name} is not an edge node, because it lacks the label {EDGE_LABEL}")
            }
            None => ensure!(!report.nodes.is_empty() || has_chart || !report.ok, "no node has the label {EDGE_LABEL}"),
        }
        Ok(report)
    }

    /// Also says whether the chart is installed.
    async fn examine_these(&self, nodes: &[Node], more_nodes: bool) -> (Report, bool) {
        let cluster = Box::pin(ClusterFacts::gather(self, nodes)).await;
        let gathering = futures::stream::iter(nodes).map(|node| NodeFacts::gather(self, &cluster, node));
        let facts: Vec<_> = gathering.buffered(CONCURRENT_NODES).filter_map(std::future::ready).collect().await;
        let workloads = match &cluster.setup {
            Ok(setup) => setup.findings(&Surroundings {
                edges: nodes,
                api_addresses: &cluster.api_addresses,
                has_local_relay: cluster.rules.as_ref().is_some_and(|rules| rules.has_relay),
                cannot_connect: facts.iter().any(|facts| facts.symptom == Symptom::NoConnection),
            }),
            Err(why) => vec![Hop { hop: "workloads", finding: Finding::unseen(format!("they cannot be read: {why}")) }],
        };
        let settings = cluster.setup.as_ref().map(|setup| setup.settings.clone()).unwrap_or_default();
        let report = async |facts: &NodeFacts| {
            let mut hops = hops::follow(&cluster, facts);
            if facts.symptom == Symptom::Healthy {
                hops.extend(reach::examine(&self.cluster, &settings.reach, &facts.node.name).await);
            }
            NodeReport::new(facts.node.name.clone(), &workloads, hops)
        };
        let reports = futures::future::join_all(facts.iter().map(report)).await;
        (Report::new(workloads, reports, more_nodes), cluster.has_chart())
    }

    async fn nodes_to_examine(&self, only: Option<&NodeName>) -> anyhow::Result<(Vec<Node>, bool)> {
        let api = Api::<Node>::all(self.cluster.client.clone());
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
