//! What a caller shows to prove who it is: a client certificate or a bearer token.

use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::HeaderMap;
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

use crate::auth::Identity;
use crate::pki::CallerTrust;
use crate::tls::Summary;
use crate::wire::Protocol;

/// An OIDC token with hundreds of groups fits.
pub(super) const MAX_TOKEN: usize = 32 << 10;
/// A browser cannot set a header on a WebSocket, so it passes its token as a subprotocol.
const TOKEN_SUBPROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";

/// A client certificate that a trusted CA has signed.
pub(super) struct ClientCertificate {
    chain: Vec<CertificateDer<'static>>,
    identity: Arc<Identity>,
    not_after: SystemTime,
    /// The generation of the CAs that last accepted it.
    verified_under: Mutex<u64>,
}

impl ClientCertificate {
    pub(super) fn verify(chain: &[CertificateDer<'static>], trust: &CallerTrust) -> Result<Self, String> {
        const UNREADABLE: &str = "the client certificate cannot be parsed";
        let generation = trust.generation();
        let (leaf, intermediates) = chain.split_first().ok_or(UNREADABLE)?;
        let summary = Summary::of(leaf).ok_or(UNREADABLE)?;
        let rejected = |why: &dyn std::fmt::Display| format!("the client certificate {summary} is rejected: {why}");
        trust.verify(leaf, intermediates).map_err(|distrust| rejected(&distrust))?;
        Ok(Self {
            chain: chain.to_vec(),
            identity: Arc::new(identity_of(&summary).ok_or_else(|| rejected(&"it has no common name"))?),
            not_after: summary.not_after,
            verified_under: Mutex::new(generation),
        })
    }

    /// Returns who the certificate names, if it is still valid. A connection can outlive it, or its CA.
    pub(super) fn identity(&self, trust: &CallerTrust) -> Option<Arc<Identity>> {
        let generation = trust.generation();
        let mut verified_under = self.verified_under.lock();
        if *verified_under != generation {
            let (leaf, intermediates) = self.chain.split_first()?;
            trust.verify(leaf, intermediates).ok()?;
            *verified_under = generation;
        }
        (SystemTime::now() <= self.not_after).then(|| self.identity.clone())
    }
}

/// As in Kubernetes, the common name is the user and each organization is a group.
fn identity_of(certificate: &Summary) -> Option<Identity> {
    let name = certificate.common_name.clone().filter(|name| !name.is_empty())?;
    let groups = certificate.organizations.iter().cloned().chain(["system:authenticated".into()]).collect();
    Some(Identity { name, groups, ..Identity::default() })
}

/// Returns the token in the `Authorization` header, or in a WebSocket's subprotocols.
pub(super) fn bearer_token(headers: &HeaderMap) -> Option<String> {
    let in_header = || {
        let mut words = headers.get(AUTHORIZATION)?.to_str().ok()?.split_whitespace();
        words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer")).and(words.next()).map(String::from)
    };
    let as_subprotocol = || {
        let offered = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|value| value.to_str().ok());
        let encoded = offered.flat_map(|list| list.split(',')).find_map(|it| it.trim().strip_prefix(TOKEN_SUBPROTOCOL));
        let is_websocket = headers.get(UPGRADE).and_then(Protocol::named) == Some(Protocol::WebSocket);
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(encoded.filter(|_| is_websocket)?).ok()?).ok()
    };
    in_header().or_else(as_subprotocol)
}
