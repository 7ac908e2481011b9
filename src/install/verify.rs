//! Proving the install with a real request, through the API server, to a connected edge.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use tokio::time::Instant;

use super::edges::Edge;
use super::until;
use crate::doctor::Doctor;
use crate::doctor::workloads::{GATEWAY, Workloads, get};
use crate::kube::{Cluster, call};

const RELAY: &str = "edgegate-host-relay";
// Together these stay inside Helm's five minutes.
const ROLLOUT: Duration = Duration::from_mins(2);
const RELAY_ROLLOUT: Duration = Duration::from_secs(45);
const PATIENCE: Duration = Duration::from_mins(1);
/// Edges redial every 2 s, and one whose old connection died unseen notices within this time.
const REDIAL: Duration = Duration::from_secs(20);
const NODES_TRIED: usize = 20;

/// Returns what was proved.
pub(crate) async fn verify(doctor: &Doctor) -> anyhow::Result<String> {
    let cluster = &doctor.cluster;
    if let Err(stuck) = until(ROLLOUT, async || gateway_is_replaced(cluster).await).await {
        bail!("{stuck:#}.\n\n{}", doctor.examine_these(&[], false).await.0);
    }
    // One cloud node that is down holds this up for ever, and the request shows whether that matters.
    let relays = async || {
        let relay: DaemonSet = get(cluster, RELAY).await?.context("there is no relay")?;
        let status = relay.status.filter(|it| it.observed_generation == relay.metadata.generation).unwrap_or_default();
        let wanted = Some(status.desired_number_scheduled);
        ensure!(
            status.updated_number_scheduled == wanted && status.number_available == wanted,
            "the relay is still starting"
        );
        Ok(())
    };
    until(RELAY_ROLLOUT, relays).await.ok();

    let (began, nodes) = (Instant::now(), Api::<Node>::all(cluster.client.clone()));
    until(PATIENCE, async || {
        let edges = Edge::list(cluster).await?;
        let tried = try_join_all(edges.iter().take(NODES_TRIED).map(|edge| call(nodes.get(&edge.name)))).await?;
        let (report, _) = doctor.examine_these(&tried, edges.len() > tried.len()).await;
        if let Some(healthy) = report.nodes.iter().find(|node| node.is_healthy) {
            return Ok(format!(
                "Verified: the API server reached the kubelet of {} through the gateway.",
                healthy.node
            ));
        }
        let lack_tunnels = report.nodes.iter().all(|node| node.cause == Some("no-tunnel"));
        ensure!(lack_tunnels && !report.has_broken_workload(), "no edge node can be reached.\n\n{report}");
        ensure!(edges.is_empty() || began.elapsed() > REDIAL, "no edge has connected");
        Ok(match edges.len() {
            0 => "Not verified: there is no edge node to try. Run `helm test` once one has joined.".into(),
            _ => format!(
                "Not verified: there is no connected edge to try. The API server reaches the gateway, but none of the \
                 {} nodes that were tried has a tunnel. Turn edgeStream on in edgecore.yaml, and run `helm test`.",
                tried.len()
            ),
        })
    })
    .await
}

/// Until the old pods are gone, it could be one of them that answers.
async fn gateway_is_replaced(cluster: &Cluster) -> anyhow::Result<()> {
    let deployment: Deployment = get(cluster, GATEWAY).await?.context("the gateway's Deployment does not exist")?;
    ensure!(is_rolled_out(&deployment), "the gateway's new pods are not ready");
    let pods = Workloads::read(cluster).await?.chart_pods;
    ensure!(pods.iter().all(|pod| pod.metadata.deletion_timestamp.is_none()), "an old gateway has not stopped");
    Ok(())
}

pub(super) fn is_rolled_out(deployment: &Deployment) -> bool {
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
    deployment.status.as_ref().is_some_and(|status| {
        status.observed_generation == deployment.metadata.generation
            && [status.replicas, status.updated_replicas, status.available_replicas]
                .iter()
                .all(|count| count.unwrap_or(0) == wanted)
    })
}
