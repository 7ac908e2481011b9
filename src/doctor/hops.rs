//! The hops of a request, in order, and the causes that each can have.
//!
//! The API server's own attempt says how far a request gets. The other facts say why it stops.

use super::api_server::ApiServerProcess;
use super::facts::{ClusterFacts, NodeFacts};
use super::platform::NO_EGRESS_PROXY;
use super::probe::Probe;
use super::report::{Finding, Hop};
use super::setup::{INSTALL, UPGRADE};
use super::symptom::Symptom;
use crate::config::EDGED_PORT;
use crate::nodes::{Holder, SECOND_ADDRESS};

const SKEW_SECONDS: u64 = 60;
const NO_PROXY: &str = "Add the edges' address ranges to NO_PROXY in the API server's environment, and restart it.";
const SYNC_CLOCKS: &str = "Synchronize the clocks of the API server, the gateway and the edge, with NTP for example.";

type Check = fn(&ClusterFacts, &NodeFacts) -> Finding;

const PATH: [(&str, Check); 12] = [
    ("node", node),
    ("clocks", clocks),
    ("address", address),
    ("port", port),
    ("redirect", redirect),
    ("gateway", gateway),
    ("rights", rights),
    ("certificate", certificate),
    ("verification", verification),
    ("client", client),
    ("tunnel", tunnel),
    ("edged", edged),
];

pub(super) fn follow(cluster: &ClusterFacts, facts: &NodeFacts) -> Vec<Hop> {
    PATH.into_iter().map(|(hop, check)| Hop { hop, finding: check(cluster, facts) }).collect()
}

fn passed(facts: &NodeFacts, last_fault: Symptom, detail: impl Into<String>) -> Finding {
    match facts.symptom > last_fault {
        true => Finding::ok(detail),
        false => Finding::unseen("the request does not get this far"),
    }
}

fn restore_rights(cluster: &ClusterFacts) -> &'static str {
    if cluster.has_chart() { UPGRADE } else { "kubectl apply -f deploy/rbac.yaml" }
}

/// For when cloudStream answers in the gateway's place.
fn replace_cloud_stream(cluster: &ClusterFacts) -> String {
    match cluster.workloads() {
        Some(workloads) if workloads.chart.is_some() => "Have a ready relay run on the API server's host and on cloudcore's node.".into(),
        Some(workloads) if workloads.cloudcore.is_some() => INSTALL.into(),
        _ => "Turn cloudStream off (modules.cloudStream.enable: false) and run edgegate beside cloudcore, as docs/host.md shows.".into(),
    }
}

fn node(_: &ClusterFacts, facts: &NodeFacts) -> Finding {
    match (facts.symptom, facts.is_ready) {
        (Symptom::NoPodToTry, _) => Finding::warning(
            "no-pod-to-try",
            "the node was not tried, because doctor may only ask for logs here, and no pod runs on it",
            "Start a pod on it, or run `edgegate doctor` with a kubeconfig that may get nodes/proxy.",
        ),
        (Symptom::NotTried, _) => Finding::broken(
            "doctor-lacks-rights",
            format!("the API server would not try the node: {}", facts.answer),
            "Run doctor with a kubeconfig that may get nodes/proxy.",
        ),
        (_, true) => Finding::ok("an edge node, Ready"),
        (_, false) => Finding::warning(
            "node-not-ready",
            "an edge node, but not Ready",
            "Check that edgecore runs, and reaches cloudcore.",
        ),
    }
}

fn clocks(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    let Some(ours) = cluster.clock_ahead else { return Finding::unseen("the API server did not say its time") };
    let edges = facts.clock_ahead.map_or(0, |ahead| ahead.as_secs().saturating_add_signed(ours));
    if facts.symptom == Symptom::NotValidYet {
        Finding::broken(
            "clock-skew",
            format!("the signer's clock is ahead of the API server's: {}", facts.answer),
            SYNC_CLOCKS,
        )
    } else if ours.unsigned_abs() > SKEW_SECONDS {
        Finding::warning("clock-skew", format!("this host's clock is {ours:+} s from the API server's"), SYNC_CLOCKS)
    } else if edges > SKEW_SECONDS {
        Finding::warning("clock-skew", format!("the node's clock is {edges} s ahead of the API server's"), SYNC_CLOCKS)
    } else {
        Finding::ok("no skew in sight")
    }
}

