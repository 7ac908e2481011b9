//! Stopping in order: wait for the next gateway, hand the tunnels over, and cut what is left with the reason.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::parts::Parts;
use crate::local::is_local_address;
use crate::nodes::{Directory, Replicas};
use crate::tunnel::{Phase, TunnelServer};

/// The last part of the drain is kept for telling the remaining callers that their streams were cut.
const LAST_WORDS: Duration = Duration::from_secs(3);
/// However long the drain is, a Deployment that is scaled to zero should not wait longer than this.
const SUCCESSOR_WAIT: Duration = Duration::from_mins(1);
/// After an uninstall, edges have to get back to cloudStream.
const WITHOUT_SERVICE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Waits until another gateway takes tunnels, and says whether one does.
async fn has_successor(directory: &Directory) -> bool {
    let is_known = |replicas: &Replicas| !replicas.has_pods() || replicas.ready().any(|ip| !is_local_address(ip));
    let mut replicas = directory.replicas();
    matches!(timeout(SUCCESSOR_WAIT, replicas.wait_for(is_known)).await, Ok(Ok(replicas)) if replicas.has_pods())
}

/// Drains a gateway that takes no new tunnels. `serving` is its kubelet port, which stays open while a tunnel does.
pub(super) async fn drain(parts: &Parts, edges: &Arc<TunnelServer>, serving: &mut JoinSet<()>) {
    let Parts { config, tunnels, router, tasks, directory, draining, metrics, .. } = parts;
    let drain = config.limits.drain;
    info!("draining {} streams, for at most {drain:?}", metrics.streams.get());
    tasks.close();
    let last_words = LAST_WORDS.min(drain / 2);
    let mut stop_serving = async || {
        serving.shutdown().await;
        draining.cancel();
    };
    let in_order = async {
        router.enter(Phase::HandingOver);
        if !tunnels.is_empty() && !has_successor(directory).await {
            router.enter(Phase::Stopping);
        }
        // An edge whose handshake was under way can still arrive.
        while !tasks.is_empty() {
            router.hand_over().await;
            router.enter(Phase::Stopping);
            // The connections that were held get their answer first.
            sleep(LOOK_EVERY).await;
            stop_serving().await;
        }
    };
    let uninstalled = async {
        directory.replicas().wait_for(|replicas| !replicas.has_pods()).await.ok();
        sleep(WITHOUT_SERVICE).await;
    };
    tokio::select! {
        () = in_order => {}
        () = sleep(drain.saturating_sub(last_words)) => {}
        () = uninstalled, if config.cluster.gateway_service.is_some() => {}
    }
    router.enter(Phase::Stopping);
    edges.end_all_tunnels();
    sleep(LOOK_EVERY).await;
    stop_serving().await;
    timeout(last_words, tasks.wait()).await.ok();
}
