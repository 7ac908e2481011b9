//! Keeps the condition `EdgeTunnelUnavailable` from staying true when no gateway runs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use tokio::time::sleep;
use tracing::warn;

use super::write::{NodeWrite, SECOND, WRITES_A_SECOND};
use crate::kube::{ApiError, Cluster};
use crate::nodes::{CONDITION_TYPE, Directory, Node, Reason, Replica, Replicas, TunnelCondition};
use crate::telemetry::Metrics;

/// A gateway that crashes is back before this.
const NO_GATEWAY_AFTER: Duration = Duration::from_mins(1);

/// Sets the condition of every connected node to `Unknown` whenever there has been no gateway for a while.
pub(crate) async fn watch_for_no_gateway(cluster: Cluster, directory: Arc<Directory>) {
    directory.completed().await;
    let mut pods = directory.replicas();
    let has_gateway = |pods: &Replicas| pods.all().any(Replica::may_hold_tunnels);
    loop {
        pods.wait_for(|pods| !has_gateway(pods)).await.ok();
        let marking = async {
            sleep(NO_GATEWAY_AFTER).await;
            while let Err(error) = mark_unknown(&cluster, &directory, |_| true, SECOND, &Metrics::default()).await {
                warn!("cannot set the condition {CONDITION_TYPE} to Unknown: {error}");
                sleep(NO_GATEWAY_AFTER).await;
            }
            // Only once, since a gateway that is merely not ready puts its conditions back.
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = marking => {}
            _ = pods.wait_for(has_gateway) => {}
        }
    }
}

pub(super) async fn mark_unknown(
    cluster: &Cluster,
    directory: &Directory,
    is_meant: impl Fn(&Node) -> bool,
    pause: Duration,
    metrics: &Metrics,
) -> Result<(), ApiError> {
    let message = "No gateway is running. Run `edgegate doctor`".into();
    let unknown = NodeWrite::of(TunnelCondition { reason: Reason::NoGateway, since: SystemTime::now(), message });
    let is_due = |node: &Arc<Node>| node.is_said_connected() && is_meant(node);
    let names: Vec<_> = directory.nodes().into_iter().filter(is_due).map(|node| node.name.clone()).collect();
    for batch in names.chunks(WRITES_A_SECOND) {
        let nodes: Vec<_> = batch.iter().filter_map(|name| directory.node(name.as_str()).filter(is_due)).collect();
        let written = join_all(nodes.iter().map(|node| unknown.send(cluster, node, metrics))).await;
        if let Some(error) = written.into_iter().filter_map(Result::err).find(|error| error.code() != Some(404)) {
            return Err(error);
        }
        sleep(pause).await;
    }
    Ok(())
}
