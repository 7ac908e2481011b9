//! Causes that keep the API server's connection from reaching a listener.

use super::{NO_EGRESS_PROXY, SYNC_CLOCKS, passed, restore_rights};
use crate::config::EDGED_PORT;
use crate::doctor::facts::ClusterFacts;
use crate::doctor::finding::Finding;
use crate::doctor::node_facts::NodeFacts;
use crate::doctor::symptom::Symptom;
use crate::nodes::SECOND_ADDRESS;

const SKEW_SECONDS: u64 = 60;

pub(super) fn no_pod_to_try(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = "the node was not tried, because doctor may only ask for logs here, and it has none that may be read";
    let fix = "Start a pod on it, or run `edgegate doctor` with a kubeconfig that may get nodes/proxy.";
    (facts.symptom < Symptom::NotTried).then(|| Finding::warning("no-pod-to-try", detail, fix))
}

pub(super) fn not_tried(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let why = format!("the API server does not try the node, because {}", facts.answer_if(Symptom::NotTried)?);
    let fix = Some("To check its way there too, run `helm test`.".into());
    Some(Finding { cause: Some("doctor-lacks-rights"), fix, ..Finding::not_checked(why) })
}

pub(super) fn node_not_ready(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let fix = "Check that edgecore runs, and reaches cloudcore.";
    Some(match facts.is_ready {
        true => Finding::ok("an edge node, Ready"),
        false => Finding::warning("node-not-ready", "an edge node, but not Ready", fix),
    })
}

pub(super) fn signer_ahead(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = cluster.clock_ahead.and(facts.answer_if(Symptom::NotValidYet))?;
    let detail = format!("the signer's clock is ahead of the API server's: {answer}");
    Some(Finding::broken("clock-skew", detail, SYNC_CLOCKS))
}

pub(super) fn clock_skew(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let Some(ours) = cluster.clock_ahead else { return Some(Finding::unseen("the API server did not say its time")) };
    let edges = facts.clock_ahead.map_or(0, |ahead| ahead.as_secs().saturating_add_signed(ours));
    Some(if ours.unsigned_abs() > SKEW_SECONDS {
        Finding::warning("clock-skew", format!("this host's clock is {ours:+} s from the API server's"), SYNC_CLOCKS)
    } else if edges > SKEW_SECONDS {
        Finding::warning("clock-skew", format!("the node's clock is {edges} s ahead of the API server's"), SYNC_CLOCKS)
    } else {
        Finding::ok("no skew in sight")
    })
}

pub(super) fn https_proxy(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = match facts.https_proxy.as_ref().filter(|_| facts.symptom > Symptom::NotTried) {
        Some(proxy) => format!("HTTPS_PROXY has the API server dial the node through {proxy}: {}", facts.answer),
        None => {
            format!("the API server dials the node through its HTTPS_PROXY: {}", facts.answer_if(Symptom::HttpsProxy)?)
        }
    };
    let fix = "Add the edges' address ranges to NO_PROXY in the API server's environment, and restart it.";
    Some(Finding::broken("https-proxy", detail, fix).broken_only_if(facts.symptom < Symptom::NotValidYet))
}

pub(super) fn address_taken(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let address = facts.address.as_ref().filter(|address| cluster.is_cloud_host(address))?;
    let detail =
        format!("{address} is also the API server's or a cloud node's, so the node gets no certificate for it");
    Some(Finding::broken("address-taken", detail, SECOND_ADDRESS).broken_only_if(facts.symptom != Symptom::Healthy))
}

pub(super) fn unresolved(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::Unresolved)?;
    let detail = format!("the API server dials the node by a name that it cannot resolve: {answer}");
    let fix = "Start kube-apiserver with --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname.";
    Some(Finding::broken("hostname-unresolved", detail, fix))
}

pub(super) fn egress_proxy(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::EgressProxy)?;
    let detail = format!("the API server dials through an egress proxy, which has no agent on an edge node: {answer}");
    Some(Finding::broken("egress-proxy", detail, NO_EGRESS_PROXY))
}

pub(super) fn no_address(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = "the Node has no address that the API server would dial";
    Some(match (&facts.address, &cluster.api_server) {
        (None, _) => Finding::broken("no-address", detail, "Set modules.edged.nodeIP on the edge.")
            .broken_only_if(facts.symptom <= Symptom::NoConnection),
        (Some(address), Some(_)) => Finding::ok(format!("the API server dials {address}")),
        (Some(address), None) => {
            Finding::ok(format!("the API server probably dials {address}; its flags cannot be seen from here"))
        }
    })
}

pub(super) fn port_not_captured(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    cluster.has_chart().then(|| match facts.node.kubelet_port.unwrap_or_default() {
        EDGED_PORT => Finding::ok(format!("{EDGED_PORT}, which the relay captures")),
        port if facts.symptom > Symptom::NoConnection => Finding::ok(format!("{port}, which leads to a listener")),
        port => Finding::warning(
            "wrong-port",
            format!("the Node says {port}, and the relay captures only the ports in its --ports"),
            format!("The gateway writes {EDGED_PORT} when the node's tunnel connects. Check that edgeStream is on."),
        ),
    })
}

