//! Why a node is unreachable. Facts are gathered first; each cause is then a plain function of them.

mod api_server;
mod attempt;
mod causes;
mod cloud_stream;
mod exporters;
mod facts;
mod finding;
mod fleet;
mod gateways;
mod local;
mod node_facts;
mod pod_health;
mod probe;
mod reach;
mod report;
mod rights;
mod symptom;
mod workloads;

use anyhow::{Context, bail};
pub(crate) use attempt::{Attempt, reads_unverified_log};
pub(crate) use cloud_stream::cloud_stream_answers;
use futures::StreamExt;
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
pub(crate) use report::Report;
pub(crate) use symptom::Symptom;

use self::facts::ClusterFacts;
use self::finding::{Hop, NodeReport};
use self::fleet::EdgeStreamJob;
use self::node_facts::{Depth, NodeFacts};
use crate::kube::{ApiError, Cluster, call, list_each};
use crate::nodes::EDGE_LABEL;
use crate::wire::NodeName;

/// This many Ready nodes get every probe, and so does any other that fails on the way to the gateway.
const THOROUGH_NODES: usize = 20;
const CONCURRENT_NODES: usize = 32;
/// When this many nodes get no connection, and none gets one, the rest would only take as long to say the same.
const GIVE_UP_AFTER: usize = 64;

/// The nodes that are examined.
pub(crate) enum Selection {
    One(NodeName),
    /// All edge nodes, or those that match a label selector.
    Fleet(Option<String>),
}

/// Examines a cluster, and changes nothing in it.
pub(crate) struct Doctor {
    pub cluster: Cluster,
    pub gateway_user: Option<String>,
    pub gateway_port: u16,
    pub progress: ProgressBar,
}

impl Doctor {
    /// Examines the workloads and the selected nodes.
    pub(crate) async fn examine(&self, selection: Selection) -> anyhow::Result<Report> {
        let only = if let Selection::One(name) = &selection { Some(name) } else { None };
        let mut cluster = Box::pin(ClusterFacts::gather(self, self.nodes_to_examine(&selection).await?, only)).await;
        let (tried, more_nodes) = self.try_nodes(&cluster).await;
        cluster.cannot_connect = tried.iter().any(|(facts, _)| facts.symptom == Symptom::NoConnection);
        let workloads = causes::of_workloads(&cluster);
        let mut reports = Vec::new();
        let mut silent = Vec::new();
        for (NodeFacts { node, symptom, is_ready, is_tried, .. }, hops) in tried.into_iter().map(|(facts, reach)| {
            let hops = causes::of_path(&cluster, &facts).into_iter().chain(reach).collect();
            (facts, hops)
        }) {
            let answers = is_tried.then_some(symptom == Symptom::Healthy);
            let report = NodeReport::new(node.name.clone(), answers, &workloads, hops);
            let has_never_dialled = node.holder.is_none() && report.cause == Some("no-tunnel");
            if is_ready && has_never_dialled && node.release >= Some(EdgeStreamJob::SINCE_RELEASE) {
                silent.push(node.name);
            }
            reports.push(report);
        }
        // The job restarts edgecores, so it needs evidence that the cloud's side works.
        let is_the_edges_fault = !silent.is_empty() && reports.iter().any(|report| report.answers);
        let config_update_job = (is_the_edges_fault && self.has_jobs().await).then_some(EdgeStreamJob(silent));
        let report = Report { more_nodes, config_update_job, ..Report::new(workloads, reports) };
        match selection {
            _ if !report.nodes.is_empty() => Ok(report),
            Selection::One(name) => bail!("{name} is not an edge node, because it lacks the label {EDGE_LABEL}"),
            Selection::Fleet(Some(selector)) => bail!("no edge node matches {selector:?}"),
            Selection::Fleet(None) if cluster.has_chart() || !report.ok => Ok(report),
            Selection::Fleet(None) => bail!("no node has the label {EDGE_LABEL}"),
        }
    }

    /// Returns each node's facts and its findings about reach, by name, and whether some nodes were left untried.
    async fn try_nodes(&self, cluster: &ClusterFacts) -> (Vec<(NodeFacts, Vec<Hop>)>, bool) {
        self.progress.set_length(cluster.edges.len() as u64);
        let examine = async |(position, node)| {
            let depth = if position < THOROUGH_NODES { Depth::Thorough } else { Depth::Quick };
            let facts = Box::pin(NodeFacts::gather(self, cluster, node, depth)).await?;
            let reach = match facts.symptom {
                Symptom::Healthy => {
                    reach::examine(&self.cluster, &cluster.settings.reach, &facts.node.name, depth).await
                }
                _ => Vec::new(),
            };
            Some((facts, reach))
        };
        let nodes = futures::stream::iter(cluster.edges.iter().enumerate());
        let mut examined = nodes.map(examine).buffer_unordered(CONCURRENT_NODES);
        let mut tried = Vec::new();
        let mut is_hopeless = false;
        while !is_hopeless && let Some(result) = examined.next().await {
            self.progress.inc(1);
            tried.extend(result);
            is_hopeless = tried.len() == GIVE_UP_AFTER && tried.iter().all(|(facts, _)| facts.symptom.is_on_the_way());
        }
        self.progress.finish_and_clear();
        tried.sort_by(|(one, _), (another, _)| one.node.name.cmp(&another.node.name));
        (tried, is_hopeless && cluster.edges.len() > GIVE_UP_AFTER)
    }

    async fn has_jobs(&self) -> bool {
        let listed = call(self.cluster.client.list_api_group_resources(EdgeStreamJob::API)).await;
        listed.is_ok_and(|list| list.resources.iter().any(|resource| resource.name == "configupdatejobs"))
    }

    /// The Ready nodes come first, since they can show the most.
    async fn nodes_to_examine(&self, selection: &Selection) -> anyhow::Result<Vec<Node>> {
        let api = self.cluster.all::<Node>();
        let labels = match selection {
            Selection::Fleet(None) => EDGE_LABEL.into(),
            Selection::Fleet(Some(selector)) => format!("{EDGE_LABEL},{selector}"),
            Selection::One(name) => match call(api.get(name.as_str())).await {
                Err(error) if error.code() == Some(404) => {
                    bail!("there is no node {name}; `kubectl get nodes` lists them")
                }
                found => return Ok(vec![found.map_err(ApiError::for_a_person).context("cannot get the node")?]),
            },
        };
        let mut nodes = Vec::new();
        let listing = list_each(&api, ListParams::default().labels(&labels), |node| nodes.push(trimmed(node)));
        listing.await.map_err(ApiError::for_a_person).context("cannot list the nodes")?;
        nodes.sort_by_cached_key(|node| crate::watches::edge_node(node).is_none_or(|edge| edge.is_ready != Some(true)));
        Ok(nodes)
    }
}

/// Leaves out the bulk of a Node, so that a large fleet fits the memory of the chart's test pod.
fn trimmed(mut node: Node) -> Node {
    node.metadata.managed_fields = None;
    if let Some(status) = &mut node.status {
        (status.images, status.capacity, status.allocatable) = (None, None, None);
    }
    node
}
