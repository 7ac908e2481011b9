//! One caller's connection, and who is at the other end.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, HeaderName, StatusCode};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

use super::{Context, Refusal};
use crate::auth::{Identity, Permit, ReviewFailed};
use crate::net::{PendingSlot, Place};
use crate::nodes::Claim;
use crate::pki::{CallerTrust, Summary};
use crate::telemetry::Held;
use crate::wire::Protocol;
use crate::wire::opening::Intermediary;
use crate::wire::proxy::RelayId;

/// An OIDC token with hundreds of groups fits.
const MAX_TOKEN: usize = 32 << 10;
/// Lower, because every unauthenticated connection can hold this much memory.
const HEAD_WITHOUT_CERTIFICATE: usize = 96 << 10;
/// A browser cannot set a header on a WebSocket, so it passes its token as a subprotocol.
const TOKEN_SUBPROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
/// How long a known caller is safe from being closed to make room, while its right is looked up.
const REVIEW_GRACE: Duration = Duration::from_secs(10);
const RELAY_STOPS: &str = "the relay that carries it is stopping";

pub(crate) struct Caller {
    pub peer: SocketAddr,
    /// The caller's own end, which is the peer unless that is a relay.
    pub source: SocketAddr,
    pub(super) relays: Vec<RelayId>,
    pub claims: Vec<Claim>,
    pub(super) slot: Arc<PendingSlot>,
    pub context: Arc<Context>,
    /// `Err` says why the certificate that it showed is rejected. As on a kubelet, a token may still do.
    pub(super) certificate: Option<Result<ClientCertificate, String>>,
    /// As in `HTTP/1.1`.
    pub(super) protocol: &'static str,
    pub(super) admitted: Mutex<Option<Admission>>,
}

/// A connection's place under one of two limits.
pub(super) enum Admission {
    User { _place: Place<String>, _counted: Held },
    Anonymous { _place: Place<IpAddr>, _counted: Held },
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
            (None, Some(token)) => {
                let reviewed = self.context.auth.gatekeeper.identify_token(&token, self.source.ip()).await;
                reviewed.map_err(|error| match error {
                    ReviewFailed::Unanswered(_) => Refusal::new(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        "the token could not be checked; the gateway's log says why",
                    ),
                    ReviewFailed::Crowded(_) => error.into(),
                })?
            }
            (None, None) => None,
        };
        let identity = identity.ok_or_else(|| {
            let rejection = match &self.certificate {
                Some(shown) => shown.as_ref().err().cloned(),
                // The API server adds such headers itself, and says so with one more.
                None if headers.contains_key("x-forwarded-uri") && !headers.contains_key("via") => None,
                None => Intermediary::by_headers(headers.keys().map(HeaderName::as_str)).map(|it| it.to_string()),
            };
            let rejection = rejection.map(|why| format!("; {why}")).unwrap_or_default();
            Refusal::new(
                StatusCode::UNAUTHORIZED,
                format!("give a valid client certificate or bearer token{rejection}"),
            )
        })?;
        self.slot.protect_for(REVIEW_GRACE);
        Ok(identity)
    }

    /// Gives the connection a place in `limits.connections`. Call it once a request is authorized.
    pub(crate) fn admit(&self, user: &str) -> Result<(), Refusal> {
        let mut admitted = self.admitted.lock();
        if admitted.is_none() {
            let place = self.context.connections.take(user.to_owned()).ok_or_else(|| {
                Refusal::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "this user has its share of the gateway's connections (limits.connections)",
                )
            })?;
            let counted = Held::new(&self.context.telemetry.metrics.connections);
            *admitted = Some(Admission::User { _place: place, _counted: counted });
            self.slot.admitted();
        }
        Ok(())
    }

    /// For a connection that a relay hands to an anonymous caller, which counts against another limit.
    pub(crate) fn admit_anonymous(&self, place: Place<IpAddr>) {
        let counted = Held::new(&self.context.telemetry.metrics.reach_connections);
        *self.admitted.lock() = Some(Admission::Anonymous { _place: place, _counted: counted });
        self.slot.admitted();
    }

    pub(crate) fn is_anonymous(&self) -> bool {
        matches!(*self.admitted.lock(), Some(Admission::Anonymous { .. }))
    }

    /// Resolves, with the reason, when a stream must be cut although both its ends are still there.
    pub(crate) async fn cut_off(&self, permit: &Permit) -> String {
        tokio::select! {
            reason = self.context.auth.gatekeeper.revocation(permit) => reason,
            () = self.context.shutdown.departures.of_any(&self.relays) => RELAY_STOPS.into(),
        }
    }

    /// Resolves when the connection should close after its open requests.
    pub(crate) async fn closing(&self) {
        let shutdown = &self.context.shutdown;
        shutdown.draining.run_until_cancelled(shutdown.departures.of_any(&self.relays)).await;
    }

    pub(super) fn has_certificate(&self) -> bool {
        matches!(self.certificate, Some(Ok(_)))
    }

    /// The most that a request's line and headers may take.
    pub(super) fn head_limit(&self) -> usize {
        let limit = self.context.limits.request_head_size.in_memory();
        if self.has_certificate() { limit } else { limit.min(HEAD_WITHOUT_CERTIFICATE) }
    }

    /// Whether any request on the connection was authorized.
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
