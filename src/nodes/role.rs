//! Whether a Node is an edge or belongs to the cloud.
//!
//! A cloud node is trusted with addresses and with gateways, and an edge writes its own labels. So a missing label
//! does not make a cloud node. The Node must also bear no trace of KubeEdge.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::HOLDER_ANNOTATION;
use crate::kube::CLOUDCORE;

pub(crate) const EDGE_LABEL: &str = "node-role.kubernetes.io/edge";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Edge,
    /// It is not served, and not trusted either.
    UnlabelledEdge,
    Cloud,
}

impl Role {
    pub(crate) fn of(node: &Node) -> Self {
        let version = node.status.as_ref().and_then(|status| status.node_info.as_ref()).map(|it| &it.kubelet_version);
        // cloudcore writes for every edge, and the API server records who wrote what.
        let has_trace = node.managed_fields().iter().any(|record| record.manager.as_deref() == Some(CLOUDCORE))
            || version.is_some_and(|version| version.contains("-kubeedge-"))
            || [CLOUDCORE, HOLDER_ANNOTATION].iter().any(|key| node.annotations().contains_key(*key));
        match (node.labels().contains_key(EDGE_LABEL), has_trace) {
            (true, _) => Self::Edge,
            (false, true) => Self::UnlabelledEdge,
            (false, false) => Self::Cloud,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn any_one_trace_of_kubeedge_keeps_a_node_out_of_the_cloud() {
        let written_by = |manager| json!({ "metadata": { "managedFields": [{ "manager": manager }] } });
        for (node, role) in [
            (json!({ "metadata": { "labels": { EDGE_LABEL: "" } } }), Role::Edge),
            (
                json!({ "status": { "nodeInfo": { "kubeletVersion": "v1.32.6-kubeedge-v1.23.1" } } }),
                Role::UnlabelledEdge,
            ),
            (json!({ "metadata": { "annotations": { "cloudcore": "10.0.0.3" } } }), Role::UnlabelledEdge),
            (json!({ "metadata": { "annotations": { HOLDER_ANNOTATION: "{}" } } }), Role::UnlabelledEdge),
            (written_by("cloudcore"), Role::UnlabelledEdge),
            (written_by("kubelet"), Role::Cloud),
            (json!({ "metadata": { "labels": { "node-role.kubernetes.io/agent": "" } } }), Role::Cloud),
        ] {
            assert_eq!(Role::of(&from_value(node.clone()).unwrap()), role, "{node}");
        }
    }
}
