//! Writing the condition `EdgeTunnel` to a Node.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1 as core;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::kube::{ApiError, Cluster, call};
use crate::nodes::{CONDITION_TYPE, Reason, TunnelCondition};
use crate::telemetry::{printable, timestamp};
use crate::wire::NodeName;

pub(super) const WRITES_A_SECOND: usize = 50;
pub(super) const SECOND: Duration = Duration::from_secs(1);

/// Returns the condition as an entry of a strategic merge patch, which leaves the Node's other conditions alone.
pub(super) fn as_entry(TunnelCondition { reason, since, message }: &TunnelCondition) -> Value {
    json!({
        "type": CONDITION_TYPE,
        "status": reason.status(),
        "reason": reason.to_string(),
        "message": if *reason == Reason::Connected { "A gateway holds the node's tunnel".into() } else { printable(message) },
        "lastTransitionTime": timestamp(*since),
        "lastHeartbeatTime": timestamp(SystemTime::now()),
    })
}

pub(super) async fn write(cluster: &Cluster, node: &NodeName, condition: &TunnelCondition) -> Result<(), ApiError> {
    let patch = Patch::Strategic(json!({ "status": { "conditions": [as_entry(condition)] } }));
    call(cluster.all::<core::Node>().patch_status(node.as_str(), &PatchParams::default(), &patch)).await.map(drop)
}