fn address(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    if let Some(proxy) = facts.https_proxy.as_ref().filter(|_| facts.symptom > Symptom::NotTried) {
        let detail = format!("HTTPS_PROXY has the API server dial the node through {proxy}: {}", facts.answer);
        return Finding::broken("https-proxy", detail, NO_PROXY).broken_only_if(facts.symptom < Symptom::NotValidYet);
    }
    match (facts.symptom, &facts.address) {
        (Symptom::HttpsProxy, _) => Finding::broken(
            "https-proxy",
            format!("the API server dials the node through its HTTPS_PROXY: {}", facts.answer),
            NO_PROXY,
        ),
        (_, Some(address)) if cluster.is_cloud_host(address) => Finding::broken(
            "address-taken",
            format!("{address} is also the API server's or a cloud node's, so the node gets no certificate for it"),
            SECOND_ADDRESS,
        )
        .broken_only_if(facts.symptom != Symptom::Healthy),
        (Symptom::Unresolved, _) => Finding::broken(
            "hostname-unresolved",
            format!("the API server dials the node by a name that it cannot resolve: {}", facts.answer),
            "Start kube-apiserver with --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname.",
        ),
        (Symptom::EgressProxy, _) => Finding::broken(
            "egress-proxy",
            format!(
                "the API server dials through an egress proxy, which has no agent on an edge node: {}",
                facts.answer
            ),
            NO_EGRESS_PROXY,
        ),
        (_, None) => Finding::broken(
            "no-address",
            "the Node has no address that the API server would dial",
            "Set modules.edged.nodeIP on the edge.",
        )
        .broken_only_if(facts.symptom <= Symptom::NoConnection),
        (_, Some(address)) if cluster.api_server.is_some() => Finding::ok(format!("the API server dials {address}")),
        (_, Some(address)) => {
            Finding::ok(format!("the API server probably dials {address}; its flags cannot be seen from here"))
        }
    }
}

fn port(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    let port = facts.node.kubelet_port.unwrap_or_default();
    if cluster.has_chart() {
        return match port {
            EDGED_PORT => Finding::ok(format!("{port}, which the relay captures")),
            _ if facts.symptom > Symptom::NoConnection => Finding::ok(format!("{port}, which leads to a listener")),
            _ => Finding::warning(
                "wrong-port",
                format!("the Node says {port}, and the relay captures only the ports in its --ports"),
                format!(
                    "The gateway writes {EDGED_PORT} when the node's tunnel connects. Check that edgeStream is on."
                ),
            ),
        };
    }
    let Some(record) = &cluster.record else {
        return Finding::unseen(format!("{port}, but the tunnelport record cannot be read"));
    };
    if let Some((ip, _)) = record.iter().find(|(_, recorded)| **recorded == port) {
        return Finding::ok(format!("{port}, which the tunnelport record gives to {ip}"));
    }
    if facts.symptom > Symptom::NoConnection
        || Holder::of(&facts.node).is_some_and(|holder| holder.shared_port == Some(port))
    {
        return Finding::ok(format!(
            "{port}, which is outside the tunnelport record and so needs the relay or a rule of your own"
        ));
    }
    let Some(right_port) = record.values().max() else {
        return Finding::broken(
            "wrong-port",
            "the tunnelport record is missing or empty",
            "Start cloudcore, or give --namespace.",
        )
        .broken_only_if(facts.symptom == Symptom::NoConnection);
    };
    let fix = match (&facts.gateway, &cluster.missing_rights) {
        (Some((_, Probe::Answered { is_edgegate: true, .. })), Some(missing)) if missing.iter().any(|right| right.contains("nodes/status")) => {
            format!("The gateway may not write it: {}", restore_rights(cluster))
        }
        _ => "The gateway writes the port when the node's tunnel connects. Set modules.edgeStream.enable: true on the edge and restart edgecore, \
              and check that edgegate runs beside cloudcore."
            .into(),
    };
    Finding::broken(
        "wrong-port",
        format!("the Node says {port}, which no rule redirects; it should say {right_port}"),
        fix,
    )
    .broken_only_if(facts.symptom == Symptom::NoConnection)
}

