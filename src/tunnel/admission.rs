//! Whether a certificate may hold a node's tunnel.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;

use crate::config::Tunnel;
use crate::telemetry::printable;
use crate::wire::NodeName;
use crate::wire::diagnosis::{Code, Diagnosis};

/// Every node's common name before KubeEdge 1.16.
const SHARED_NAME: &str = "kubeedge.io";

/// The tunnel's TLS, which the wiring supplies.
pub(crate) trait TunnelTls: Send + Sync {
    /// It must prove that the client holds its certificate's key, but may leave the chain to
    /// `verify`. That comes after the request, so that a refusal can name the node.
    fn server_config(&self) -> Result<Arc<ServerConfig>, rustls::Error>;

    /// Checks the chain against KubeEdge's CA. The error names the certificate, the cause and the fix.
    fn verify(&self, chain: &[CertificateDer<'_>]) -> Result<VerifiedEdge, Rejection>;

    /// Whether the CA with the key that has this digest is still trusted.
    fn trusts(&self, ca_digest: &[u8; 32]) -> bool;

    /// Changes whenever the CAs do.
    fn generation(&self) -> u64;
}

/// Why an edge is refused a tunnel.
pub(crate) enum Rejection {
    /// KubeEdge's CA signed its certificate, so the refusal is reported on the node that it names.
    OfEdge(Diagnosis),
    /// Anyone can cause this and choose its words, so it goes only to the log.
    OfStranger(String),
}

/// What an edge's verified certificate says.
pub(crate) struct VerifiedEdge {
    pub common_name: String,
    pub key_digest: [u8; 32],
    pub ca_digest: [u8; 32],
    pub description: String,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Credential {
    pub key_digest: [u8; 32],
    /// Of the key of the CA that vouched for it.
    pub ca_digest: [u8; 32],
    /// Whether the certificate names no node in particular.
    pub shared: bool,
}

pub(super) fn admit(node: &NodeName, edge: &VerifiedEdge, settings: &Tunnel) -> Result<Credential, Diagnosis> {
    let VerifiedEdge { common_name, key_digest, ca_digest, description } = edge;
    let credential = |shared| Credential { key_digest: *key_digest, ca_digest: *ca_digest, shared };
    let refusal = |code, what: &str, fix| {
        Err(Diagnosis::new(code, format!("its certificate {description} {what}")).with_fix(fix))
    };
    match common_name.strip_prefix("system:node:") {
        Some(named) if named.eq_ignore_ascii_case(node.as_str()) => Ok(credential(false)),
        Some(named) => refusal(
            Code::TunnelRefused,
            &format!("names another node, {}", printable(named)),
            "Correct hostnameOverride on that machine, or delete its /etc/kubeedge/certs and join it again",
        ),
        None if common_name != SHARED_NAME => refusal(Code::TunnelRefused, "names no node", "Join the edge again"),
        None if settings.allow_shared_identity => Ok(credential(true)),
        None => refusal(
            Code::SharedIdentity,
            "has the shared identity of KubeEdge before 1.16",
            "Upgrade the edge and join it again, or set tunnel.allowSharedIdentity, which lets any such edge claim \
             any name",
        ),
    }
}
