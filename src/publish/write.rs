//! One write to a Node. It is conditional on the Node that was read, so one that arrives late changes nothing.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1 as core;
use kube::api::{Patch, PatchParams};
use serde_json::{Map, Value, json};

use crate::kube::{ApiError, Cluster, call};
use crate::nodes::{CONDITION_TYPE, FORMER_CONDITION_TYPE, HOLDER_ANNOTATION, Holder, Node, Reason, TunnelCondition};
use crate::telemetry::{Metrics, printable, timestamp};

pub(super) const WRITES_A_SECOND: usize = 50;
pub(super) const SECOND: Duration = Duration::from_secs(1);

/// The parts of a Node to change.
#[derive(Debug, Default)]
pub(super) struct NodeWrite {
    pub port: Option<u16>,
    pub holder: Option<Holder>,
    pub condition: Option<TunnelCondition>,
}

impl NodeWrite {
    pub(super) fn of(condition: TunnelCondition) -> Self {
        Self { condition: Some(condition), ..Self::default() }
    }

    pub(super) async fn send(&self, cluster: &Cluster, node: &Node, metrics: &Metrics) -> Result<(), ApiError> {
        let annotations: Map<_, _> =
            self.holder.iter().map(|it| (HOLDER_ANNOTATION.into(), it.encode().into())).collect();
        let port = self.port.map(|port| ("daemonEndpoints".into(), json!({ "kubeletEndpoint": { "Port": port } })));
        let condition = self
            .condition
            .as_ref()
            .map(|condition| ("conditions".into(), json!([as_entry(condition), deletion_of(FORMER_CONDITION_TYPE)])));
        let patch = Patch::Strategic(json!({
            "metadata": { "resourceVersion": node.version, "annotations": annotations },
            "status": port.into_iter().chain(condition).collect::<Map<_, _>>(),
        }));
        let nodes = cluster.all::<core::Node>();
        let written = call(nodes.patch_status(node.name.as_str(), &PatchParams::default(), &patch)).await.map(drop);
        // A conflict is how a conditional write works, and no fault.
        if !written.as_ref().is_err_and(ApiError::is_conflict) {
            Metrics::count_result(&metrics.node_writes, &written);
        }
        written
    }
}

/// Returns the entry of a strategic merge patch that removes a condition, if it is there.
pub(super) fn deletion_of(kind: &str) -> Value {
    json!({ "type": kind, "$patch": "delete" })
}

/// Returns the condition as an entry of a strategic merge patch, which leaves the Node's other conditions alone.
fn as_entry(TunnelCondition { reason, since, message }: &TunnelCondition) -> Value {
    json!({
        "type": CONDITION_TYPE,
        "status": reason.status(),
        "reason": reason.to_string(),
        "message": if *reason == Reason::Connected { "A gateway holds the node's tunnel".into() } else { printable(message) },
        "lastTransitionTime": timestamp(*since),
        "lastHeartbeatTime": timestamp(SystemTime::now()),
    })
}