fn redirect(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    let hint = match cluster.api_server.as_ref().is_some_and(ApiServerProcess::shows_environment) {
        true => "",
        false => {
            " The API server's environment cannot be seen from here; an HTTPS_PROXY in it must not apply to edges."
        }
    };
    if facts.symptom == Symptom::Unknown {
        return Finding::broken(
            "unknown",
            format!("doctor does not know why the request fails: {}", facts.answer),
            format!(
                "Look for the request in the gateway's log. If it is not there, something on the way answers.{hint}"
            ),
        );
    }
    if facts.symptom == Symptom::ProxyInFront {
        return Finding::broken(
            "proxy-in-front",
            format!("a proxy or a load balancer answers in the gateway's place: {}", facts.answer),
            "Have it pass TCP through to the gateway's port unchanged, without ending TLS and without a PROXY header.",
        );
    }
    if facts.symptom != Symptom::NoConnection {
        return passed(facts, Symptom::NoConnection, "the API server's connection reaches a listener");
    }
    let has_rule = cluster
        .rules
        .as_ref()
        .map(|rules| rules.has_relay || facts.node.kubelet_port.is_some_and(|port| rules.dnat_target(port).is_some()));
    let caveat = match has_rule {
        Some(_) => hint.into(),
        None => format!(
            " The rules cannot be seen from here; run doctor as root on the API server's host to be sure.{hint}"
        ),
    };
    let dead = facts.gateway.as_ref().and_then(|(target, probe)| Some((target, probe.failure()?)));
    match (has_rule, dead) {
        (Some(false) | None, _) if cluster.has_chart() => Finding::broken(
            "dnat-missing",
            format!("no relay captures the API server's connection ({}).{caveat}", facts.answer),
            "The relay must run on the host that dials kubelets, which needs some route to the node's address. If \
             that host is not a Node, run `edgegate relay` there, as docs/topologies.md shows.",
        ),
        (Some(true) | None, Some((target, error))) if !cluster.has_chart() => Finding::broken(
            "dnat-dead",
            format!("the port leads to {target}, where nothing answers ({error}).{caveat}"),
            format!(
                "Start edgegate at {target}, or open the firewall to it. If cloudcore has moved, delete that address from the \
                 ConfigMap tunnelport and restart iptables-manager, which clears its old rules."
            ),
        ),
        (Some(true), _) => Finding::broken(
            "dnat-dead",
            format!("a rule exists here, yet the API server cannot connect: {}", facts.answer),
            "If the relay was killed, start it again. Otherwise give this host a route to the node's address, such as a default route.",
        ),
        (Some(false) | None, _) => Finding::broken(
            "dnat-missing",
            format!("no rule on the API server's host redirects the node's port ({}).{caveat}", facts.answer),
            "Run the relay there: the chart brings it, or run `edgegate relay`. iptables-manager can take its \
             place only in `external` mode, with a toleration for that host's taints.",
        ),
    }
}

fn gateway(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    let blocks = facts.symptom == Symptom::NotEdgegate;
    match &facts.gateway {
        Some((target, Probe::Answered { is_edgegate: true, .. })) if !blocks => Finding::ok(format!("edgegate answers at {target}")),
        Some((target, Probe::Answered { wants_credentials: false, .. })) => Finding::broken(
            "cloudstream-on",
            format!("cloudcore's cloudStream answers at {target}, and it serves anonymous callers: whoever reaches it has a shell on every edge"),
            replace_cloud_stream(cluster),
        )
        .broken_only_if(blocks),
        _ if blocks => Finding::broken("cloudstream-on", format!("something other than edgegate answers: {}", facts.answer), replace_cloud_stream(cluster)),
        Some((target, probe)) => Finding::unseen(match probe.failure() {
            Some(error) => format!("{target} cannot be reached from here: {error}"),
            None => format!("something listens at {target}, but does not say what it is"),
        }),
        None => Finding::unseen("no gateway's address is known"),
    }
}

