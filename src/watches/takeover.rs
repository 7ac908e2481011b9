//! The two ConfigMaps through which the takeover from cloudStream is run and remembered.
//!
//! `edgegate take-over` writes the record, which every relay watches. Relays answer in a second ConfigMap, so that
//! no relay is woken by another's answer, and none can change the record.

use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::kube::{ApiError, Cluster, Update, call_retrying, follow, only};

pub(crate) const RECORD: &str = "edgegate-takeover";
pub(crate) const REPORTS: &str = "edgegate-takeover-reports";
const RECORD_KEY: &str = "record";
const FORMAT_VERSION: u32 = 1;

/// How long relays take new tunnels in a trial. An edge notices its reset at its next ping, within 5 s,
/// and dials again within 2 s.
pub(crate) const MOVING: Duration = Duration::from_millis(7500);
/// How long a trial lasts in all. Each relay keeps this time itself, and an edge is back 2 s later.
pub(crate) const TRIAL: Duration = Duration::from_secs(12);

/// How far the takeover has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Record {
    pub taken_over: bool,
    /// Each relay answers each round with a report.
    pub round: Option<u32>,
    /// Which of its tunnels a relay offers for a trial.
    pub pick: usize,
    pub trial: Option<Trial>,
    /// Why the last attempt did not end in the takeover.
    pub obstacle: Option<Obstacle>,
}

/// One attempt to move one tunnel. A round has at most one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Trial {
    /// The Node whose relay ends the tunnel.
    pub host: String,
    pub peer: SocketAddr,
    /// Behind some load balancers, an edge comes back from another address.
    pub takes_any_source: bool,
}

/// What keeps edgegate from taking over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("the hop {hop} is broken: {detail}. {fix}")]
pub(crate) struct Obstacle {
    pub hop: String,
    pub detail: String,
    pub fix: String,
}

impl Obstacle {
    /// Makes an obstacle. `detail` is a clause, and `fix` has whole sentences.
    pub(crate) fn new(hop: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { hop: hop.into(), detail: detail.into(), fix: fix.into() }
    }
}

/// One relay's answer to a round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Report {
    pub round: u32,
    /// Its host already has the rules that keep everyone from cloudStream.
    pub steers: bool,
    /// A tunnel that cloudStream has on its host.
    pub tunnel: Option<SocketAddr>,
    pub obstacle: Option<Obstacle>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    #[serde(flatten)]
    value: T,
}

fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_str::<Stored<T>>(text).ok().filter(|it| it.version == FORMAT_VERSION).map(|it| it.value)
}

async fn write(cluster: &Cluster, name: &str, key: &str, value: &impl Serialize) -> Result<(), ApiError> {
    let text = json!(Stored { version: FORMAT_VERSION, value }).to_string();
    patch_data(cluster, name, json!({ key: text })).await
}

async fn patch_data(cluster: &Cluster, name: &str, data: Value) -> Result<(), ApiError> {
    let (api, patch) = (cluster.own::<ConfigMap>(), Patch::Merge(json!({ "data": data })));
    call_retrying(|| async { api.patch(name, &PatchParams::default(), &patch).await }).await.map(drop)
}

impl Record {
    /// Reads the record from its ConfigMap, which the chart makes empty.
    pub(crate) fn of(map: &ConfigMap) -> Self {
        map.data.as_ref().and_then(|data| decode(data.get(RECORD_KEY)?)).unwrap_or_default()
    }

    /// Watches for ever, and gives `apply` each record. The first comes as soon as it is known, even if it is empty.
    pub(crate) async fn follow(cluster: &Cluster, mut apply: impl FnMut(Self)) {
        let mut current = Self::default();
        let update = |update| {
            if let Update::Changed(_, map) = update {
                current = Option::map_or_else(map, Self::default, |map| Self::of(&map));
            }
            apply(current.clone());
        };
        follow(cluster.own::<ConfigMap>(), only(RECORD), update).await;
    }

    /// Resolves once the record fulfils `is_awaited`.
    pub(crate) async fn wait_for(cluster: &Cluster, is_awaited: impl Fn(&Self) -> bool) {
        let seen = tokio_util::sync::CancellationToken::new();
        seen.run_until_cancelled(Self::follow(cluster, |record| {
            if is_awaited(&record) {
                seen.cancel();
            }
        }))
        .await;
    }

    /// Replaces the record.
    pub(crate) async fn write(&self, cluster: &Cluster) -> Result<(), ApiError> {
        write(cluster, RECORD, RECORD_KEY, self).await
    }

    /// Says in a sentence why cloudStream still has the edges.
    pub(crate) fn why_standing_by(&self) -> String {
        match &self.obstacle {
            Some(obstacle) => format!("the edges are left to cloudStream, because {obstacle}"),
            None => "the edges are left to cloudStream until the pod edgegate-takeover has shown that edgegate can \
                     serve them. If this lasts, run `edgegate doctor`"
                .into(),
        }
    }
}

impl Report {
    /// Returns each relay's last report, by its Node.
    pub(crate) fn all(map: ConfigMap) -> impl Iterator<Item = (String, Self)> {
        map.data.into_iter().flatten().filter_map(|(node, text)| Some((node, decode(&text)?)))
    }

    /// Replaces the report of the relay on `node`.
    pub(crate) async fn write(&self, cluster: &Cluster, node: &str) -> Result<(), ApiError> {
        write(cluster, REPORTS, node, self).await
    }

    /// Deletes every report.
    pub(crate) async fn clear(cluster: &Cluster) -> Result<(), ApiError> {
        patch_data(cluster, REPORTS, Value::Null).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_version_1_opens_and_an_unknown_one_is_no_takeover() {
        let record = |text: &str| Record::of(&serde_json::from_value(json!({ "data": { "record": text } })).unwrap());
        assert_eq!(record(r#"{"version":1,"takenOver":true}"#), Record { taken_over: true, ..Record::default() });
        assert_eq!(record(r#"{"version":2,"takenOver":true}"#), Record::default());
    }
}
