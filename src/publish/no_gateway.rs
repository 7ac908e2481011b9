//! Keeps the condition `EdgeTunnel` from staying true when no gateway runs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use tokio::time::sleep;
use tracing::warn;

use super::write::{SECOND, WRITES_A_SECOND, write};
use crate::kube::{ApiError, Cluster};
use crate::nodes::{CONDITION_TYPE, Directory, Node, Reason, TunnelCondition};
use crate::watches::{GatewayPod, Peers};

/// A gateway that crashes is back before this.
const NO_GATEWAY_AFTER: Duration = Duration::from_mins(1);

/// Sets the condition of every connected node to `Unknown` whenever there has been no gateway for a while.
pub(crate) async fn watch_for_no_gateway(cluster: Cluster, directory: Arc<Directory>, peers: Arc<Peers>) {
    directory.completed().await;
    let mut pods = peers.subscribe();
    let has_gateway = |pods: &Vec<GatewayPod>| pods.iter().any(GatewayPod::may_hold_tunnels);
    loop {
        pods.wait_for(|pods| !has_gateway(pods)).await.ok();
        let marking = async {
            sleep(NO_GATEWAY_AFTER).await;
            while let Err(error) = mark_unknown(&cluster, &directory, |_| true, SECOND).await {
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
) -> Result<(), ApiError> {
    let message = "No gateway is running. Run `edgegate doctor`".into();
    let unknown = TunnelCondition { reason: Reason::NoGateway, since: SystemTime::now(), message };
    let mut names = directory.names();
    names.retain(|name| directory.node(name.as_str()).is_some_and(|node| node.is_said_connected() && is_meant(&node)));
    for batch in names.chunks(WRITES_A_SECOND) {
        let written = join_all(batch.iter().map(|name| write(cluster, name, &unknown))).await;
        if let Some(error) = written.into_iter().filter_map(Result::err).find(|error| error.code() != Some(404)) {
            return Err(error);
        }
        sleep(pause).await;
    }
    Ok(())
}
