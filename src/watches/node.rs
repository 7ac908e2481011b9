//! Reading a Node: whether it is an edge or belongs to the cloud, and what an edge says of itself.
//!
//! A cloud node is trusted with addresses and with gateways, and an edge writes its own labels. So a missing label
//! does not make a cloud node. The Node must also bear no trace of KubeEdge.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;

use crate::kube::{CLOUDCORE, addresses_of};
use crate::nodes::{
    self, CONDITION_TYPE, EDGE_LABEL, FORMER_CONDITION_TYPE, HOLDER_ANNOTATION, Holder, Labels, Reason, Role,
    TunnelCondition,
};
use crate::telemetry::printable;

/// Not KubeEdge's proposed `EdgeTunnelIP`, which holds cloudcore's address.
const OWN_ADDRESS_TYPES: [&str; 5] = ["InternalIP", "ExternalIP", "Hostname", "InternalDNS", "ExternalDNS"];

/// Returns the directory's entry for a Node that is an edge.
pub(crate) fn edge_node(node: &Node) -> Option<nodes::Node> {
    let name = node.name_any().parse().ok().filter(|_| role_of(node) == Role::Edge)?;
    let mut edge = nodes::Node::new(name, reported_addresses(node));
    edge.version = node.resource_version().map(Into::into);
    let endpoint = node.status.as_ref().and_then(|status| status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref());
    edge.kubelet_port = endpoint.and_then(|endpoint| endpoint.port.try_into().ok());
    // An external address may be that of the site's router.
    edge.own_ip = addresses_of(node).find(|it| it.type_ == "InternalIP").and_then(|it| it.address.parse().ok());
    edge.holder = node.annotations().get(HOLDER_ANNOTATION).and_then(|text| Holder::parse(text));
    let version =
        node.status.as_ref().and_then(|it| it.node_info.as_ref()?.kubelet_version.split_once("-kubeedge-v1."));
    edge.release = version.and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
    let condition = |kind| node.status.as_ref()?.conditions.as_ref()?.iter().find(|it| it.type_ == kind);
    edge.is_ready = condition("Ready").map(|ready| ready.status == "True");
    let former = condition(FORMER_CONDITION_TYPE);
    edge.has_former_condition = former.is_some();
    edge.condition = former.or(condition(CONDITION_TYPE)).and_then(tunnel_condition);
    edge.labels = Labels::of(node.labels());
    Some(edge)
}

/// `None` for one that no gateway would have written, so that it is written again.
fn tunnel_condition(condition: &NodeCondition) -> Option<TunnelCondition> {
    let reason = condition
        .reason
        .as_ref()?
        .parse()
        .ok()
        .filter(|it: &Reason| it.status() == condition.status || condition.type_ == FORMER_CONDITION_TYPE)?;
    let message = condition.message.as_deref().filter(|_| reason != Reason::Connected).unwrap_or_default();
    let since = condition.last_transition_time.as_ref()?.0.into();
    Some(TunnelCondition { reason, since, message: printable(message).into() })
}

/// Returns the addresses that a Node gives as its own.
pub(crate) fn reported_addresses(node: &Node) -> impl Iterator<Item = &str> {
    addresses_of(node).filter(|it| OWN_ADDRESS_TYPES.contains(&it.type_.as_str())).map(|it| it.address.as_str())
}

/// Returns a Node's role, going by the object alone.
pub(crate) fn role_of(node: &Node) -> Role {
    match (node.labels().contains_key(EDGE_LABEL), has_trace_of_kubeedge(node)) {
        (true, _) => Role::Edge,
        (false, true) => Role::UnlabelledEdge,
        (false, false) => Role::Cloud,
    }
}

fn has_trace_of_kubeedge(node: &Node) -> bool {
    let version = node.status.as_ref().and_then(|status| status.node_info.as_ref()).map(|it| &it.kubelet_version);
    // cloudcore writes for every edge, and the API server records who wrote what.
    node.managed_fields().iter().any(|record| record.manager.as_deref() == Some(CLOUDCORE))
        || version.is_some_and(|version| version.contains("-kubeedge-"))
        || [CLOUDCORE, HOLDER_ANNOTATION].iter().any(|key| node.annotations().contains_key(*key))
}

/// Gives the roles of watched Nodes. An edge can erase its traces, so each is remembered until the Node is deleted.
#[derive(Default)]
pub(super) struct Roles {
    traced: HashSet<String>,
}

impl Roles {
    /// `node` is `None` once it is deleted.
    pub(super) fn note(&mut self, name: &str, node: Option<&Node>) -> Option<Role> {
        let Some(node) = node else {
            self.traced.remove(name);
            return None;
        };
        if has_trace_of_kubeedge(node) {
            self.traced.insert(name.to_owned());
        }
        match role_of(node) {
            Role::Cloud if self.traced.contains(name) => Some(Role::UnlabelledEdge),
            role => Some(role),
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
            assert_eq!(role_of(&from_value(node.clone()).unwrap()), role, "{node}");
        }
    }

    #[test]
    fn a_trace_is_remembered_until_the_node_is_deleted_and_a_mistaken_label_is_not() {
        let node = |metadata| from_value(json!({ "metadata": metadata })).ok();
        let mut roles = Roles::default();
        for (node, role) in [
            (node(json!({ "labels": { EDGE_LABEL: "" } })), Some(Role::Edge)),
            (node(json!({})), Some(Role::Cloud)),
            (node(json!({ "annotations": { "cloudcore": "10.0.0.3" } })), Some(Role::UnlabelledEdge)),
            (node(json!({})), Some(Role::UnlabelledEdge)),
            (None, None),
            (node(json!({})), Some(Role::Cloud)),
        ] {
            assert_eq!(roles.note("a", node.as_ref()), role, "{node:?}");
        }
    }
}