fn rights(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    let user = &cluster.gateway_user;
    // Without its watches the gateway has no directory, no certificate or no client CA.
    let may_explain =
        matches!(facts.symptom, Symptom::NoCertificate | Symptom::ClientRejected) && cluster.pending_request.is_none();
    match cluster.missing_rights.as_deref() {
        _ if facts.symptom == Symptom::GatewayLacksRights => {
            Finding::broken("missing-rights", facts.answer.clone(), restore_rights(cluster))
        }
        _ if cluster
            .workloads()
            .is_some_and(|workloads| workloads.cloudcore.is_some() && workloads.chart.is_none()) =>
        {
            Finding::unseen("no gateway is installed beside cloudcore")
        }
        None => Finding::unseen(format!("{user} does not exist or cannot be checked; give --gateway-user")),
        Some([]) => Finding::ok(format!("{user} has what the gateway needs")),
        Some(missing) => {
            Finding::broken("missing-rights", format!("{user} may not {}", missing.join(", ")), restore_rights(cluster))
                .broken_only_if(may_explain)
        }
    }
}

fn certificate(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    let shown = facts.as_dialled.as_ref().and_then(Probe::certificate);
    let shown = shown.map_or_else(|| "a certificate that cannot be seen from here".into(), ToString::to_string);
    let rejected = format!("the API server rejects {shown}: {}", facts.answer);
    let is_edgegate = matches!(facts.gateway, Some((_, Probe::Answered { is_edgegate: true, .. })));
    if let Some((name, approved)) = &cluster.pending_request {
        let explains = matches!(facts.symptom, Symptom::NoCertificate | Symptom::Expired)
            || (is_edgegate && facts.symptom == Symptom::WrongName);
        if explains || facts.symptom > Symptom::UnknownIssuer {
            return pending_request(cluster, name, *approved).broken_only_if(explains);
        }
    }
    match facts.symptom {
        Symptom::NoCertificate => Finding::broken(
            "no-certificate",
            format!("the handshake ends without a certificate: {}", facts.answer),
            "The gateway's log says why. With certificates.fleet off, run `edgegate relay` on the API server's host. \
             A relay on a host that is neither that one nor a Node must be in clients.relayRanges.",
        ),
        Symptom::Expired => Finding::broken(
            "certificate-expired",
            rejected,
            format!("The gateway's log says why it was not renewed. {SYNC_CLOCKS}"),
        ),
        Symptom::TakenForOutsider => Finding::broken(
            "outsider",
            format!("the gateway does not know the address that the API server dials from: {}", facts.answer),
            "Add that address, which the gateway's log names, to clients.addressRanges.",
        ),
        Symptom::WrongName if is_edgegate => {
            Finding::broken("certificate-lacks-address", rejected, "`edgegate nodes` says why the address is left out.")
        }
        Symptom::WrongName => Finding::broken("certificate-lacks-address", rejected, replace_cloud_stream(cluster)),
        Symptom::UnknownIssuer => Finding::broken(
            "untrusted-issuer",
            rejected,
            match is_edgegate {
                true => {
                    "Have the gateway's issuer sign with the CA in the API server's --kubelet-certificate-authority; on k3s that is server-ca.".into()
                }
                false => replace_cloud_stream(cluster),
            },
        ),
        _ => match facts.as_dialled.as_ref().and_then(Probe::certificate).zip(facts.address.as_ref()) {
            // An API server that does not verify gets past a wrong certificate.
            Some((certificate, address)) if !certificate.addresses.contains(address) => Finding::warning(
                "certificate-lacks-address",
                format!("{shown} does not name {address}"),
                if is_edgegate { "`edgegate nodes` says why the address is left out.".into() } else { replace_cloud_stream(cluster) },
            ),
            Some((certificate, _)) if certificate.not_after < std::time::SystemTime::now() => {
                Finding::warning("certificate-expired", shown, "The gateway's log says why it was not renewed.")
            }
            Some(_) => passed(facts, Symptom::UnknownIssuer, shown),
            None => Finding::unseen("the certificate cannot be seen from here"),
        },
    }
}

