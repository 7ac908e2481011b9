//! Health, metrics and node status.

mod plain;
mod status;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use rustls::sign::CertifiedKey;

pub use status::{NodeStatus, Status};

use self::plain::PlainServer;
use crate::auth::Access;
use crate::kubelet::route::RouteError;
use crate::kubelet::{Body, Caller, Handler, HttpsServer, Refusal, ServingCertificate, Tally, reply};
use crate::net::Listener;
use crate::nodes::Directory;
use crate::pki::CertificateCache;
use crate::telemetry::{Decision, Ending};
use crate::tunnel::Registry;

const TEXT: &str = "text/plain; charset=utf-8";

pub struct Admin {
    pub directory: Arc<Directory>,
    pub tunnels: Arc<Registry>,
    pub certificates: Arc<CertificateCache>,
    pub server: Arc<HttpsServer>,
    /// The tunnel's, which unlike a node's names this host.
    pub own_certificate: Box<dyn Fn() -> Arc<CertifiedKey> + Send + Sync>,
}

#[derive(Clone, Copy)]
enum Page {
    Metrics,
    Nodes,
}

impl Page {
    fn of(request: &Request<Incoming>) -> Result<Self, RouteError> {
        match (request.method(), request.uri().path()) {
            (&Method::GET, "/metrics") => Ok(Self::Metrics),
            (&Method::GET, "/nodes") => Ok(Self::Nodes),
            _ => Err(RouteError::Unknown),
        }
    }

    fn access(self) -> Access {
        let subresources: &[&str] = match self {
            Self::Metrics => &["metrics"],
            Self::Nodes => &["proxy"],
        };
        Access { verb: "get", subresources }
    }
}

impl Admin {
    pub async fn serve_health(self: Arc<Self>, listener: Listener) {
        let server = PlainServer::new(self.server.limits.request_head, move |request| {
            match (request.uri().path(), self.unready()) {
                ("/healthz", _) | ("/readyz", None) => reply(StatusCode::OK, TEXT, "ok\n".into()),
                ("/readyz", Some(reason)) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{reason}\n")),
                _ => Refusal::from(RouteError::Unknown).into_response(None, false),
            }
        });
        loop {
            let (socket, peer) = listener.accept().await;
            server.spawn(socket, peer).await;
        }
    }

    pub async fn serve_admin(self: Arc<Self>, listener: Listener) {
        let admin = self.clone();
        let local = PlainServer::new(self.server.limits.request_head, move |request| match Page::of(request) {
            Ok(page) => admin.render(page),
            Err(unknown) => Refusal::from(unknown).into_response(None, false),
        });
        loop {
            let (socket, peer) = listener.accept().await;
            match peer.ip().is_loopback() {
                true => local.spawn(socket, peer).await,
                false => self.server.spawn(socket, peer, self.clone()).await,
            }
        }
    }

    fn unready(&self) -> Option<&'static str> {
        let trust = &self.server.trust;
        [
            (self.server.draining.is_cancelled(), "the gateway is shutting down"),
            (!self.directory.is_complete(), "the node directory has not loaded"),
            (trust.clients.get().is_none(), "the client CA has not loaded"),
            (trust.edges.get().is_none(), "the tunnel CA has not loaded"),
        ]
        .into_iter()
        .find_map(|(holds, reason)| holds.then_some(reason))
    }

    fn render(&self, page: Page) -> Response<Body> {
        match page {
            Page::Nodes => {
                reply(StatusCode::OK, "application/json", serde_json::to_string(&self.status()).unwrap_or_default())
            }
            Page::Metrics => {
                let metrics = &self.server.metrics;
                let expiry = self
                    .certificates
                    .earliest_expiry()
                    .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
                metrics.certificate_expiry.set(expiry.map_or(0, |since| since.as_secs().cast_signed()));
                metrics.nodes.set(self.directory.count().try_into().unwrap_or(i64::MAX));
                metrics.ready.set(self.unready().is_none().into());
                reply(StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", metrics.render())
            }
        }
    }

    async fn authorize(
        &self,
        page: Result<Page, RouteError>,
        headers: &http::HeaderMap,
        tally: &mut Tally,
    ) -> Result<Page, Refusal> {
        let identity = tally.caller.authenticate(headers).await?;
        tally.record.user = Some(identity.name.clone());
        let page = page?;
        match self.server.gatekeeper.allows_on_all_nodes(&identity, page.access()).await? {
            true => Ok(page),
            false => Err(Refusal::forbidden(&identity.name, page.access())),
        }
    }
}

impl Handler for Admin {
    async fn certificate(&self, _: Option<&str>, _: Option<SocketAddr>) -> anyhow::Result<ServingCertificate> {
        Ok(ServingCertificate {
            key: (self.own_certificate)(),
            because: "it dialled the admin port",
            claims: Vec::new(),
        })
    }

    async fn handle(&self, request: Request<Incoming>, caller: Arc<Caller>) -> Response<Body> {
        let mut tally = Tally::new(caller, "admin");
        let (page, (head, _)) = (Page::of(&request), request.into_parts());
        match self.authorize(page, &head.headers, &mut tally).await {
            Ok(page) => {
                (tally.record.decision, tally.record.status) = (Decision::Allow, Some(StatusCode::OK.as_u16()));
                tally.end(Ending::Complete, None);
                self.render(page)
            }
            Err(refusal) => tally.refuse(refusal, None, false),
        }
    }
}
