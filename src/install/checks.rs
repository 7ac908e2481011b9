//! What would leave logs broken, or harm cloudcore, and can be seen before any change.

use std::fmt;

use clap::ValueEnum;
use k8s_openapi::api::core::v1::{Node, PodSpec, Taint};
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use serde_json::{Value, json};

use super::Wanted;
use super::facts::{Facts, running};
use crate::doctor::Symptom;
use crate::doctor::workloads::{addresses_of, node_of, release};

/// From this KubeEdge release on, an edge's certificate names its node.
const FIRST_NAMED_EDGE: u32 = 16;
/// The first patch release of k3s with an egress proxy, for the minor releases that began without one.
const FIRST_EGRESS_PROXY: [(u32, u32); 3] = [(22, 10), (23, 7), (24, 1)];
const NAMES_SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Check {
    Kubernetes,
    Cloudcore,
    HostNetwork,
    TunnelPort,
    OldEdges,
    EgressProxy,
    NodeNames,
    Signer,
    ClientCa,
    KubeedgeCa,
    Restart,
    SidecarSettings,
    Placement,
}

#[derive(Debug)]
pub(super) struct Objection {
    pub check: Check,
    pub problem: String,
    pub remedy: String,
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.check.to_possible_value().unwrap_or_else(|| "".into());
        write!(f, "Problem ({}): {}.\nRemedy: {}", name.get_name(), self.problem, self.remedy)
    }
}

/// The problem and its remedy.
type Found = Option<(String, String)>;

pub(super) fn objections(facts: &Facts, wanted: &Wanted) -> Vec<Objection> {
    let checks = Check::value_variants().iter().copied().filter(|check| !wanted.skipped.contains(check));
    let run = |check| match check {
        Check::Kubernetes => facts.workloads.too_old().zip(Some("Upgrade Kubernetes.".into())),
        Check::Cloudcore => cloudcore(facts, wanted),
        Check::HostNetwork => host_network(facts, wanted),
        Check::TunnelPort => tunnel_port(facts, wanted),
        Check::OldEdges => old_edges(facts, wanted),
        Check::EgressProxy => egress_proxy(facts),
        Check::NodeNames => node_names(facts),
        Check::Signer => signer(facts, wanted),
        Check::ClientCa => client_ca(facts, wanted),
        Check::KubeedgeCa => kubeedge_ca(facts, wanted),
        Check::Restart => restart(facts),
        Check::SidecarSettings => sidecar_settings(facts, wanted),
        Check::Placement => placement(facts),
    };
    checks.filter_map(|check| run(check).map(|(problem, remedy)| Objection { check, problem, remedy })).collect()
}

fn cloudcore(facts: &Facts, wanted: &Wanted) -> Found {
    let workloads = &facts.workloads;
    match (&workloads.cloudcore, workloads.cloudcore_settings()) {
        (_, Some(Err(error))) => Some((format!("{error:#}"), "Correct cloudcore's ConfigMap.".into())),
        (Some(_), Some(Ok(_))) => None,
        (None, _) if wanted.is_behind_service => None,
        _ => Some((
            format!("the namespace {} has no Deployment and ConfigMap named cloudcore", workloads.namespace),
            "Install the chart in cloudcore's namespace, usually with -n kubeedge. If cloudcore is a service on a \
             host, run edgegate there too; see docs/other-installs.md."
                .into(),
        )),
    }
}

fn host_network(facts: &Facts, wanted: &Wanted) -> Found {
    (!wanted.is_behind_service && facts.workloads.cloudcore_template()?.host_network != Some(true)).then(|| {
        (
            "cloudcore is not on the host's network, so the address that edges dial would not lead to the gateway"
                .into(),
            "If the load balancer's port 10004, or the edges, can be pointed at the gateway's own Service, add \
             --set hostNetwork=false --set service.type=LoadBalancer (or NodePort). Otherwise use the sidecar, \
             with `deploy/install IMAGE`."
                .into(),
        )
    })
}

fn tunnel_port(facts: &Facts, wanted: &Wanted) -> Found {
    let theirs = facts.workloads.cloudcore_settings()?.ok()?.tunnel_port;
    let ours = wanted.config.listen.tunnel.port();
    (!wanted.is_behind_service && facts.cloud_stream_is_on() && theirs != ours).then(|| {
        (
            format!("edges dial cloudStream's port {theirs}, and the gateway would listen on {ours}"),
            format!("Add --set settings.listen.tunnel={theirs}."),
        )
    })
}

