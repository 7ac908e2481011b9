//! Causes in the cluster itself: its release, its network plugin, its egress proxy and its edges' releases.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::NO_EGRESS_PROXY;
use crate::doctor::facts::ClusterFacts;
use crate::doctor::finding::Finding;
use crate::nodes::EDGE_LABEL;
use crate::nodes::some_names;

const OLDEST_MINOR: u32 = 22;
/// From this KubeEdge release on, an edge's certificate names its node.
const FIRST_NAMED_EDGE: u32 = 16;
/// The first patch release of k3s with an egress proxy, for the minor releases that began without one.
const FIRST_EGRESS_PROXY: [(u32, u32); 3] = [(22, 10), (23, 7), (24, 1)];

pub(super) fn old_kubernetes(facts: &ClusterFacts) -> Option<Finding> {
    let version = &facts.workloads.kubernetes;
    release(version).filter(|(minor, _)| *minor < OLDEST_MINOR)?;
    let detail = format!("Kubernetes is {version}, and edgegate needs 1.{OLDEST_MINOR} or later");
    let asks_the_cluster = facts.settings.issuer.ca_files().is_none();
    Some(Finding::broken("old-kubernetes", detail, "Upgrade Kubernetes.").broken_only_if(asks_the_cluster))
}

pub(super) fn version(facts: &ClusterFacts) -> Option<Finding> {
    Some(Finding::ok(&facts.workloads.kubernetes))
}

pub(super) fn cilium_host_routing(facts: &ClusterFacts) -> Option<Finding> {
    let is_on = |key| cilium_has(facts, key, &["true"]);
    let detail = "Cilium's BPF host routing takes pods' packets past the relay's rules";
    let fix = "Set bpf.hostLegacyRouting=true in Cilium's chart, and restart its agents.";
    (cilium_has_services(facts) && is_on("enable-bpf-masquerade") && !is_on("enable-host-legacy-routing"))
        .then(|| Finding::warning("cilium-host-routing", detail, fix))
}

pub(super) fn cilium_replacement(facts: &ClusterFacts) -> Option<Finding> {
    let is_on_pod_network = facts.workloads.cloudcore_template()?.host_network != Some(true);
    let detail = "Cilium's kube-proxy replacement serves cloudcore's Service before the relay's rules can steer it";
    let fix = "Set service.enabled=true in edgegate's chart, send the edges' tunnels to the Service edgegate-tunnel, \
               and turn cloudStream off.";
    (cilium_has_services(facts) && is_on_pod_network)
        .then(|| Finding::warning("cilium-kube-proxy-replacement", detail, fix))
}

pub(super) fn cilium_is_harmless(facts: &ClusterFacts) -> Option<Finding> {
    facts.workloads.cilium_config.as_ref()?.data.as_ref()?;
    Some(Finding::ok("Cilium leaves the packets that matter to the host's rules"))
}

/// The API server's own attempt shows this too, but only once there is an edge node to try.
pub(super) fn egress_proxy(facts: &ClusterFacts) -> Option<Finding> {
    let version = release(&facts.workloads.kubernetes)?;
    let has_proxy = !FIRST_EGRESS_PROXY.iter().any(|first| first.0 == version.0 && version < *first);
    let server = facts.workloads.cloud_nodes.iter().find(|node| has_proxy && is_proxying_server(node))?.name_any();
    let detail = format!("the server {server} dials kubelets through an egress proxy, which has no agent on an edge");
    Some(Finding::warning("egress-proxy", detail, NO_EGRESS_PROXY))
}

pub(super) fn old_edges(facts: &ClusterFacts) -> Option<Finding> {
    let kubeedge =
        |node: &Node| release(node.status.as_ref()?.node_info.as_ref()?.kubelet_version.split_once("-kubeedge-")?.1);
    let old = facts.edges.iter().filter(|node| kubeedge(node).is_some_and(|(minor, _)| minor < FIRST_NAMED_EDGE));
    let names = some_names(&old.filter_map(|node| node.name_any().parse().ok()).collect::<Vec<_>>());
    let detail = format!(
        "edges older than KubeEdge 1.{FIRST_NAMED_EDGE} all have one identity, so their tunnels are refused: {names}"
    );
    let fix =
        "Set tunnel.allowSharedIdentity, which lets any such edge claim the name of another; see docs/security.md.";
    (facts.has_chart() && !names.is_empty() && !facts.settings.tunnel.allow_shared_identity)
        .then(|| Finding::warning("old-edges", detail, fix))
}

pub(super) fn unlabelled_edges(facts: &ClusterFacts) -> Option<Finding> {
    let nodes = &facts.workloads.unlabelled_edges;
    let first = nodes.first()?.name_any();
    let count = nodes.len();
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

fn cilium_has_services(facts: &ClusterFacts) -> bool {
    cilium_has(facts, "kube-proxy-replacement", &["true", "strict", "probe"])
        || cilium_has(facts, "enable-node-port", &["true"])
}

fn cilium_has(facts: &ClusterFacts, key: &str, values: &[&str]) -> bool {
    let value = facts.workloads.cilium_config.as_ref().and_then(|map| map.data.as_ref()?.get(key));
    value.is_some_and(|value| values.contains(&value.as_str()))
}

/// k3s and RKE2 publish their arguments, those from the settings file included, on their Node.
fn is_proxying_server(node: &Node) -> bool {
    let published = ["k3s.io/node-args", "rke2.io/node-args"].iter().find_map(|key| node.annotations().get(*key));
    let arguments: Vec<String> = published.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    arguments.first().is_some_and(|command| command == "server")
        && !arguments.join("=").contains("--egress-selector-mode=disabled")
}

/// The minor and patch numbers of `v1.MINOR.PATCH…`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.strip_prefix("v1.")?.split(|character: char| !character.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
