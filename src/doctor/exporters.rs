//! Finding a program that serves TLS on its node's address alone.
//!
//! A node port carries only plain HTTP, and a pod's port is dialled on loopback, so neither leads to such a program.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use super::finding::Finding;
use crate::kube::pod_ips;
use crate::pods::REACH_LABEL;
use crate::telemetry::printable;

/// Makes the finding about `what`, which does so.
pub(super) fn tls_on_node_address(what: &str) -> Finding {
    Finding::warning(
        "reach-tls",
        format!("{what} serves TLS on the node's address, which cannot be reached through the tunnel"),
        format!(
            "Have it listen on all addresses, as in `:9100`, give its pod the label {REACH_LABEL}=true, and set \
             reach.pods."
        ),
    )
}

/// Goes by the flags of kube-rbac-proxy and of Prometheus' exporters.
pub(super) fn examine(pod: &Pod) -> Option<Finding> {
    let spec = pod.spec.as_ref().filter(|spec| spec.host_network == Some(true))?;
    spec.containers.iter().find(|container| serves_tls_on_own_address(container, pod))?;
    Some(tls_on_node_address(&printable(&format!("pod {}/{}", pod.namespace()?, pod.name_any()))))
}

fn serves_tls_on_own_address(container: &Container, pod: &Pod) -> bool {
    let words = || container.command.iter().chain(&container.args).flatten();
    let has_web_config = words().any(|word| word.starts_with("--web.config"));
    let addresses = words().filter_map(|word| {
        word.strip_prefix("--secure-listen-address=")
            .or(word.strip_prefix("--web.listen-address=").filter(|_| has_web_config))
    });
    let is_own = |host: &str| {
        let variable = container.env.iter().flatten().find(|variable| host == format!("$({})", variable.name));
        let field = variable.and_then(|variable| variable.value_from.as_ref()?.field_ref.as_ref());
        field.is_some_and(|field| ["status.podIP", "status.hostIP"].contains(&field.field_path.as_str()))
            || pod_ips(pod).any(|ip| host.parse() == Ok(ip))
    };
    addresses.filter_map(|address| address.rsplit_once(':')).any(|(host, _)| is_own(host.trim_matches(['[', ']'])))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_tls_on_the_nodes_own_address_is_named() {
        for (arguments, is_named) in [
            ("--secure-listen-address=[$(IP)]:9100", true),
            ("--web.listen-address=[$(IP)]:9100 --web.config.file=/web.yaml", true),
            ("--secure-listen-address=192.168.1.100:9100", true),
            ("--secure-listen-address=:9100", false),
            ("--web.listen-address=[$(ALL)]:9100 --web.config.file=/web.yaml", false),
            ("--web.listen-address=[$(IP)]:9100", false),
        ] {
            let env = json!([
                { "name": "IP", "valueFrom": { "fieldRef": { "fieldPath": "status.podIP" } } },
                { "name": "ALL", "value": "0.0.0.0" },
            ]);
            let pod = json!({
                "metadata": { "namespace": "monitoring", "name": "exporter" },
                "spec": { "hostNetwork": true, "containers": [{ "args": arguments.split(' ').collect::<Vec<_>>(), "env": env }] },
                "status": { "podIP": "192.168.1.100", "podIPs": [{ "ip": "192.168.1.100" }] },
            });
            assert_eq!(examine(&from_value(pod).unwrap()).is_some(), is_named, "{arguments}");
        }
    }
}