fn pending_request(cluster: &ClusterFacts, name: &str, approved: bool) -> Finding {
    let (state, fix) = match approved {
        true => (
            "approved, but nothing signs it",
            "Start kube-controller-manager with its --cluster-signing-* flags, or use issuer.kind ca.".into(),
        ),
        false => (
            "not approved",
            format!("Start `edgegate approve`, or let the gateway approve: {}", restore_rights(cluster)),
        ),
    };
    Finding::broken("pending-csr", format!("the CertificateSigningRequest {name} is {state}"), fix)
}

fn verification(cluster: &ClusterFacts, facts: &NodeFacts) -> Finding {
    let shown = facts.as_dialled.as_ref().and_then(Probe::certificate).zip(facts.address.as_ref());
    let accepts_wrong_name = facts.symptom > Symptom::ClientRejected
        && shown.is_some_and(|(shown, address)| !shown.addresses.contains(address));
    match cluster.flag("--kubelet-certificate-authority") {
        _ if (Symptom::NotValidYet..=Symptom::UnknownIssuer).contains(&facts.symptom) => {
            Finding::ok("the API server verifies kubelets")
        }
        Some(file) if !file.is_empty() => Finding::ok(format!("the API server verifies kubelets against {file}")),
        None if !accepts_wrong_name => Finding::unseen("the API server's flags cannot be seen from here"),
        _ => Finding::warning(
            "verification-off",
            "the API server does not verify kubelets, so anyone on the path can pose as a node",
            "Give every cloud node a signed serving certificate, then set --kubelet-certificate-authority; see docs/install.md.",
        ),
    }
}

fn client(_: &ClusterFacts, facts: &NodeFacts) -> Finding {
    match facts.symptom {
        Symptom::ClientRejected => Finding::broken(
            "client-rejected",
            format!("the API server's client certificate is not accepted: {}", facts.answer),
            "Set clients.caFile to the CA that signed its --kubelet-client-certificate. The gateway's log names that certificate.",
        ),
        Symptom::ClientForbidden => Finding::broken(
            "missing-rights",
            facts.answer.clone(),
            "kubectl create clusterrolebinding kubelet-api-admin --clusterrole system:kubelet-api-admin --user THAT_USER",
        ),
        _ => passed(facts, Symptom::ClientForbidden, "the API server is authenticated and authorized"),
    }
}

fn tunnel(_: &ClusterFacts, facts: &NodeFacts) -> Finding {
    const REFUSALS: [(&str, &str); 5] = [
        ("fails at the tunnel port", "proxy-in-front"),
        ("allowSharedIdentity", "shared-identity"),
        ("it has expired", "expired-identity"),
        ("not valid yet", "clock-skew"),
        ("was refused", "tunnel-refused"),
    ];
    if facts.symptom == Symptom::Full {
        return Finding::broken(
            "limit-reached",
            facts.answer.clone(),
            "Close streams that are not needed, or raise the limit that is named.",
        );
    }
    if facts.symptom != Symptom::NoTunnel {
        return passed(facts, Symptom::NoTunnel, "the gateway holds the node's tunnel");
    }
    // The gateway's answer ends in its own advice.
    let (detail, fix) = facts.answer.rsplit_once(". ").unwrap_or((&facts.answer, "The gateway's log says more"));
    let cause =
        REFUSALS.iter().find(|(marker, _)| facts.answer.contains(marker)).map_or("no-tunnel", |(_, cause)| cause);
    Finding::broken(cause, detail, format!("{fix}."))
}

fn edged(_: &ClusterFacts, facts: &NodeFacts) -> Finding {
    match facts.symptom {
        Symptom::EdgedFailed => Finding::broken(
            "edged-failed",
            facts.answer.clone(),
            "Read edgecore's log on the node, and check edge.port.",
        ),
        _ => passed(facts, Symptom::EdgedFailed, "the node answers through the API server"),
    }
}
