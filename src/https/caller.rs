//! One caller's connection, and who is at the other end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::sync::OwnedSemaphorePermit;

use super::{Context, Refusal};
use crate::auth::Identity;
use crate::net::PendingSlot;
use crate::nodes::Claim;
use crate::pki::{CallerTrust, Summary};
use crate::telemetry::Held;
use crate::wire::Protocol;

/// An OIDC token with hundreds of groups fits.
const MAX_TOKEN: usize = 32 << 10;
/// Lower, because every unauthenticated connection can hold this much memory.
const HEAD_WITHOUT_CERTIFICATE: usize = 96 << 10;
/// A browser cannot set a header on a WebSocket, so it passes its token as a subprotocol.
const TOKEN_SUBPROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";

pub(crate) struct Caller {
    pub peer: SocketAddr,
    pub claimed_source: Option<SocketAddr>,
    pub claims: Vec<Claim>,
    pub(super) slot: Arc<PendingSlot>,
    pub context: Arc<Context>,
    /// `Err` says why the certificate that it showed is rejected. As on a kubelet, a token may still do.
    pub(super) certificate: Option<Result<ClientCertificate, String>>,
    /// As in `HTTP/1.1`.
    pub(super) protocol: &'static str,
    pub(super) admitted: Mutex<Option<(OwnedSemaphorePermit, Held)>>,
}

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
}

impl Caller {
    pub(crate) async fn authenticate(&self, headers: &HeaderMap) -> Result<Arc<Identity>, Refusal> {
        let identity = match (self.certificate_identity(), bearer_token(headers)) {
            (Some(identity), _) => Some(identity),
            (None, Some(token)) => self.context.auth.gatekeeper.identify_token(&token).await.map_err(|_| {
                Refusal::new(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "the token could not be checked; the gateway's log says why",
                )
            })?,
            (None, None) => None,
        };
        let identity = identity.ok_or_else(|| {
            let rejection = self.certificate.as_ref().and_then(|shown| shown.as_ref().err());
            let rejection = rejection.map(|why| format!("; {why}")).unwrap_or_default();
            Refusal::new(
                StatusCode::UNAUTHORIZED,
                format!("give a valid client certificate or bearer token{rejection}"),
            )
        })?;
        self.admit()?;
        Ok(identity)
    }

    /// Counts the connection against another limit from now on, in place of `limits.connections`.
    pub(crate) fn move_to(&self, place: OwnedSemaphorePermit, counted: Held) {
        *self.admitted.lock() = Some((place, counted));
    }

    pub(super) fn has_certificate(&self) -> bool {
        matches!(self.certificate, Some(Ok(_)))
    }

    /// The most that a request's line and headers may take.
    pub(super) fn head_limit(&self) -> usize {
        let limit = self.context.limits.request_head_size.in_memory();
        if self.has_certificate() { limit } else { limit.min(HEAD_WITHOUT_CERTIFICATE) }
    }

    /// Whether any request on the connection has authenticated.
    pub(super) fn is_admitted(&self) -> bool {
        self.admitted.lock().is_some()
    }

    /// How long the connection may wait for its next request.
    pub(super) fn idle_limit(&self) -> Duration {
        let limits = &self.context.limits;
        if self.is_admitted() { limits.between_requests() } else { limits.request_head }
    }

    /// A connection can outlive its certificate, or the CA that signed it.
    fn certificate_identity(&self) -> Option<Arc<Identity>> {
        let certificate = self
            .certificate
            .as_ref()?
            .as_ref()
            .ok()
            .filter(|certificate| SystemTime::now() <= certificate.not_after)?;
        let generation = self.context.auth.trust.generation();
        let mut verified_under = certificate.verified_under.lock();
        if *verified_under != generation {
            let (leaf, intermediates) = certificate.chain.split_first()?;
            self.context.auth.trust.verify(leaf, intermediates).ok()?;
            *verified_under = generation;
        }
        Some(certificate.identity.clone())
    }

    fn admit(&self) -> Result<(), Refusal> {
        let mut admitted = self.admitted.lock();
        if admitted.is_none() {
            let place = self.context.connections.clone().try_acquire_owned().map_err(|_| {
                Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway has too many callers (limits.connections)")
            })?;
            *admitted = Some((place, Held::new(&self.context.telemetry.metrics.connections)));
            self.slot.authenticated();
        }
        Ok(())
    }
}

/// As in Kubernetes, the common name is the user and each organization is a group.
fn identity_of(certificate: &Summary) -> Option<Identity> {
    let name = certificate.common_name.clone().filter(|name| !name.is_empty())?;
    let groups = certificate.organizations.iter().cloned().chain(["system:authenticated".into()]).collect();
    Some(Identity { name, groups, ..Identity::default() })
}

fn bearer_token(headers: &HeaderMap) -> Option<String> {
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
    in_header().or_else(as_subprotocol).filter(|token| (1..=MAX_TOKEN).contains(&token.len()))
}
