//! Causes in the pods and settings of cloudcore, the gateway, the relay and the approver.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::pods::{Workload, describe, worst_pod};
use super::{INSTALL, UPGRADE};
use crate::doctor::facts::ClusterFacts;
use crate::doctor::finding::Finding;
use crate::doctor::pod_health::{Health, PodHealth};
use crate::kube::{addresses_of, node_of};
use crate::telemetry::printable;

pub(super) fn no_cloudcore(facts: &ClusterFacts) -> Option<Finding> {
    let detail = format!("no cloudcore has registered in the namespace {}", facts.workloads.namespace);
    let fix = "Start cloudcore, and install the chart with -n kubeedge, where cloudcore keeps its Secrets.";
    (facts.has_chart() && facts.workloads.cloudcore.is_none() && facts.cloudcore_addresses.is_empty())
        .then(|| Finding::broken("no-cloudcore", detail, fix))
}

pub(super) fn cloudcore_elsewhere(facts: &ClusterFacts) -> Option<Finding> {
    let namespace = printable(facts.workloads.cloudcore_elsewhere.as_ref().filter(|_| facts.has_chart())?);
    let detail = format!("cloudcore seems to run in the namespace {namespace}, where the relays do not look for it");
    let fix = format!("If that is your cloudcore: {UPGRADE} --set cloudcoreNamespace={namespace}");
    Some(Finding::warning("cloudcore-elsewhere", detail, fix))
}

pub(super) fn cloudcore_pods(facts: &ClusterFacts) -> Option<Finding> {
    facts.workloads.cloudcore.as_ref()?;
    Some(worst_pod(&facts.cloudcores, "cloudcore-down", "cloudcore-restarts", |why| match why {
        _ if why.contains("address already in use") => "Stop the program that holds one of its ports.".into(),
        _ if why.contains("free ports") => {
            "A new pod waits for the old one's ports. Give the Deployment the strategy maxSurge 0 and maxUnavailable 1."
                .into()
        }
        _ => describe(
            facts.settings.cluster.cloudcore_namespace.as_ref().unwrap_or(&facts.workloads.namespace),
            "deployment/cloudcore",
        ),
    }))
}

pub(super) fn cloud_stream_open(facts: &ClusterFacts) -> Option<Finding> {
    if facts.workloads.standing_by().is_some() {
        return Some(Finding::ok("it keeps the edges until edgegate takes over"));
    }
    let open = facts.open_cloud_streams.iter().max_by_key(|open| open.holds.len())?;
    let holds = match open.holds.is_empty() {
        true => "so it takes the tunnels of edges that dial it".into(),
        false => format!("holds the tunnel of {}", open.holds.join(", ")),
    };
    let detail = format!("cloudStream answers at {}, {holds}, and serves anonymous callers", open.address);
    let fix = "Have a ready relay run on that cloudcore's node; the hops relay, steering and network say what is in \
               the way. If that host is no Node, turn cloudStream off there.";
    Some(Finding::broken("cloudstream-open", detail, fix))
}

pub(super) fn cloud_stream_on(facts: &ClusterFacts) -> Option<Finding> {
    Some(match facts.workloads.cloudcore_settings()? {
        Err(error) => Finding::warning("cloudstream-on", format!("{error:#}"), "Correct cloudcore's ConfigMap."),
        Ok(settings) if !settings.cloud_stream => Finding::ok("off in cloudcore's ConfigMap"),
        Ok(_) if facts.has_chart() => Finding::ok("on, and shut off from here as it should be"),
        Ok(_) => Finding::warning("cloudstream-on", "on in cloudcore's ConfigMap", INSTALL),
    })
}

pub(super) fn bad_settings(facts: &ClusterFacts) -> Option<Finding> {
    let fix = "Correct the chart's value `settings`, and run `helm upgrade`.";
    Some(match facts.workloads.settings()? {
        Ok(_) => Finding::ok("the gateway's settings are valid"),
        Err(error) => Finding::broken("bad-settings", format!("{error:#}"), fix),
    })
}

