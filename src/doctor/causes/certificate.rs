//! Causes in the certificate that the API server is shown.

use std::time::{Duration, SystemTime};

use super::{SYNC_CLOCKS, passed, replace_cloud_stream, restore_rights};
use crate::doctor::facts::{ClusterFacts, PendingRequest};
use crate::doctor::finding::Finding;
use crate::doctor::node_facts::NodeFacts;
use crate::doctor::symptom::Symptom;
use crate::telemetry::{printable, rounded};

/// The default of kube-controller-manager's `--kube-api-qps`.
const SIGNED_A_SECOND: usize = 20;
const NOT_RENEWED: &str = "The gateway's log says why it was not renewed.";
const LEFT_OUT: &str = "`edgegate nodes` says why the address is left out.";

pub(super) fn store_fault(cluster: &ClusterFacts) -> Option<Finding> {
    let fault = cluster.signing.iter().find_map(|signing| signing.store_fault.as_ref())?;
    let detail = "some certificates are not stored, so the next gateway will have them signed again";
    Some(Finding::warning("certificates-unstored", detail, printable(fault)))
}

pub(super) fn still_signing(cluster: &ClusterFacts) -> Option<Finding> {
    let waiting = cluster.signing.iter().map(|signing| signing.waiting).reduce(usize::saturating_add)?;
    if waiting == 0 {
        return Some(Finding::ok("no certificate waits to be signed"));
    }
    let left = rounded(Duration::from_secs(waiting.div_ceil(SIGNED_A_SECOND) as u64));
    let detail = format!("{waiting} certificates wait to be signed, which takes a stock signer about {left}");
    let fix = "Wait. Logs and exec go first and work meanwhile, and so does a scraper that verifies nothing.";
    Some(Finding::warning("signing", detail, fix))
}

pub(super) fn pending_request(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let explains = matches!(facts.symptom, Symptom::NoCertificate | Symptom::Expired)
        || (facts.edgegate_answers() && facts.symptom == Symptom::WrongName);
    let request = cluster.pending_request.as_ref().filter(|_| explains || facts.symptom > Symptom::UnknownIssuer)?;
    let (state, fix) = match request {
        PendingRequest::Unsigned(name) => (
            format!("{name} is approved, but nothing signs it"),
            "Start kube-controller-manager with its --cluster-signing-* flags, or use issuer.kind ca.".into(),
        ),
        PendingRequest::Unapproved(name) => (
            format!("{name} is not approved"),
            format!("Start `edgegate approve`, or let the gateway approve: {}", restore_rights(cluster)),
        ),
    };
    Some(Finding::broken("pending-csr", format!("the CertificateSigningRequest {state}"), fix).broken_only_if(explains))
}

pub(super) fn none_shown(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = format!("the handshake ends without a certificate: {}", facts.answer_if(Symptom::NoCertificate)?);
    let fix = "The gateway's log says why. With certificates.fleet off, run `edgegate relay` on the API server's host. \
               A relay on a host that is neither that one nor a Node must be in clients.relayRanges.";
    Some(Finding::broken("no-certificate", detail, fix))
}

pub(super) fn expired(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = rejection(facts, Symptom::Expired)?;
    Some(Finding::broken("certificate-expired", detail, format!("{NOT_RENEWED} {SYNC_CLOCKS}")))
}

pub(super) fn outsider(_: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let answer = facts.answer_if(Symptom::TakenForOutsider)?;
    let detail = format!("the gateway does not know the address that the API server dials from: {answer}");
    Some(Finding::broken(
        "outsider",
        detail,
        "Add that address, which the gateway's log names, to clients.addressRanges.",
    ))
}

pub(super) fn wrong_name(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let detail = rejection(facts, Symptom::WrongName)?;
    Some(Finding::broken("certificate-lacks-address", detail, if_ours(cluster, facts, LEFT_OUT)))
}

pub(super) fn untrusted_issuer(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let fix = "Have the gateway's issuer sign with the CA in the API server's --kubelet-certificate-authority; on k3s \
               that is server-ca.";
    Some(Finding::broken("untrusted-issuer", rejection(facts, Symptom::UnknownIssuer)?, if_ours(cluster, facts, fix)))
}

/// An API server that does not verify gets past a wrong certificate.
pub(super) fn wrong_but_accepted(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let Some((shown, address)) = facts.certificate().zip(facts.address.as_ref()) else {
        return Some(Finding::unseen("the certificate cannot be seen from here"));
    };
    if !shown.addresses.contains(address) {
        let detail = format!("{shown} does not name {address}");
        Some(Finding::warning("certificate-lacks-address", detail, if_ours(cluster, facts, LEFT_OUT)))
    } else if shown.not_after < SystemTime::now() {
        Some(Finding::warning("certificate-expired", shown.to_string(), NOT_RENEWED))
    } else {
        passed(facts, Symptom::UnknownIssuer, shown.to_string())
    }
}

pub(super) fn verification_off(cluster: &ClusterFacts, facts: &NodeFacts) -> Option<Finding> {
    let shown = facts.certificate().zip(facts.address.as_ref());
    let accepts_wrong_name = facts.symptom > Symptom::ClientRejected
        && shown.is_some_and(|(shown, address)| !shown.addresses.contains(address));
    Some(match cluster.flag("--kubelet-certificate-authority") {
        _ if (Symptom::NotValidYet..=Symptom::UnknownIssuer).contains(&facts.symptom) => {
            Finding::ok("the API server verifies kubelets")
        }
        Some(file) if !file.is_empty() => Finding::ok(format!("the API server verifies kubelets against {file}")),
        None if !accepts_wrong_name => Finding::unseen("the API server's flags cannot be seen from here"),
        _ => Finding::warning(
            "verification-off",
            "the API server does not verify kubelets, so anyone on the path can pose as a node",
            "Give every cloud node a signed serving certificate, then set --kubelet-certificate-authority; see \
             docs/platforms.md.",
        ),
    })
}

fn rejection(facts: &NodeFacts, symptom: Symptom) -> Option<String> {
    let shown = facts.certificate().map_or("a certificate that cannot be seen from here".into(), ToString::to_string);
    Some(format!("the API server rejects {shown}: {}", facts.answer_if(symptom)?))
}

/// Returns `fix` if the certificate is the gateway's. Otherwise it is cloudStream's, which needs another.
fn if_ours(cluster: &ClusterFacts, facts: &NodeFacts, fix: &'static str) -> &'static str {
    if facts.edgegate_answers() { fix } else { replace_cloud_stream(cluster) }
}
