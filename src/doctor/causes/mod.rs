//! The causes that `doctor` knows. Each is a function from facts to a finding, and does no I/O.
//!
//! A hop lists its functions in order, and the first finding is the hop's. The last one describes a healthy hop.
//!
//! # Adding a cause
//!
//! 1. If the facts do not show it yet, add a field in `src/doctor/facts.rs` or `src/doctor/node_facts.rs`, and gather
//!    it there. A new refusal of the gateway's needs a `Code` in `src/wire/diagnosis.rs`. That code, or the API
//!    server's own words, becomes a `Symptom` in `src/doctor/symptom.rs`.
//! 2. Beside the others of its hop, write a function that returns `Finding::broken` or `Finding::warning`, or `None` if
//!    the cause is absent.
//! 3. List it in `WORKLOADS` or `PATH`, before the hop's healthy finding. Put a warning after the faults that it must
//!    not hide.
//! 4. In `src/doctor/causes/tests.rs`, add a row that spoils the healthy facts and names the finding.
//! 5. Add its name to the table in `docs/doctor.md`, which a test compares with those rows.

#![expect(clippy::unnecessary_wraps, reason = "all causes share one signature")]

mod access;
mod certificate;
mod dial;
mod gateway;
mod platform;
mod pods;
#[cfg(test)]
mod tests;
mod workloads;

use super::facts::ClusterFacts;
use super::finding::{Finding, Hop};
use super::node_facts::NodeFacts;
use super::symptom::Symptom;

const INSTALL: &str = "Install the chart: helm install edgegate oci://REGISTRY/charts/edgegate -n kubeedge";
const UPGRADE: &str =
    "helm upgrade edgegate oci://REGISTRY/charts/edgegate --version VERSION -n kubeedge --reuse-values";
const SYNC_CLOCKS: &str = "Synchronize the clocks of the API server, the gateway and the edge, with NTP for example.";
const NO_EGRESS_PROXY: &str =
    "On k3s and RKE2, put `egress-selector-mode: disabled` in every server's config.yaml and restart it.";

type ClusterCause = fn(&ClusterFacts) -> Option<Finding>;
type NodeCause = fn(&ClusterFacts, &NodeFacts) -> Option<Finding>;

/// What holds for every node. A hop with no finding is left out of the report.
const WORKLOADS: &[(&str, &[ClusterCause])] = &[
    ("kubernetes", &[platform::old_kubernetes, platform::version]),
    ("network", &[platform::cilium_host_routing, platform::cilium_replacement, platform::cilium_is_harmless]),
    ("egress", &[platform::egress_proxy]),
    ("edges", &[platform::old_edges]),
    ("labels", &[platform::unlabelled_edges]),
    ("cloudcore", &[workloads::no_cloudcore, workloads::cloudcore_elsewhere, workloads::cloudcore_pods]),
    ("cloudstream", &[workloads::cloud_stream_open, workloads::cloud_stream_on]),
    ("settings", &[workloads::bad_settings]),
    ("access", &[access::bad_rules, access::unused_rules]),
    ("gateway-pods", &[workloads::gateway_not_ready, workloads::gateway_pods]),
    ("approver", &[workloads::approver_pods]),
    ("signing", &[certificate::store_fault, certificate::still_signing]),
    ("secrets", &[workloads::edges_read_secrets]),
    ("relay", &[workloads::no_relay, workloads::relay_without_gateway, workloads::relay_pods]),
    ("steering", &[workloads::steering_missing]),
    ("takeover", &[workloads::takeover_pods, workloads::standing_by]),
    ("rules", &[workloads::dialler_without_rules]),
];

/// The path of a request. The API server's own attempt says how far it gets, and the other facts say why it stops.
const PATH: &[(&str, &[NodeCause])] = &[
    ("node", &[dial::no_pod_to_try, dial::node_not_ready]),
    ("request", &[dial::not_tried]),
    ("clocks", &[dial::signer_ahead, dial::clock_skew]),
    ("address", &[dial::https_proxy, dial::address_taken, dial::unresolved, dial::egress_proxy, dial::no_address]),
    ("port", &[dial::port_not_captured, dial::port_not_recorded]),
    ("redirect", &[dial::unknown, dial::proxy_in_front, dial::dnat_dead, dial::dnat_missing, dial::connects]),
    ("gateway", &[gateway::cloud_stream_on, gateway::answers]),
    ("rights", &[gateway::missing_rights]),
    (
        "certificate",
        &[
            certificate::pending_request,
            certificate::none_shown,
            certificate::expired,
            certificate::outsider,
            certificate::wrong_name,
            certificate::untrusted_issuer,
            certificate::wrong_but_accepted,
        ],
    ),
    ("verification", &[certificate::verification_off]),
    ("client", &[gateway::client_rejected, gateway::client_forbidden, gateway::client_accepted]),
    (
        "tunnel",
        &[gateway::limit_reached, gateway::offline, gateway::no_tunnel, gateway::two_machines, gateway::holds_tunnel],
    ),
    ("link", &[gateway::flapping]),
    ("edged", &[gateway::edged_failed, gateway::edged_answers]),
];

/// Returns the findings about the cluster and its workloads.
pub(super) fn of_workloads(cluster: &ClusterFacts) -> Vec<Hop> {
    match &cluster.unreadable {
        Some(why) => vec![Hop { hop: "workloads", finding: Finding::not_checked(why) }],
        None => first_of_each(WORKLOADS, |cause| cause(cluster)),
    }
}

/// Returns a finding for each hop on the way to one node.
pub(super) fn of_path(cluster: &ClusterFacts, facts: &NodeFacts) -> Vec<Hop> {
    first_of_each(PATH, |cause| cause(cluster, facts))
}

fn first_of_each<C>(hops: &[(&'static str, &[C])], look: impl Fn(&C) -> Option<Finding>) -> Vec<Hop> {
    hops.iter().filter_map(|(hop, causes)| Some(Hop { hop, finding: causes.iter().find_map(&look)? })).collect()
}

/// Describes a hop with no fault of its own, which a request has passed if it got beyond `last_fault`.
fn passed(facts: &NodeFacts, last_fault: Symptom, detail: impl Into<String>) -> Option<Finding> {
    Some(match facts.symptom > last_fault {
        _ if !facts.is_tried => Finding::not_checked("it takes a request through the API server"),
        true => Finding::ok(detail),
        false => Finding::unseen("the request does not get this far"),
    })
}

fn restore_rights(cluster: &ClusterFacts) -> &'static str {
    if cluster.has_chart() { UPGRADE } else { "kubectl apply -f deploy/rbac.yaml" }
}

/// The fix for when cloudStream answers in the gateway's place.
fn replace_cloud_stream(cluster: &ClusterFacts) -> &'static str {
    match (cluster.has_chart(), &cluster.workloads.cloudcore) {
        (true, _) => "Have a ready relay run on the API server's host and on cloudcore's node.",
        (false, Some(_)) => INSTALL,
        (false, None) => {
            "Turn cloudStream off (modules.cloudStream.enable: false) and run edgegate beside cloudcore, as \
             docs/host.md shows."
        }
    }
}