pub(super) fn gateway_not_ready(facts: &ClusterFacts) -> Option<Finding> {
    let (pod, reason) = facts.unready.as_ref().filter(|_| facts.has_chart())?;
    Some(match facts.missing_rights.as_deref() {
        Some(rights @ [_, ..]) => {
            let detail = format!("{pod} is not ready, and {} may not {}", facts.gateway_user, rights.join(", "));
            Finding::broken("missing-rights", detail, UPGRADE)
        }
        _ => Finding::diagnosed("gateway-not-ready", reason.clone().after(format_args!("{pod} is not ready: "))),
    })
}

pub(super) fn gateway_pods(facts: &ClusterFacts) -> Option<Finding> {
    facts.has_chart().then(|| Workload::GATEWAY.judge(facts, &facts.gateways))
}

pub(super) fn approver_pods(facts: &ClusterFacts) -> Option<Finding> {
    facts.workloads.approver.as_ref()?;
    Some(Workload::APPROVER.judge(facts, &facts.approvers))
}

/// Once edgegate has taken over, nothing depends on that pod.
pub(super) fn takeover_pods(facts: &ClusterFacts) -> Option<Finding> {
    let record = facts.workloads.standing_by()?;
    let is_at_work = |pod: &PodHealth| matches!(pod.health, Health::Unready(_)) && record.round.is_some();
    let is_down = !facts.takeovers.iter().any(|pod| pod.health.is_serving() || is_at_work(pod));
    is_down.then(|| Workload::TAKEOVER.judge(facts, &facts.takeovers))
}

pub(super) fn standing_by(facts: &ClusterFacts) -> Option<Finding> {
    let record = facts.workloads.takeover.as_ref()?;
    let (detail, fix) = match &record.obstacle {
        _ if record.taken_over => return Some(Finding::ok("edgegate has taken over from cloudStream")),
        Some(it) => (format!("the hop {} is broken: {}", it.hop, it.detail), it.fix.as_str()),
        None => ("no trial has ended yet".into(), "Run doctor again in half a minute."),
    };
    Some(Finding::broken(
        "standing-by",
        printable(&format!("cloudStream keeps the edges, because {detail}")),
        printable(fix),
    ))
}

pub(super) fn edges_read_secrets(facts: &ClusterFacts) -> Option<Finding> {
    let cloudcore = facts.workloads.cloudcore_settings()?.ok().filter(|_| facts.settings.certificates.secrets > 0)?;
    Some(match cloudcore.authorizes_edges {
        true => Finding::ok("cloudcore gives an edge only the Secrets of its own pods"),
        false => Finding::warning(
            "edges-read-secrets",
            "cloudcore lets any edge read any Secret, such as KubeEdge's CA key and the nodes' serving keys",
            "With KubeEdge 1.18 or later, and no edge that joined before 1.16, turn on cloudcore's authorization as \
             docs/security.md shows. It needs a right first, or every edge goes NotReady.",
        ),
    })
}

/// Without cloudcore's Deployment, the gateway may be a service on a host. Its relay can be seen only on this one.
pub(super) fn no_relay(facts: &ClusterFacts) -> Option<Finding> {
    let has_relay = expects_relay_pods(facts) || facts.rules.as_ref().is_some_and(|rules| rules.has_relay);
    let detail = "no relay is in sight, so port-forward is refused unless the gateway can tell which node was dialled";
    (!has_relay && facts.workloads.cloudcore.is_none())
        .then(|| Finding::warning("no-relay", detail, "Run `edgegate relay` on the API server's host."))
}

pub(super) fn relay_without_gateway(facts: &ClusterFacts) -> Option<Finding> {
    let detail =
        "the relay refuses tunnels and connections to edge nodes, since there is no gateway's pod to send them to";
    (expects_relay_pods(facts) && facts.gateways.is_empty() && facts.workloads.standing_by().is_none())
        .then(|| Finding::broken("relay-without-gateway", detail, "Start the gateway, or uninstall the chart."))
}

pub(super) fn relay_pods(facts: &ClusterFacts) -> Option<Finding> {
    let finding = expects_relay_pods(facts).then(|| Workload::RELAY.judge(facts, &facts.relays))?;
    Some(finding.broken_only_if(facts.cannot_connect || facts.has_chart()))
}

