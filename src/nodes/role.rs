//! Whether a Node is an edge or belongs to the cloud.
//!
//! A cloud node is trusted with addresses and with gateways, and an edge writes its own labels. So a missing label
//! does not make a cloud node. The Node must also bear no trace of KubeEdge, and cloudcore, which writes for every
//! edge, always leaves one.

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
        // The API server keeps these records, and ignores a change to them that comes with a status.
        let has_cloudcores_addresses = node.managed_fields().iter().any(|record| {
            record.manager.as_deref() == Some(CLOUDCORE)
                && record.fields_v1.as_ref().is_some_and(|fields| fields.0.pointer("/f:status/f:addresses").is_some())
        });
        let has_trace = has_cloudcores_addresses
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
        let written_by =
            |manager, fields| json!({ "metadata": { "managedFields": [{ "manager": manager, "fieldsV1": fields }] } });
        let addresses = json!({ "f:status": { "f:addresses": {} } });
        for (node, role) in [
            (json!({ "metadata": { "labels": { EDGE_LABEL: "" } } }), Role::Edge),
            (
                json!({ "status": { "nodeInfo": { "kubeletVersion": "v1.32.6-kubeedge-v1.23.1" } } }),
                Role::UnlabelledEdge,
            ),
            (json!({ "metadata": { "annotations": { "cloudcore": "10.0.0.3" } } }), Role::UnlabelledEdge),
            (json!({ "metadata": { "annotations": { HOLDER_ANNOTATION: "{}" } } }), Role::UnlabelledEdge),
            (written_by("cloudcore", addresses.clone()), Role::UnlabelledEdge),
            (written_by("cloudcore", json!({ "f:metadata": {} })), Role::Cloud),
            (written_by("kubelet", addresses), Role::Cloud),
            (json!({ "metadata": { "labels": { "node-role.kubernetes.io/agent": "" } } }), Role::Cloud),
        ] {
            assert_eq!(Role::of(&from_value(node.clone()).unwrap()), role, "{node}");
        }
    }
}
