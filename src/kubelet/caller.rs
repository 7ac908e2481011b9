//! One caller's connection, and who is at the other end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::sync::OwnedSemaphorePermit;

use super::Refusal;
use super::server::HttpsServer;
use super::socket::Breaker;
use crate::auth::Identity;
use crate::net::Seat;
use crate::nodes::Claim;
use crate::pki::Summary;
use crate::telemetry::Held;

/// An OIDC token with hundreds of groups fits.
const MAX_TOKEN: usize = 32 << 10;

pub struct Caller {
    pub peer: SocketAddr,
    pub claimed_source: Option<SocketAddr>,
    pub(super) claims: Vec<Claim>,
    pub(super) breaker: Breaker,
    pub(super) seat: Arc<Seat>,
    pub(super) server: Arc<HttpsServer>,
    pub(super) certificate: Option<ClientCertificate>,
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
    pub fn new(verified_chain: &[CertificateDer<'static>], generation: u64) -> Option<Self> {
        let summary = Summary::of(verified_chain.first()?)?;
        Some(Self {
            chain: verified_chain.to_vec(),
            identity: Arc::new(Identity::of_certificate(&summary)?),
            not_after: summary.not_after,
            verified_under: Mutex::new(generation),
        })
    }
}

impl Caller {
    pub async fn authenticate(&self, headers: &HeaderMap) -> Result<Arc<Identity>, Refusal> {
        let identity = match (self.certificate_identity(), bearer_token(headers)) {
            (Some(identity), _) => Some(identity),
            (None, Some(token)) => self.server.gatekeeper.identify_token(token).await.map_err(|_| {
                Refusal::new(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "the token could not be checked; the gateway's log says why",
                )
            })?,
            (None, None) => None,
        };
        let identity = identity
            .ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "give a valid client certificate or bearer token"))?;
        self.leave_lobby()?;
        Ok(identity)
    }

    /// A connection can outlive its certificate, or the CA that signed it.
    fn certificate_identity(&self) -> Option<Arc<Identity>> {
        let certificate = self.certificate.as_ref().filter(|certificate| SystemTime::now() <= certificate.not_after)?;
        let generation = self.server.trust.generation();
        let mut verified_under = certificate.verified_under.lock();
        if *verified_under != generation {
            let (leaf, intermediates) = certificate.chain.split_first()?;
            self.server.trust.verify(leaf, intermediates).ok()?;
            *verified_under = generation;
        }
        Some(certificate.identity.clone())
    }

    fn leave_lobby(&self) -> Result<(), Refusal> {
        let mut admitted = self.admitted.lock();
        if admitted.is_none() {
            let place = self.server.connections.clone().try_acquire_owned().map_err(|_| {
                Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway has too many callers (limits.connections)")
            })?;
            *admitted = Some((place, Held::new(&self.server.metrics.connections)));
            self.seat.leave();
        }
        Ok(())
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && (1..=MAX_TOKEN).contains(&token.len()))
}
