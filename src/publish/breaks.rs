//! Keeps every node's breaks in ConfigMaps that all gateways share, so that they outlive a gateway.
//!
//! One write carries the news of many nodes, and writes are paced by their size. So the API server's load has a bound
//! however many links flap, and only the delay grows.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::kube::{ApiError, Cluster, call};
use crate::nodes::Directory;
use crate::status::{History, News};
use crate::telemetry::{Throttle, warn_throttled};
use crate::tunnel::Registry;
use crate::wire::NodeName;

const FORMAT_VERSION: u32 = 1;
const KEY: &str = "breaks";
/// The chart makes this many. Each holds about 2,500 nodes that have had five breaks.
const MAPS: usize = 16;
/// What one gateway reads and writes here in a second, at most.
const BYTES_A_SECOND: usize = 100_000;
const LOOK_EVERY: Duration = Duration::from_secs(2);
const AFTER_A_FAULT: Duration = Duration::from_secs(30);
/// How long a person's command, or a gateway that stops, waits for the API server.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Stored {
    version: u32,
    nodes: BTreeMap<NodeName, History>,
}

/// The ConfigMaps `SERVICE-breaks-N`.
pub(crate) struct BreakStore {
    api: Api<ConfigMap>,
    service: String,
    directory: Arc<Directory>,
    tunnels: Arc<Registry>,
    /// Each is held while that map's news are neither in the log nor stored.
    maps: [Mutex<()>; MAPS],
}

/// The format fixes this, so it cannot be the standard library's hash.
fn map_of(node: &NodeName) -> usize {
    let mut crc = flate2::Crc::new();
    crc.update(node.as_str().as_bytes());
    crc.sum() as usize % MAPS
}

impl BreakStore {
    /// Makes the store for the gateways behind `service`.
    pub(crate) fn new(
        cluster: &Cluster,
        service: String,
        directory: Arc<Directory>,
        tunnels: Arc<Registry>,
    ) -> Arc<Self> {
        Arc::new(Self { api: cluster.own(), service, directory, tunnels, maps: Default::default() })
    }

    /// Stores the news as they come, for ever.
    pub(crate) async fn keep_storing(self: Arc<Self>) {
        self.directory.completed().await;
        let warnings = Throttle::default();
        loop {
            sleep(LOOK_EVERY).await;
            let mut fault = None;
            for map in 0..MAPS {
                match self.store(map).await {
                    Ok(bytes) => sleep(Duration::from_millis((bytes * 1000 / BYTES_A_SECOND) as u64)).await,
                    Err(error) => fault = Some(error),
                }
            }
            if let Some(error) = fault {
                warn_throttled!(warnings, "the breaks of tunnels are not stored: {error:#}");
                sleep(AFTER_A_FAULT).await;
            }
        }
    }

    /// Stores all the news at once, before the gateway stops.
    pub(crate) async fn flush(&self) {
        // Gateways that stop together conflict, and one of them wins each time.
        let until_stored = async |map| while self.store(map).await.is_ok_and(|bytes| bytes > 0) {};
        if self.directory.is_complete() {
            timeout(PATIENCE, join_all((0..MAPS).map(until_stored))).await.ok();
        }
    }

    /// Returns the stored breaks of one node or of all, and `None` if they cannot be read.
    pub(crate) async fn read(&self, only: Option<&NodeName>) -> Option<HashMap<NodeName, History>> {
        let maps = (0..MAPS).filter(|map| only.is_none_or(|node| map_of(node) == *map));
        let read = timeout(PATIENCE, join_all(maps.map(|map| self.get(map)))).await.ok()?;
        let nodes: Option<Vec<_>> = read.into_iter().map(|read| Some(read.ok()?.1.nodes)).collect();
        Some(nodes?.into_iter().flatten().collect())
    }

    fn name(&self, map: usize) -> String {
        format!("{}-breaks-{map}", self.service)
    }

    async fn get(&self, map: usize) -> anyhow::Result<(ConfigMap, Stored)> {
        let object =
            call(self.api.get(&self.name(map))).await.with_context(|| format!("cannot read {}", self.name(map)))?;
        let text = object.data.as_ref().and_then(|data| data.get(KEY));
        let stored = text.map_or(Ok(Stored { version: FORMAT_VERSION, nodes: BTreeMap::new() }), |text| parse(text));
        Ok((
            object,
            stored.with_context(|| format!("the ConfigMap {} is unreadable; delete its data", self.name(map)))?,
        ))
    }

    /// Returns how many bytes that took, and 0 with no news.
    async fn store(&self, map: usize) -> anyhow::Result<usize> {
        let _turn = self.maps.get(map).context("there is no such map")?.lock().await;
        let news = self.tunnels.breaks.take(|node| map_of(node) == map);
        if news.is_empty() {
            return Ok(0);
        }
        let written = self.write(map, &news).await;
        if !matches!(written, Ok((_, Outcome::Stored))) {
            self.tunnels.breaks.put_back(news);
        }
        Ok(written?.0)
    }

    async fn write(&self, map: usize, news: &HashMap<NodeName, News>) -> anyhow::Result<(usize, Outcome)> {
        let (object, before) = self.get(map).await?;
        let mut after = before.clone();
        news.iter().for_each(|(node, news)| after.nodes.entry(node.clone()).or_default().apply(news));
        after.nodes.retain(|node, history| history.count > 0 && self.directory.node(node.as_str()).is_some());
        let text = json!(after).to_string();
        if after == before {
            return Ok((text.len(), Outcome::Stored));
        }
        let patch = json!({ "metadata": { "resourceVersion": object.resource_version() }, "data": { KEY: text } });
        let outcome = match call(self.api.patch(&self.name(map), &PatchParams::default(), &Patch::Merge(patch))).await {
            Err(error) if ApiError::is_conflict(&error) => Outcome::Conflict,
            written => written.map(|_| Outcome::Stored).with_context(|| format!("cannot write {}", self.name(map)))?,
        };
        Ok((text.len() * 2, outcome))
    }
}

enum Outcome {
    Stored,
    Conflict,
}

fn parse(text: &str) -> anyhow::Result<Stored> {
    let stored: Stored = serde_json::from_str(text)?;
    ensure!(stored.version == FORMAT_VERSION, "it has the format {}", stored.version);
    Ok(stored)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_version_1_opens() {
        let text = r#"{"nodes":{"edge-a":{"count":7,"last":[{"at":"2026-12-31T10:00:00.000001Z","cause":"silent","seconds":31}]}},"version":1}"#;
        assert_eq!(json!(parse(text).unwrap()).to_string(), text);
        assert_eq!(map_of(&"edge-a".parse().unwrap()), 7);
    }
}
