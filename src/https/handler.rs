//! What the server asks of the service behind it. The kubelet port and the admin port each have one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};
use rustls::sign::CertifiedKey;

use super::origin::Origin;
use super::{Body, Caller};
use crate::auth::Insiders;
use crate::nodes::Claim;
use crate::tunnel::TunnelHold;

/// A service behind the HTTPS server.
pub(crate) trait Handler: Send + Sync + 'static {
    fn certificate(&self, hello: Hello<'_>) -> impl Future<Output = Result<ServingCertificate, NoCertificate>> + Send;

    fn handle(&self, request: Request<()>, caller: Arc<Caller>) -> impl Future<Output = Response<Body>> + Send;
}

/// What is known of a caller when its certificate has to be chosen.
pub(crate) struct Hello<'a> {
    pub server_name: Option<&'a str>,
    pub origin: &'a Origin,
    pub(super) insiders: &'a Insiders,
}

impl Hello<'_> {
    /// Says whether the caller is inside the cloud.
    pub(crate) async fn is_from_insider(&self) -> bool {
        self.origin.is_on_own_host || self.insiders.includes(self.origin.source.ip()).await
    }
}

/// The certificate that a handler chose for a connection.
pub(crate) struct ServingCertificate {
    pub key: Arc<CertifiedKey>,
    /// Why this certificate was chosen, for the log if the handshake fails.
    pub because: &'static str,
    /// What the handshake says about the node that the caller wants.
    pub claims: Vec<Claim>,
    /// Keeps that node's tunnel here until the first request has its stream.
    pub hold: Option<TunnelHold>,
}

/// Why a handler shows a connection no certificate.
pub(crate) enum NoCertificate {
    /// The node's tunnel is at another gateway, where the relay should take the connection.
    PassOn,
    /// With the reason, for the log.
    Unavailable(String),
}

/// Has `handler` answer a request on the caller's connection.
pub(super) async fn ask(handler: &impl Handler, request: Request<()>, caller: &Arc<Caller>) -> Response<Body> {
    let _hold = caller.begin_request();
    let response = handler.handle(request, caller.clone()).await;
    caller.has_been_answered.store(true, Relaxed);
    response
}
