//! Findings about the cluster itself: its release, its network plugin, its egress proxy and its edges' releases.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::report::Finding;
use super::workloads::Workloads;
use crate::config::Config;
use crate::nodes::EDGE_LABEL;

const OLDEST_MINOR: u32 = 22;
/// From this KubeEdge release on, an edge's certificate names its node.
const FIRST_NAMED_EDGE: u32 = 16;
/// The first patch release of k3s with an egress proxy, for the minor releases that began without one.
const FIRST_EGRESS_PROXY: [(u32, u32); 3] = [(22, 10), (23, 7), (24, 1)];
pub(super) const NO_EGRESS_PROXY: &str =
    "On k3s and RKE2, put `egress-selector-mode: disabled` in every server's config.yaml and restart it.";

pub(super) fn kubernetes(workloads: &Workloads, settings: &Config) -> Finding {
    let version = &workloads.kubernetes;
    if release(version).is_none_or(|(minor, _)| minor >= OLDEST_MINOR) {
        return Finding::ok(version);
    }
    let detail = format!("Kubernetes is {version}, and edgegate needs 1.{OLDEST_MINOR} or later");
    Finding::broken("old-kubernetes", detail, "Upgrade Kubernetes.")
        .broken_only_if(settings.issuer.ca_files().is_none())
}

/// Both modes take packets past the host's packet rules.
pub(super) fn cilium(workloads: &Workloads) -> Option<Finding> {
    let settings = workloads.cilium_config.as_ref()?.data.as_ref()?;
    let is = |key: &str, values: &[&str]| settings.get(key).is_some_and(|value| values.contains(&value.as_str()));
    let has_services = is("kube-proxy-replacement", &["true", "strict", "probe"]) || is("enable-node-port", &["true"]);
    let has_host_routing =
        has_services && is("enable-bpf-masquerade", &["true"]) && !is("enable-host-legacy-routing", &["true"]);
    let is_on_pod_network = workloads.cloudcore_template().is_some_and(|spec| spec.host_network != Some(true));
    Some(if has_host_routing {
        Finding::warning(
            "cilium-host-routing",
            "Cilium's BPF host routing takes pods' packets past the relay's rules",
            "Set bpf.hostLegacyRouting=true in Cilium's chart, and restart its agents.",
        )
    } else if has_services && is_on_pod_network {
        Finding::warning(
            "cilium-kube-proxy-replacement",
            "Cilium's kube-proxy replacement serves cloudcore's Service before the relay's rules can steer it",
            "Set service.enabled=true in edgegate's chart, send the edges' tunnels to the Service edgegate-tunnel, \
             and turn cloudStream off.",
        )
    } else {
        Finding::ok("Cilium leaves the packets that matter to the host's rules")
    })
}

/// The API server's own attempt shows this too, but only once there is an edge node to try.
pub(super) fn egress_proxy(workloads: &Workloads) -> Option<Finding> {
    let version = release(&workloads.kubernetes)?;
    let has_proxy = !FIRST_EGRESS_PROXY.iter().any(|first| first.0 == version.0 && version < *first);
    let server = workloads.cloud_nodes.iter().find(|node| has_proxy && is_proxying_server(node))?.name_any();
    let detail = format!("the server {server} dials kubelets through an egress proxy, which has no agent on an edge");
    Some(Finding::warning("egress-proxy", detail, NO_EGRESS_PROXY))
}

/// k3s and RKE2 publish their arguments, those from the settings file included, on their Node.
fn is_proxying_server(node: &Node) -> bool {
    let published = ["k3s.io/node-args", "rke2.io/node-args"].iter().find_map(|key| node.annotations().get(*key));
    let arguments: Vec<String> = published.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    arguments.first().is_some_and(|command| command == "server")
        && !arguments.join("=").contains("--egress-selector-mode=disabled")
}

pub(super) fn old_edges(edges: &[Node], settings: &Config) -> Option<Finding> {
    let is_old = |node: &&Node| {
        let version =
            node.status.as_ref().and_then(|it| it.node_info.as_ref()?.kubelet_version.split_once("-kubeedge-"));
        version.and_then(|(_, kubeedge)| release(kubeedge)).is_some_and(|(minor, _)| minor < FIRST_NAMED_EDGE)
    };
    let names: Vec<_> = edges.iter().filter(is_old).map(ResourceExt::name_any).collect();
    (!names.is_empty() && !settings.tunnel.allow_shared_identity).then(|| {
        Finding::warning(
            "old-edges",
            format!(
                "edges older than KubeEdge 1.{FIRST_NAMED_EDGE} all have one identity, so their tunnels are refused: {}",
                names.join(", ")
            ),
            "Set tunnel.allowSharedIdentity, which lets any such edge claim the name of another; see docs/security.md.",
        )
    })
}

