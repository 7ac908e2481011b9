//! The gateways behind a Service, for set-ups that do without the `tunnelport` record.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::TunnelPorts;
use crate::config::EDGED_PORT;

/// The addresses in each of the Service's EndpointSlices, with the nodes that they are on.
#[derive(Default)]
pub(super) struct ServiceEndpoints(HashMap<String, Vec<(IpAddr, String)>>);

impl ServiceEndpoints {
    pub(super) fn selector(service: &str) -> String {
        format!("kubernetes.io/service-name={service}")
    }

    /// Pods that are not ready count too: readiness lags, and a relay tries the next gateway anyway.
    pub(super) fn put(&mut self, key: String, slice: EndpointSlice) {
        let endpoints = (slice.endpoints.into_iter())
            .filter_map(|endpoint| Some((endpoint.addresses.first()?.parse().ok()?, endpoint.node_name?)));
        self.0.insert(key, endpoints.collect());
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// An edge can create a pod on itself with the gateway's labels, and report any address for
    /// it. So only pods on cloud nodes count. All gateways share edged's own port.
    pub(super) fn gateways(&self, is_cloud_node: impl Fn(&str) -> bool) -> TunnelPorts {
        self.0.values().flatten().filter(|(_, node)| is_cloud_node(node)).map(|(ip, _)| (*ip, EDGED_PORT)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_endpoint_that_an_edge_could_have_made_is_no_gateway() {
        let slice = json!({ "addressType": "IPv4", "endpoints": [
            { "addresses": ["10.0.0.3"], "nodeName": "cloud", "conditions": { "ready": false } },
            { "addresses": ["203.0.113.9"], "nodeName": "edge-a" },
            { "addresses": ["203.0.113.10"] },
        ]});
        let mut endpoints = ServiceEndpoints::default();
        endpoints.put("a".into(), serde_json::from_value(slice).unwrap());
        assert_eq!(endpoints.gateways(|node| node == "cloud"), [("10.0.0.3".parse().unwrap(), 10350)].into());
        endpoints.remove("a");
        assert!(endpoints.gateways(|_| true).is_empty());
    }
}
