//! Causes at the gateway and behind it: who answers, its rights, the caller's rights, the tunnel and edged.

use std::time::Duration;

use super::{passed, replace_cloud_stream, restore_rights};
use crate::doctor::facts::ClusterFacts;
use crate::doctor::finding::{FLAPPING, Finding, OFFLINE};
use crate::doctor::node_facts::NodeFacts;
use crate::doctor::probe::Probe;
use crate::doctor::symptom::Symptom;
use crate::telemetry::{rounded, timestamp};
use crate::wire::diagnosis::{CLONE_FIX, Code, Diagnosis};

/// An edge renews its Lease every 10 s over another link than the tunnel, so a fresh one shows that the site is up.
const FRESH_HEARTBEAT: Duration = Duration::from_secs(40);

pub(super) fn cloud_stream_on(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = match &facts.gateway {
        Some((target, Probe::Answered { is_edgegate: false, wants_credentials: false, .. })) => format!(
            "cloudcore's cloudStream answers at {target}, and it serves anonymous callers: whoever reaches it has a \
             shell on every edge"
        ),
        _ => format!("something other than edgegate answers: {}", facts.answer_if(Symptom::NotEdgegate)?),
    };
    let finding = Finding::broken("cloudstream-on", detail, replace_cloud_stream(cluster));
    Some(finding.broken_only_if(facts.symptom == Symptom::NotEdgegate))
}

pub(super) fn answers(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let Some((target, probe)) = &facts.gateway else {
        return Some(Finding::unseen("no gateway was probed for this node"));
    };
    Some(match probe.failure() {
        Some(error) => Finding::unseen(format!("{target} cannot be reached from here: {error}")),
        None if facts.edgegate_answers() => Finding::ok(format!("edgegate answers at {target}")),
        None => Finding::unseen(format!("something listens at {target}, but does not say what it is")),
    })
}

pub(super) fn missing_rights(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let user = &cluster.gateway_user;
    let missing = |detail: &str| Finding::broken("missing-rights", detail, restore_rights(cluster));
    // Without its watches the gateway has no directory, no certificate or no client CA.
    let may_explain =
        matches!(facts.symptom, Symptom::NoCertificate | Symptom::ClientRejected) && cluster.pending_request.is_none();
    Some(match cluster.missing_rights.as_deref() {
        _ if facts.symptom == Symptom::GatewayLacksRights => missing(&facts.answer),
        _ if cluster.workloads.cloudcore.is_some() && !cluster.has_chart() => {
            Finding::unseen("no gateway is installed beside cloudcore")
        }
        None if cluster.has_chart() => {
            Finding::not_checked("either the settings are not valid, or you may not review access")
        }
        None => Finding::not_checked(format!("{user} does not exist or may not be reviewed; give --gateway-user")),
        Some([]) => Finding::ok(format!("{user} has what the gateway needs")),
        Some(rights) => missing(&format!("{user} may not {}", rights.join(", "))).broken_only_if(may_explain),
    })
}

pub(super) fn client_rejected(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::ClientRejected)?;
    let fix = "Set clients.caFile to the CA that signed its --kubelet-client-certificate. The gateway's log names that \
               certificate.";
    Some(Finding::broken(
        "client-rejected",
        format!("the API server's client certificate is not accepted: {answer}"),
        fix,
    ))
}

pub(super) fn client_forbidden(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let fix =
        "kubectl create clusterrolebinding kubelet-api-admin --clusterrole system:kubelet-api-admin --user THAT_USER";
    Some(Finding::broken("missing-rights", facts.answer_if(Symptom::ClientForbidden)?, fix))
}

pub(super) fn client_accepted(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    passed(facts, Symptom::ClientForbidden, "the API server is authenticated and authorized")
}

pub(super) fn limit_reached(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let fix = "Close streams that are not needed, or raise the limit that is named.";
    Some(Finding::broken("limit-reached", facts.answer_if(Symptom::Full)?, fix))
}

pub(super) fn offline(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let code = Diagnosis::read(&facts.answer).map(|fault| fault.code);
    let is_refused = !matches!(code, None | Some(Code::NoTunnel | Code::EdgeBehindProxy));
    facts.answer_if(Symptom::NoTunnel).filter(|_| !facts.is_ready && !is_refused && !cluster.is_about_one_node)?;
    let since =
        facts.node.condition.as_ref().filter(|it| it.is_down()).map(|it| format!(", since {}", timestamp(it.since)));
    let detail = format!("it is not Ready, and has no tunnel{}", since.unwrap_or_default());
    Some(Finding::warning(OFFLINE, detail, "Check the site's power and link, and that edgecore runs."))
}

pub(super) fn no_tunnel(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::NoTunnel)?;
    let fault = Diagnosis::read(answer).unwrap_or_else(|| Diagnosis::new(Code::NoTunnel, answer));
    let cause = match fault.code {
        Code::EdgeBehindProxy => "proxy-in-front",
        Code::SharedIdentity => "shared-identity",
        Code::ExpiredIdentity => "expired-identity",
        Code::ClockSkew => "clock-skew",
        Code::TunnelRefused | Code::TwoMachines => "tunnel-refused",
        _ => "no-tunnel",
    };
    let mut finding = Finding::diagnosed(cause, fault);
    if let Some(age) = facts.heartbeat_age.filter(|age| *age < FRESH_HEARTBEAT) {
        finding.detail = format!("{}. The node's last heartbeat came {} ago", finding.detail, rounded(age));
    }
    Some(finding)
}

pub(super) fn two_machines(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let fix = format!("{CLONE_FIX}. This finding ends within seven minutes after that.");
    let event = facts.second_machine.as_ref()?;
    let seen = Diagnosis::read(event).map_or_else(|| event.clone(), |fault| fault.detail);
    Some(Finding::broken("two-machines", seen, fix))
}

pub(super) fn holds_tunnel(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    match cluster.report_on(&facts.node.name).filter(|report| !report.is_offline()) {
        Some(_) => Some(Finding::ok("a gateway holds the node's tunnel, and the edge answers on it")),
        None => passed(facts, Symptom::NoTunnel, "the gateway holds the node's tunnel"),
    }
}

pub(super) fn flapping(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let name = &facts.node.name;
    let report = match &cluster.reports {
        Ok(reports) if reports.lacks_stored_breaks => {
            return Some(Finding::not_checked("the gateways cannot read the stored breaks"));
        }
        Ok(reports) => reports.nodes.get(name).filter(|report| report.is_flapping() || !report.is_offline())?,
        Err(_) => return Some(Finding::not_checked("only the gateways know of its breaks, and they cannot be asked")),
    };
    let Some((first, last)) = report.last_breaks.first().zip(report.last_breaks.last()) else {
        return Some(Finding::ok("no break is on record"));
    };
    let (count, span, ago) = (report.last_breaks.len(), rounded(first.age()), rounded(last.age()));
    Some(match report.is_flapping() {
        true => Finding::warning(
            FLAPPING,
            format!("its last {count} breaks came within {span}, and in the latest {}", last.cause),
            format!("Check the site's link. `edgegate nodes {name}` lists the breaks."),
        ),
        false => Finding::ok(format!("its last break was {ago} ago")),
    })
}

pub(super) fn edged_failed(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let fix = "Read edgecore's log on the node, and check edge.port.";
    Some(Finding::broken("edged-failed", facts.answer_if(Symptom::EdgedFailed)?, fix))
}

pub(super) fn edged_answers(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    passed(facts, Symptom::EdgedFailed, "the node answers through the API server")
}