pub(super) fn unlabelled_edges(workloads: &Workloads) -> Option<Finding> {
    let (first, count) = (workloads.unlabelled_edges.first()?.name_any(), workloads.unlabelled_edges.len());
    Some(Finding::warning(
        "unlabelled-edge",
        format!(
            "nodes that KubeEdge has written and that lack the edge label are not served: {count}, such as {first}"
        ),
        format!(
            "kubectl label node {first} {EDGE_LABEL}= (if it runs a kubelet now, delete the Node and join it again)"
        ),
    ))
}

/// The minor and patch numbers of `v1.MINOR.PATCH…`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.strip_prefix("v1.")?.split(|character: char| !character.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn cause(finding: Option<Finding>) -> Option<&'static str> {
        finding.and_then(|finding| finding.cause)
    }

    #[test]
    fn ciliums_modes_are_named_only_where_they_get_in_the_way() {
        let replacement = json!({ "kube-proxy-replacement": "true" });
        let masquerading = json!({ "kube-proxy-replacement": "strict", "enable-bpf-masquerade": "true" });
        let legacy = json!({ "enable-node-port": "true", "enable-bpf-masquerade": "true", "enable-host-legacy-routing": "true" });
        for (data, is_on_host, expected) in [
            (json!({ "kube-proxy-replacement": "false", "enable-bpf-masquerade": "true" }), false, None),
            (replacement.clone(), true, None),
            (replacement, false, Some("cilium-kube-proxy-replacement")),
            (masquerading, true, Some("cilium-host-routing")),
            (legacy, true, None),
        ] {
            let cloudcore = json!({ "spec": { "template": { "spec": { "hostNetwork": is_on_host } } } });
            let workloads = Workloads {
                cilium_config: from_value(json!({ "data": data })).ok(),
                cloudcore: Some(from_value(cloudcore).unwrap()),
                ..Workloads::default()
            };
            assert_eq!(cilium(&workloads).unwrap().cause, expected, "{data}");
        }
    }

    #[test]
    fn a_k3s_server_is_named_unless_its_proxy_is_off_or_does_not_exist_yet() {
        for (version, arguments, expected) in [
            ("v1.30.1+k3s1", r#"["server"]"#, Some("egress-proxy")),
            ("v1.30.1+k3s1", r#"["server","--egress-selector-mode","disabled"]"#, None),
            ("v1.30.1+k3s1", r#"["agent"]"#, None),
            ("v1.22.4+k3s1", r#"["server"]"#, None),
        ] {
            let node = from_value(json!({ "metadata": { "annotations": { "k3s.io/node-args": arguments } } })).unwrap();
            let workloads = Workloads { kubernetes: version.into(), cloud_nodes: vec![node], ..Workloads::default() };
            assert_eq!(cause(egress_proxy(&workloads)), expected, "{version} {arguments}");
        }
    }

    #[test]
    fn an_old_edge_is_named_unless_it_is_allowed() {
        for (version, settings, expected) in [
            ("v1.22.6-kubeedge-v1.11.1", "log: {}", Some("old-edges")),
            ("v1.22.6-kubeedge-v1.11.1", "tunnel: {allowSharedIdentity: true}", None),
            ("v1.27.7-kubeedge-v1.16.0", "log: {}", None),
        ] {
            let edge = from_value(json!({ "status": { "nodeInfo": { "kubeletVersion": version } } })).unwrap();
            assert_eq!(cause(old_edges(&[edge], &Config::parse(settings.as_bytes()).unwrap())), expected);
        }
    }

    #[test]
    fn kubernetes_before_1_22_is_a_fault() {
        for (version, is_broken) in [("v1.21.14", true), ("v1.22.4+k3s1", false)] {
            let workloads = Workloads { kubernetes: version.into(), ..Workloads::default() };
            assert_eq!(kubernetes(&workloads, &Config::default()).is_broken(), is_broken);
        }
    }
}
