//! Why a node is unreachable. Facts are gathered first; each hop is then a plain function of them.

mod facts;
mod hops;
mod local;
mod probe;
mod report;
mod rights;
mod symptom;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;

use self::facts::{ClusterFacts, NodeFacts};
use self::report::{NodeReport, Report};
use crate::cluster::{Cluster, EDGE_LABEL, call};
use crate::nodes::NodeName;

const MAX_NODES: u32 = 20;
const CONCURRENT_NODES: usize = 10;

pub struct Doctor {
    pub cluster: Cluster,
    pub gateway_user: Option<String>,
    pub gateway_port: u16,
}

impl Doctor {
    pub async fn examine(&self, only: Option<NodeName>) -> anyhow::Result<Report> {
        let (nodes, more_nodes) = self.patients(only).await?;
        let cluster = ClusterFacts::gather(self).await;
        let examine = async |node: &Node| {
            let facts = NodeFacts::gather(self, &cluster, node).await?;
            Some(NodeReport::new(facts.node.name.clone(), hops::follow(&cluster, &facts)))
        };
        let reports: Vec<_> = futures::stream::iter(&nodes).map(examine).buffered(CONCURRENT_NODES).collect().await;
        let reports: Vec<_> = reports.into_iter().flatten().collect();
        ensure!(!reports.is_empty(), "that is no edge node, or there is none: an edge node has the label {EDGE_LABEL}");
        Ok(Report::new(reports, more_nodes))
    }

    async fn patients(&self, only: Option<NodeName>) -> anyhow::Result<(Vec<Node>, bool)> {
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
