//! Removing what gateways have written on the Nodes.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;

use super::write::deletion_of;
use crate::kube::{ApiError, Cluster, call_retrying, list_each};
use crate::nodes::{CONDITION_TYPE, FORMER_CONDITION_TYPE, HOLDER_ANNOTATION};

const CONCURRENT_WRITES: usize = 32;
const CONDITIONS: [&str; 2] = [CONDITION_TYPE, FORMER_CONDITION_TYPE];

/// Removes the annotation and the condition from every Node that has either, and returns how many those were.
pub(crate) async fn erase_from_nodes(cluster: &Cluster) -> Result<usize, ApiError> {
    let nodes = cluster.all::<Node>();
    let mut names = Vec::new();
    list_each(&nodes, ListParams::default(), |node| names.extend(is_marked(&node).then(|| node.name_any()))).await?;
    let patch = Patch::Strategic(json!({
        "metadata": { "annotations": { HOLDER_ANNOTATION: null } },
        "status": { "conditions": CONDITIONS.map(deletion_of) },
    }));
    let parameters = PatchParams::default();
    let erase = async |name: &String| match call_retrying(|| nodes.patch_status(name, &parameters, &patch)).await {
        Err(error) if error.code() != Some(404) => Err(error),
        _ => Ok(()),
    };
    stream::iter(&names).map(Ok).try_for_each_concurrent(CONCURRENT_WRITES, erase).await?;
    Ok(names.len())
}

fn is_marked(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    node.annotations().contains_key(HOLDER_ANNOTATION) || conditions.any(|it| CONDITIONS.contains(&it.type_.as_str()))
}