/// Each node with a cloudcore needs a relay, to keep edges from its cloudStream.
pub(super) fn steering_missing(facts: &ClusterFacts) -> Option<Finding> {
    facts.workloads.chart.as_ref()?;
    let hosts: BTreeSet<_> = match facts.workloads.cloudcore {
        Some(_) => facts.cloudcores.iter().filter_map(|cloudcore| cloudcore.node.clone()).collect(),
        None => cloud_nodes_at(facts, &facts.cloudcore_addresses).collect(),
    };
    let is_steered =
        |host: &String| facts.relays.iter().any(|relay| relay.node.as_ref() == Some(host) && relay.health.is_serving());
    Some(match hosts.iter().find(|host| !is_steered(host)) {
        Some(host) => Finding::broken(
            "steering-missing",
            format!("no ready relay runs on {host}, where edges dial cloudcore"),
            "If the hop relay names no fault there, change the chart's relay.tolerations or relay.nodeSelector.",
        ),
        None if hosts.is_empty() => Finding::unseen("no Node is known to run cloudcore"),
        None => Finding::ok(format!("a relay is ready on {}, beside cloudcore", Vec::from_iter(hosts).join(", "))),
    })
}

/// Each node that dials kubelets needs a relay, or KubeEdge's DNAT.
pub(super) fn dialler_without_rules(facts: &ClusterFacts) -> Option<Finding> {
    let workloads = &facts.workloads;
    let (dialler, hosts): (_, Vec<_>) = match workloads.konnectivity_pods.as_deref() {
        None => {
            return Some(Finding::not_checked("the pods in kube-system cannot be listed, and may need packet rules"));
        }
        Some([]) => ("the API server", cloud_nodes_at(facts, &facts.api_addresses).collect()),
        Some(agents) => ("a Konnectivity agent", agents.iter().filter_map(node_of).map(String::from).collect()),
    };
    if hosts.is_empty() || (workloads.cloudcore.is_none() && !facts.has_chart()) {
        return None;
    }
    let is_internal = workloads.cloudcore_settings().and_then(Result::ok).is_some_and(|it| it.has_internal_rules);
    let (writers, lack, fix): (&[Pod], _, _) = match (facts.has_chart(), is_internal) {
        (true, _) => (&[], "no relay runs", "Change the chart's relay.tolerations or relay.nodeSelector.".into()),
        (false, true) => (
            &workloads.cloudcore_pods,
            "iptables-manager, in `internal` mode, writes no rule",
            format!("That mode covers only cloudcore's own host. The chart brings a relay to every host. {INSTALL}"),
        ),
        (false, false) => (
            &workloads.iptables_manager_pods,
            "iptables-manager, in `external` mode, does not run",
            format!("Set iptablesManager.tolerations in cloudcore's chart, or use the chart's relay. {INSTALL}"),
        ),
    };
    let is_covered = |host: &str| writers.iter().chain(&workloads.relay_pods).any(|pod| node_of(pod) == Some(host));
    let place = |hosts: &str| format!("on {hosts}, where {dialler} dials kubelets");
    Some(match hosts.iter().find(|host| !is_covered(host)) {
        Some(host) => {
            Finding::broken("dnat-missing", format!("{lack} {}", place(host)), fix).broken_only_if(facts.cannot_connect)
        }
        None => Finding::ok(format!("a relay or iptables-manager is {}", place(&hosts.join(", ")))),
    })
}

fn expects_relay_pods(facts: &ClusterFacts) -> bool {
    facts.has_chart() || !facts.relays.is_empty()
}

fn cloud_nodes_at<'a>(facts: &'a ClusterFacts, ips: &'a BTreeSet<IpAddr>) -> impl Iterator<Item = String> {
    let is_there = |node: &&_| addresses_of(node).any(|it| it.address.parse().is_ok_and(|ip| ips.contains(&ip)));
    facts.workloads.cloud_nodes.iter().filter(is_there).map(ResourceExt::name_any)
}
