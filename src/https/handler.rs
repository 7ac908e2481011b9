//! What the server asks of the service behind it. The kubelet port and the admin port each have one.

use std::net::SocketAddr;
use std::sync::Arc;

use http::{Request, Response};
use rustls::sign::CertifiedKey;

use super::{Body, Caller};
use crate::nodes::Claim;

pub(crate) trait Handler: Send + Sync + 'static {
    fn certificate(
        &self,
        server_name: Option<&str>,
        destination: Option<SocketAddr>,
    ) -> impl Future<Output = anyhow::Result<ServingCertificate>> + Send;

    fn handle(&self, request: Request<()>, caller: Arc<Caller>) -> impl Future<Output = Response<Body>> + Send;
}

pub(crate) struct ServingCertificate {
    pub key: Arc<CertifiedKey>,
    /// Why this certificate was chosen, for the log if the handshake fails.
    pub because: &'static str,
    /// What the handshake says about the node that the caller wants.
    pub claims: Vec<Claim>,
}
