//! Fields of Nodes, Pods and certificate requests that lie behind several optional ones.

use std::net::IpAddr;

use k8s_openapi::api::certificates::v1::{CertificateSigningRequest as Csr, CertificateSigningRequestCondition};
use k8s_openapi::api::core::v1::{Node, NodeAddress, Pod};

/// The label on our certificate requests.
pub(crate) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "edgegate");

/// Returns the addresses in a Node's status.
pub(crate) fn addresses_of(node: &Node) -> impl Iterator<Item = &NodeAddress> {
    node.status.iter().flat_map(|status| status.addresses.iter().flatten())
}

/// Returns the name of the node that a pod is bound to.
pub(crate) fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Returns a pod's addresses, the main one first. That one may be repeated.
pub(crate) fn pod_ips(pod: &Pod) -> impl Iterator<Item = IpAddr> {
    let listed = pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten()).map(|listed| &listed.ip);
    pod.status.iter().flat_map(|status| &status.pod_ip).chain(listed).filter_map(|ip| ip.parse().ok())
}

/// Says whether a pod's containers have all ended for good.
pub(crate) fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// Returns a request's condition of this type.
pub(crate) fn condition<'a>(request: &'a Csr, kind: &str) -> Option<&'a CertificateSigningRequestCondition> {
    request.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}
