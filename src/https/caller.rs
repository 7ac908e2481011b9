//! One caller's connection, and who is at the other end.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::FutureExt;
use http::{HeaderMap, HeaderName, Request, Response};
use hyper::upgrade::{OnUpgrade, Upgraded};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::credentials::{ClientCertificate, MAX_TOKEN, bearer_token};
use super::{Body, Context, Denial, Form, Refusal, RequestAudit};
use crate::auth::{Access, Identity, Permit, ReviewFailed, Revocation, Target};
use crate::net::{PendingSlot, Slot};
use crate::nodes::Claim;
use crate::telemetry::{Asked, AuditRecord, Ending, Held};
use crate::tunnel::TunnelHold;
use crate::wire::NodeName;
use crate::wire::opening::Intermediary;
use crate::wire::proxy::{Notice, RelayId};

/// Lower, because every unauthenticated connection can hold this much memory.
const HEAD_WITHOUT_CERTIFICATE: usize = 96 << 10;
/// How long a known caller is safe from being closed to make room, while its right is looked up.
const REVIEW_GRACE: Duration = Duration::from_secs(10);

/// The caller on one connection. Handlers authenticate, authorize and audit through it.
pub(crate) struct Caller {
    pub peer: SocketAddr,
    /// The caller's own end, which is the peer unless that is a relay.
    pub source: SocketAddr,
    pub(super) relays: Vec<RelayId>,
    pub(super) can_be_passed_on: bool,
    pub(super) has_been_answered: AtomicBool,
    pub claims: Vec<Claim>,
    pub(super) slot: Arc<PendingSlot>,
    pub(super) context: Arc<Context>,
    /// `Err` says why the certificate that it showed is rejected. As on a kubelet, a token may still do.
    pub(super) certificate: Option<Result<ClientCertificate, String>>,
    pub(super) protocol: Protocol,
    pub(super) admitted: Mutex<Option<Admission>>,
    pub(super) hold: Mutex<Option<TunnelHold>>,
    pub(super) has_asked: CancellationToken,
}

/// Marks a response that is not sent. The request is turned away in the way that has a client send it again on a new
/// connection, which the relay takes to the right gateway.
#[derive(Clone)]
pub(super) struct SendAgain;

/// The version of HTTP that the TLS handshake agreed on.
#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Http1,
    Http2,
}

impl Protocol {
    fn name(self) -> &'static str {
        match self {
            Self::Http1 => "HTTP/1.1",
            Self::Http2 => "HTTP/2",
        }
    }
}

/// A connection's slot under one of two limits.
pub(super) enum Admission {
    User { _slot: Slot<String>, _counted: Held },
    Anonymous { _slot: Slot<IpAddr>, _counted: Held },
}

/// A request's chance to switch protocols.
pub(crate) struct Switch {
    upgrade: OnUpgrade,
    caller: Arc<Caller>,
}

impl Switch {
    /// Runs `carry` on the connection once it has switched. It keeps its slot meanwhile, and a drain waits for it.
    pub(crate) fn then<Carrying: Future<Output = ()> + Send>(
        self,
        carry: impl FnOnce(Upgraded) -> Carrying + Send + 'static,
    ) {
        let Self { upgrade, caller } = self;
        caller.context.tasks.clone().spawn(async move {
            if let Ok(connection) = upgrade.await {
                carry(connection).await;
            }
            drop(caller);
        });
    }
}

impl Caller {
    /// Starts the audit record of a request on this connection.
    pub(crate) fn audit(&self, asked: Asked) -> RequestAudit {
        let claimed_source = Some(self.source).filter(|source| *source != self.peer);
        let record = AuditRecord { peer: Some(self.peer), claimed_source, asked, ..AuditRecord::default() };
        RequestAudit::new(AuditRecord { protocol: Some(self.protocol.name()), ..record }, self.context.clone())
    }

    /// Takes from `request` its chance to switch protocols.
    pub(crate) fn switch<B>(self: &Arc<Self>, request: &mut Request<B>) -> Switch {
        Switch { upgrade: hyper::upgrade::on(request), caller: self.clone() }
    }

    /// Finds out who is calling, by the connection's certificate or else by the request's token.
    pub(crate) async fn authenticate(&self, headers: &HeaderMap) -> Result<Arc<Identity>, Refusal> {
        let certificate = self.certificate.as_ref().and_then(|shown| shown.as_ref().ok());
        let identity = match (certificate.and_then(|it| it.identity(&self.context.trust)), bearer_token(headers)) {
            (None, Some(token)) => self.identify(&token, None).await?,
            (identity, _) => identity,
        };
        let identity = identity.ok_or_else(|| {
            match &self.certificate {
                Some(shown) => Denial::Unauthenticated(shown.as_ref().err().cloned()),
                // The API server adds such headers itself, and says so with one more.
                None if headers.contains_key("x-forwarded-uri") && !headers.contains_key("via") => {
                    Denial::Unauthenticated(None)
                }
                None => Intermediary::by_headers(headers.keys().map(HeaderName::as_str))
                    .map_or(Denial::Unauthenticated(None), Denial::BehindProxy),
            }
        })?;
        self.slot.protect_for(REVIEW_GRACE);
        Ok(identity)
    }