fn old_edges(facts: &Facts, wanted: &Wanted) -> Found {
    let old = facts.edges.iter().filter(|edge| edge.release.is_some_and(|minor| minor < FIRST_NAMED_EDGE));
    let names: Vec<_> = old.map(|edge| edge.name.as_str()).collect();
    (!names.is_empty() && !wanted.config.tunnel.allow_shared_identity).then(|| {
        (
            format!(
                "edges older than KubeEdge 1.{FIRST_NAMED_EDGE} all have the same identity, so their tunnels would be \
                 refused ({} in all: {})",
                names.len(),
                names.iter().take(NAMES_SHOWN).copied().collect::<Vec<_>>().join(", ")
            ),
            "Add --set settings.tunnel.allowSharedIdentity=true, which lets any such edge claim the name of \
             another; see docs/security.md."
                .into(),
        )
    })
}

fn egress_proxy(facts: &Facts) -> Found {
    let workloads = &facts.workloads;
    let version = release(&workloads.kubernetes)?;
    let has_proxy = !FIRST_EGRESS_PROXY.iter().any(|first| first.0 == version.0 && version < *first);
    let server = workloads.cloud_nodes.iter().find(|node| has_proxy && is_proxying_server(node));
    let evidence = match facts.attempt.as_ref().and_then(|attempt| Some((attempt.symptom?, &attempt.answer))) {
        // Konnectivity answers so too until the relay is there.
        Some((Symptom::EgressProxy, answer)) if workloads.konnectivity_pods.is_empty() => answer.clone(),
        Some((symptom, _)) if symptom > Symptom::NoConnection => return None,
        _ => format!("the server {} has not turned it off", server?.name_any()),
    };
    Some((
        format!("the API server dials kubelets through an egress proxy, which has no agent on an edge ({evidence})"),
        "On every k3s or RKE2 server, put `egress-selector-mode: disabled` in /etc/rancher/k3s/config.yaml (or \
         /etc/rancher/rke2/config.yaml) and restart it."
            .into(),
    ))
}

/// k3s and RKE2 publish their arguments, those from the settings file included, on their Node.
fn is_proxying_server(node: &Node) -> bool {
    let published = ["k3s.io/node-args", "rke2.io/node-args"].iter().find_map(|key| node.annotations().get(*key));
    let arguments: Vec<String> = published.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    arguments.first().is_some_and(|command| command == "server")
        && !arguments.join("=").contains("--egress-selector-mode=disabled")
}

fn node_names(facts: &Facts) -> Found {
    let attempt = facts.attempt.as_ref().filter(|attempt| attempt.symptom == Some(Symptom::Unresolved))?;
    Some((
        format!("the API server dials edge nodes by a name that it cannot resolve ({})", attempt.answer),
        "Start kube-apiserver with --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname. On k3s, pass \
         that with --kube-apiserver-arg."
            .into(),
    ))
}

fn signer(facts: &Facts, wanted: &Wanted) -> Found {
    Some((
        format!(
            "a trial request to the signer {} got no certificate: {}",
            wanted.config.issuer.signer_name,
            facts.signer_fault.as_ref()?
        ),
        "Start kube-controller-manager with its --cluster-signing-* flags, or name another signer in \
         settings.issuer.signerName, or sign with a key of your own (settings.issuer.kind=ca). If another approver \
         denied it, have that one ignore requests that are not from nodes."
            .into(),
    ))
}

fn client_ca(facts: &Facts, wanted: &Wanted) -> Found {
    (!facts.has_client_ca && wanted.config.clients.ca_file.is_none()).then(|| {
        (
            "the cluster publishes no client CA, so the gateway could not authenticate the API server".into(),
            "Mount the CA of its --kubelet-client-certificate with extraVolumes, and set settings.clients.caFile."
                .into(),
        )
    })
}

fn kubeedge_ca(facts: &Facts, wanted: &Wanted) -> Found {
    (wanted.copies_ca && facts.kubeedge_ca.is_none()).then(|| {
        (
            format!("KubeEdge's CA cannot be read from the Secret {}/casecret", facts.workloads.namespace),
            "Start cloudcore first, or mount the CA with extraVolumes and set settings.tunnel.caFile.".into(),
        )
    })
}

