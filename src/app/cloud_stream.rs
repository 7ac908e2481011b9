//! Notices when relays fail to steer, so that edges and anonymous callers can reach cloudStream.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::ListParams;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::doctor::cloud_stream_answers;
use crate::kube::{ApiError, CLOUDCORE, CloudcoreSettings, Cluster, call};
use crate::nodes::Directory;
use crate::telemetry::Metrics;
use crate::watches::{RECORD_NAME, parse_record, pods_behind};

const LOOK_EVERY: Duration = Duration::from_secs(30);
const CONCURRENT_PROBES: usize = 16;

/// Dials each cloudcore's tunnel port as an edge would. `assumed_port` is for a cloudcore with no ConfigMap.
pub(super) async fn watch_for_gaps(
    cluster: Cluster,
    assumed_port: u16,
    directory: Arc<Directory>,
    metrics: Arc<Metrics>,
) {
    directory.completed().await;
    let mut reported = BTreeSet::new();
    loop {
        // Right after an install, the relays may not have started yet.
        sleep(LOOK_EVERY).await;
        let listeners = match tunnel_listeners(&cluster, assumed_port, &directory).await {
            Ok(listeners) => listeners,
            Err(error) => {
                warn!("cannot check whether cloudStream can be reached: {error}");
                continue;
            }
        };
        let probes = listeners.into_iter().map(|at| async move { cloud_stream_answers(at).await.then_some(at) });
        let open: BTreeSet<_> = futures::stream::iter(probes)
            .buffer_unordered(CONCURRENT_PROBES)
            .filter_map(std::future::ready)
            .collect()
            .await;
        for address in open.difference(&reported) {
            warn!(
                "cloudStream answers at {address}, so it takes edges' tunnels and serves anonymous callers; `edgegate doctor` says why"
            );
        }
        for address in reported.difference(&open) {
            info!("cloudStream no longer answers at {address}");
        }
        metrics.cloud_stream_open.set(open.len().try_into().unwrap_or(i64::MAX));
        reported = open;
    }
}

/// The record also lists a cloudcore that is no pod, and the Service a pod whose entry KubeEdge has dropped.
async fn tunnel_listeners(
    cluster: &Cluster,
    assumed_port: u16,
    directory: &Directory,
) -> Result<Vec<SocketAddr>, ApiError> {
    let map = async |maps: Api<ConfigMap>, name| {
        let listed = call(maps.list(&ListParams::default().fields(&format!("metadata.name={name}")))).await?;
        Ok::<_, ApiError>(listed.items.into_iter().next())
    };
    let settings = map(cluster.of_cloudcore(), CLOUDCORE).await?.and_then(|map| CloudcoreSettings::of(&map).ok());
    let port = settings.map_or(assumed_port, |settings| settings.stream_ports.tunnel);
    let record = map(cluster.own(), RECORD_NAME).await?.and_then(|map| parse_record(&map).ok()).unwrap_or_default();
    let pods = pods_behind(&cluster.of_cloudcore(), CLOUDCORE, directory).await?;
    let ips: BTreeSet<IpAddr> = record.into_keys().chain(pods).collect();
    Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
}
