//! The gateways behind a Service, for set-ups that do without the `tunnelport` record.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::kube::{ApiError, call};
use crate::nodes::{Directory, PodState, Replica, Source};

/// The pods in each of the Service's EndpointSlices, each with its node.
#[derive(Default)]
pub(super) struct ServiceEndpoints(HashMap<String, Vec<(String, Replica)>>);

impl ServiceEndpoints {
    pub(super) fn selector(service: &str) -> String {
        format!("kubernetes.io/service-name={service}")
    }

    pub(super) fn put(&mut self, key: String, slice: Option<EndpointSlice>) {
        let Some(slice) = slice else { return drop(self.0.remove(&key)) };
        let endpoints = slice.endpoints.into_iter().filter_map(|endpoint| {
            // The Service publishes pods that are not ready, so the condition `ready` is always true.
            let conditions = endpoint.conditions.unwrap_or_default();
            let state = match (conditions.terminating, conditions.serving) {
                (Some(true), _) => PodState::Stopping,
                (_, Some(false)) => PodState::NotReady,
                _ => PodState::Ready,
            };
            let ip = endpoint.addresses.first()?.parse().ok()?;
            Some((endpoint.node_name?, Replica { ip, source: Source::Pod(state) }))
        });
        self.0.insert(key, endpoints.collect());
    }

    /// A Service with no pod still has one slice.
    pub(super) fn exists(&self) -> bool {
        !self.0.is_empty()
    }

    /// An edge can create a pod on itself with the gateway's labels, and report any address for
    /// it. So only pods on cloud nodes count.
    pub(super) fn pods(&self, is_cloud_node: impl Fn(&str) -> bool) -> Vec<Replica> {
        let mut pods: Vec<_> =
            self.0.values().flatten().filter(|(node, _)| is_cloud_node(node)).map(|(_, pod)| *pod).collect();
        pods.sort_unstable();
        pods
    }
}

/// Returns the addresses of the pods on cloud nodes behind a Service.
pub(crate) async fn pods_behind(
    api: &Api<EndpointSlice>,
    service: &str,
    directory: &Directory,
) -> Result<Vec<IpAddr>, ApiError> {
    let mut endpoints = ServiceEndpoints::default();
    for slice in call(api.list(&ListParams::default().labels(&ServiceEndpoints::selector(service)))).await? {
        endpoints.put(slice.name_any(), Some(slice));
    }
    Ok(endpoints.pods(|node| directory.is_cloud_node(node)).iter().map(|pod| pod.ip).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_endpoint_that_an_edge_could_have_made_is_no_gateway() {
        let slice = json!({ "addressType": "IPv4", "endpoints": [
            { "addresses": ["10.0.0.3"], "nodeName": "cloud", "conditions": { "ready": true, "serving": false } },
            { "addresses": ["10.0.0.4"], "nodeName": "cloud", "conditions": { "serving": true, "terminating": true } },
            { "addresses": ["10.0.0.5"], "nodeName": "cloud", "conditions": { "serving": true } },
            { "addresses": ["203.0.113.9"], "nodeName": "edge-a" },
            { "addresses": ["203.0.113.10"] },
        ]});
        let mut endpoints = ServiceEndpoints::default();
        endpoints.put("a".into(), serde_json::from_value(slice).ok());
        let pods = endpoints.pods(|node| node == "cloud");
        let seen: Vec<_> = pods.iter().map(|pod| format!("{} {}", pod.ip, pod.is_ready())).collect();
        assert_eq!(seen, ["10.0.0.3 false", "10.0.0.4 false", "10.0.0.5 true"]);
        endpoints.put("a".into(), None);
        assert!(endpoints.pods(|_| true).is_empty());
    }
}