pub(super) fn port_not_recorded(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let port = facts.node.kubelet_port.unwrap_or_default();
    let Some(record) = &cluster.record else {
        return Some(Finding::not_checked(format!("it is {port}, but which port is redirected cannot be read")));
    };
    if let Some((ip, _)) = record.iter().find(|(_, recorded)| **recorded == port) {
        return Some(Finding::ok(format!("{port}, which the tunnelport record gives to {ip}")));
    }
    let is_shared = facts.node.holder.as_ref().is_some_and(|holder| holder.shared_port == Some(port));
    if is_shared || facts.symptom > Symptom::NoConnection {
        let detail =
            format!("{port}, which is outside the tunnelport record and so needs the relay or a rule of your own");
        return Some(Finding::ok(detail));
    }
    let may_not_write = cluster.missing_rights.iter().flatten().any(|right| right.contains("nodes/status"));
    let fix = match facts.edgegate_answers() && may_not_write {
        true => format!("The gateway may not write it: {}", restore_rights(cluster)),
        false => "The gateway writes the port when the node's tunnel connects. Check that edgegate runs beside \
                  cloudcore, and that modules.edgeStream.enable is true on the edge."
            .into(),
    };
    let (detail, fix) = match record.values().max() {
        Some(right) => (format!("the Node says {port}, which no rule redirects; it should say {right}"), fix),
        None => ("the tunnelport record is missing or empty".into(), "Start cloudcore, or give --namespace.".into()),
    };
    Some(Finding::broken("wrong-port", detail, fix).broken_only_if(facts.symptom == Symptom::NoConnection))
}

pub(super) fn unknown(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = format!("doctor does not know why the request fails: {}", facts.answer_if(Symptom::Unknown)?);
    let fix = "Look for the request in the gateway's log. If it is not there, something on the way answers.";
    Some(Finding::broken("unknown", detail, format!("{fix}{}", proxy_caveat(cluster))))
}

pub(super) fn proxy_in_front(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::ProxyInFront)?;
    let detail = format!("a proxy or a load balancer answers in the gateway's place: {answer}");
    let fix =
        "Have it pass TCP through to the gateway's port unchanged, without ending TLS and without a PROXY header.";
    Some(Finding::broken("proxy-in-front", detail, fix))
}

pub(super) fn dnat_dead(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::NoConnection)?;
    let has_rule = cluster
        .rules
        .as_ref()
        .map(|rules| rules.has_relay || facts.node.kubelet_port.is_some_and(|port| rules.dnat_target(port).is_some()));
    let dead = facts.gateway.as_ref().and_then(|(target, probe)| Some((target, probe.failure()?)));
    let (detail, fix) = match (has_rule, dead) {
        (Some(true) | None, Some((target, error))) if !cluster.has_chart() => (
            format!("the port leads to {target}, where nothing answers ({error}).{}", caveats(cluster)),
            format!(
                "Start edgegate at {target}, or open the firewall to it. If cloudcore has moved, delete that address \
                 from the ConfigMap tunnelport and restart iptables-manager, which clears its old rules."
            ),
        ),
        (Some(true), _) => (
            format!("a rule exists here, yet the API server cannot connect: {answer}"),
            "If the relay was killed, start it again. Otherwise give this host a route to the node's address, such as \
             a default route."
                .into(),
        ),
        (Some(false) | None, _) => return None,
    };
    Some(Finding::broken("dnat-dead", detail, fix))
}

pub(super) fn dnat_missing(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::NoConnection)?;
    let (lack, fix) = match cluster.has_chart() {
        true => (
            "no relay captures the API server's connection",
            "The relay must run on the host that dials kubelets, which needs some route to the node's address. If \
             that host is not a Node, route the edges' addresses from there to a cloud node, as docs/platforms.md shows.",
        ),
        false => (
            "no rule on the API server's host redirects the node's port",
            "Run the relay there: the chart brings it, or run `edgegate relay`. iptables-manager can take its place \
             only in `external` mode, with a toleration for that host's taints.",
        ),
    };
    Some(Finding::broken("dnat-missing", format!("{lack} ({answer}).{}", caveats(cluster)), fix))
}

pub(super) fn connects(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    passed(facts, Symptom::NoConnection, "the API server's connection reaches a listener")
}

/// Says what `doctor` cannot see from this host.
fn caveats(cluster: &ClusterFacts) -> String {
    let rules = " The rules cannot be seen from here; run doctor as root on the API server's host to be sure.";
    format!("{}{}", if cluster.rules.is_none() { rules } else { "" }, proxy_caveat(cluster))
}

fn proxy_caveat(cluster: &ClusterFacts) -> &'static str {
    match cluster.sees_api_servers_environment() {
        true => "",
        false => {
            " The API server's environment cannot be seen from here; an HTTPS_PROXY in it must not apply to edges."
        }
    }
}