    /// Finds out who is calling, by a token that is meant for `audience`.
    pub(crate) async fn authenticate_token(&self, token: &str, audience: &str) -> Result<Arc<Identity>, Refusal> {
        let identity = self.identify(token, Some(audience)).await?.ok_or(Denial::Unauthenticated(None))?;
        self.slot.protect_for(REVIEW_GRACE);
        Ok(identity)
    }

    async fn identify(&self, token: &str, audience: Option<&str>) -> Result<Option<Arc<Identity>>, Refusal> {
        if !(1..=MAX_TOKEN).contains(&token.len()) {
            return Ok(None);
        }
        match self.context.gatekeeper.identify_token(token, audience, self.source.ip()).await {
            Err(ReviewFailed::Unanswered(_) | ReviewFailed::LacksRights(_)) => Err(Denial::TokenUnchecked.into()),
            reviewed => Ok(reviewed?),
        }
    }

    /// Returns a permit for `target` on `node`, which also ends if a relay that carries this connection stops.
    pub(crate) async fn authorize(
        &self,
        identity: Arc<Identity>,
        access: Access,
        node: NodeName,
        target: Target,
    ) -> Result<Permit, Refusal> {
        let permit = self.context.gatekeeper.authorize(identity.clone(), access, node, target).await?;
        let permit = permit.ok_or_else(|| Denial::Forbidden { user: identity.name.clone(), access })?;
        let departures = self.context.departures.clone();
        let relays = self.relays.clone();
        Ok(permit.until(move || departures.of_any(&relays, Notice::Leaving).map(|()| Revocation::RelayStops).boxed()))
    }

    /// Succeeds if the caller has `access` on every node.
    pub(crate) async fn authorize_on_all_nodes(&self, identity: &Identity, access: Access) -> Result<(), Refusal> {
        let is_allowed = self.context.gatekeeper.allows_on_all_nodes(identity, access).await?;
        Ok(is_allowed.then_some(()).ok_or_else(|| Denial::Forbidden { user: identity.name.clone(), access })?)
    }

    /// Gives the connection a slot in `limits.connections`. Call it once a request is authorized.
    pub(crate) fn admit(&self, user: &str) -> Result<(), Denial> {
        let mut admitted = self.admitted.lock();
        if admitted.is_none() {
            let slot = self.context.connections.take(user.to_owned()).ok_or(Denial::NoSlot)?;
            *admitted = Some(Admission::User { _slot: slot, _counted: Held::new(&self.context.metrics.connections) });
            self.slot.admitted();
        }
        Ok(())
    }

    /// Admits a connection that a relay hands to an anonymous caller, which counts against another limit.
    pub(crate) fn admit_anonymous(&self, slot: Slot<IpAddr>) {
        let counted = Held::new(&self.context.metrics.reach_connections);
        *self.admitted.lock() = Some(Admission::Anonymous { _slot: slot, _counted: counted });
        self.slot.admitted();
    }

    /// Answers a request with `refusal`, and ends its record. The connection may be closed to make room from now on.
    pub(crate) fn refuse(&self, mut audit: RequestAudit, refusal: impl Into<Refusal>, form: Form) -> Response<Body> {
        let refusal = refusal.into();
        self.slot.protect_for(Duration::ZERO);
        // An HTTP/1.1 client tries again only if a connection that it has used before is closed.
        let tries_again = matches!(self.protocol, Protocol::Http2) || self.has_been_answered.load(Relaxed);
        if refusal.is_for_another_gateway && self.can_be_passed_on && tries_again {
            audit.end(Ending::Cancelled("it was passed on to another gateway".into()));
            let mut response = refusal.into_response(form);
            response.extensions_mut().insert(SendAgain);
            return response;
        }
        audit.end(refusal.ending());
        let response = refusal.into_response(form);
        audit.answered(response.status());
        response
    }

    /// Resolves when the connection should close after its open requests.
    pub(crate) async fn closing(&self) {
        let Context { leaving, draining, departures, .. } = &*self.context;
        let in_order = async {
            // A client does not try again if a new connection closes before its first request.
            self.has_asked.cancelled().await;
            leaving.run_until_cancelled(departures.of_any(&self.relays, Notice::Draining)).await;
        };
        draining.run_until_cancelled(in_order).await;
    }

    /// Returns what keeps the node's tunnel here, if this is the connection's first request.
    pub(super) fn begin_request(&self) -> Option<TunnelHold> {
        self.has_asked.cancel();
        self.hold.lock().take()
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
}