fn restart(facts: &Facts) -> Found {
    Some((
        format!(
            "cloudcore must restart without cloudStream, and that cannot be done for you: {}",
            facts.restart_fault.as_ref()?
        ),
        "Set modules.cloudStream.enable to false in its settings, restart it, and install again.".into(),
    ))
}

/// A setting that is silently dropped could shut edges out, or lift a restriction.
fn sidecar_settings(facts: &Facts, wanted: &Wanted) -> Found {
    let read = |text| serde_saphyr::from_str::<Value>(text).ok();
    let old = read(facts.workloads.sidecar().and(facts.workloads.sidecar_settings.as_ref())?)?;
    let lost = missing_keys(&old, &read(&wanted.settings)?, "settings");
    (!lost.is_empty()).then(|| {
        (
            format!(
                "the sidecar's ConfigMap edgegate has settings that the chart lacks or has with other values: {}",
                lost.join(", ")
            ),
            "Copy them into the chart's value `settings`, or remove them from that ConfigMap.".into(),
        )
    })
}

fn missing_keys(old: &Value, new: &Value, path: &str) -> Vec<String> {
    match (old, new) {
        (Value::Object(keys), _) => {
            let below = |(key, old)| missing_keys(old, new.get(key).unwrap_or(&Value::Null), &format!("{path}.{key}"));
            keys.iter().flat_map(below).collect()
        }
        // One of the chart's own defaults may have taken its place.
        (old, new) if !old.is_null() && spelling(old) != spelling(new) => vec![path.to_owned()],
        _ => Vec::new(),
    }
}

/// Quotes, case and brackets around a single item make no difference to a setting.
fn spelling(value: &Value) -> String {
    value.to_string().to_lowercase().replace(['"', '[', ']'], "")
}

/// Taking the sidecar out replaces cloudcore's pod. While the old one holds its host's ports, the
/// scheduler puts the new one elsewhere, away from the address that edges dial.
fn placement(facts: &Facts) -> Found {
    let workloads = &facts.workloads;
    let template =
        workloads.sidecar().and(workloads.cloudcore_template()).filter(|it| it.host_network == Some(true))?;
    let advertised = workloads.cloudcore_settings()?.ok()?.advertised;
    let hosts: Vec<_> = running(workloads).filter_map(node_of).collect();
    let (used, free): (Vec<_>, Vec<_>) =
        workloads.cloud_nodes.iter().partition(|node| hosts.contains(&&*node.name_any()));
    // Behind NAT, edges dial an address that no Node lists.
    let is_advertised = |node: &&&Node| addresses_of(node).any(|own| advertised.iter().any(|it| it == own));
    let dialled = used.iter().find(is_advertised).or(used.first())?;
    let (dialled, other) = (dialled.name_any(), free.into_iter().find(|node| fits(template, node))?.name_any());
    Some((
        format!(
            "removing the sidecar replaces cloudcore's pod, which could move to {other} while edges dial {dialled}"
        ),
        format!("Run `kubectl cordon {other}` for the install, and uncordon it afterwards."),
    ))
}

fn fits(pod: &PodSpec, node: &Node) -> bool {
    let matches = |selector: Value| {
        let selector =
            serde_json::from_value::<k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector>(selector);
        selector.ok().and_then(|it| Selector::try_from(it).ok()).is_none_or(|it| it.matches(node.labels()))
    };
    let is_tolerated = |taint: &Taint| {
        taint.effect == "PreferNoSchedule"
            || pod.tolerations.iter().flatten().any(|it| it.key.as_ref().is_none_or(|key| *key == taint.key))
    };
    let required = (pod.affinity.as_ref())
        .and_then(|it| it.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref());
    let spec = node.spec.clone().unwrap_or_default();
    pod.node_name.is_none()
        && spec.unschedulable != Some(true)
        && spec.taints.iter().flatten().all(is_tolerated)
        && matches(json!({ "matchLabels": pod.node_selector }))
        && required.is_none_or(|required| {
            required
                .node_selector_terms
                .iter()
                .any(|term| matches(json!({ "matchExpressions": term.match_expressions })))
        })
}
