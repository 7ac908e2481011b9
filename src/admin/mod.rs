//! Health, metrics and node status.

mod plain;
mod status;

use std::sync::Arc;
use std::time::SystemTime;

use http::{Method, Request, Response, StatusCode};
use rustls::sign::CertifiedKey;

pub(crate) use status::{NodeStatus, Status};

use self::plain::PlainServer;
use crate::auth::Access;
use crate::https::{Body, Caller, Handler, Hello, HttpsServer, Refusal, RequestAudit, ServingCertificate, reply};
use crate::net::Listener;
use crate::nodes::{Directory, NO_PORT};
use crate::pki::CertificateCache;
use crate::telemetry::{Decision, Ending};
use crate::tunnel::Registry;

const TEXT: &str = "text/plain; charset=utf-8";

pub(crate) struct Admin {
    pub directory: Arc<Directory>,
    pub tunnels: Arc<Registry>,
    pub certificates: Arc<CertificateCache>,
    pub server: Arc<HttpsServer>,
    /// The certificate for the admin port. It is the tunnel's, because a node's would not name this host.
    pub own_certificate: Box<dyn Fn() -> Arc<CertifiedKey> + Send + Sync>,
    pub listening: Box<dyn Fn() -> Listening + Send + Sync>,
}

/// Whether callers and edges can reach the gateway.
pub(crate) struct Listening {
    pub is_leaving: bool,
    pub obstacle: Option<String>,
    pub is_left_to_cloudcore: bool,
    /// The port on Nodes that leads here.
    pub kubelet_port: Option<u16>,
}

#[derive(Clone, Copy)]
enum Page {
    Metrics,
    Nodes,
}

impl Page {
    fn of<B>(request: &Request<B>) -> Result<Self, Refusal> {
        match (request.method(), request.uri().path()) {
            (&Method::GET, "/metrics") => Ok(Self::Metrics),
            (&Method::GET, "/nodes") => Ok(Self::Nodes),
            _ => Err(Refusal::no_such_route()),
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
    pub(crate) async fn serve_health(self: Arc<Self>, listener: Listener) {
        let deadline = self.server.context.limits.request_head;
        let server = PlainServer::new(deadline, move |request| match request.uri().path() {
            "/healthz" => reply(StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => match self.unready() {
                None => reply(StatusCode::OK, TEXT, "ok\n".into()),
                Some(reason) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{reason}\n")),
            },
            _ => Refusal::no_such_route().into_response(false),
        });
        loop {
            let (socket, peer) = listener.accept().await;
            server.spawn(socket, peer).await;
        }
    }

    pub(crate) async fn serve_admin(self: Arc<Self>, listener: Listener) {
        let admin = self.clone();
        let local = PlainServer::new(self.server.context.limits.request_head, move |request| match Page::of(request) {
            Ok(page) => admin.render(page),
            Err(unknown) => unknown.into_response(false),
        });
        loop {
            let (socket, peer) = listener.accept().await;
            match peer.ip().is_loopback() {
                true => local.spawn(socket, peer).await,
                false => self.server.spawn(socket, peer, self.clone()).await,
            }
        }
    }

    /// Why the gateway cannot serve, if it cannot.
    pub(crate) fn unready(&self) -> Option<String> {
        self.unready_with(&(self.listening)())
    }

    fn unready_with(&self, listening: &Listening) -> Option<String> {
        let trust = &self.server.context.auth.trust;
        [
            listening.is_leaving.then_some("the gateway is shutting down"),
            listening.obstacle.as_deref(),
            (!self.directory.is_complete()).then_some("the node directory has not loaded"),
            trust
                .clients
                .get()
                .is_none()
                .then_some("the client CA has not loaded. If the cluster publishes none, set clients.caFile"),
            trust
                .edges
                .get()
                .is_none()
                .then_some("the tunnel CA has not loaded. Start cloudcore, or set tunnel.caFile"),
            listening.kubelet_port.is_none().then_some(NO_PORT),
        ]
        .into_iter()
        .find_map(|reason| reason.map(String::from))
    }

    fn render(&self, page: Page) -> Response<Body> {
        match page {
            Page::Nodes => {
                reply(StatusCode::OK, "application/json", serde_json::to_string(&self.status()).unwrap_or_default())
            }
            Page::Metrics => {
                let metrics = &self.server.context.telemetry.metrics;
                let expiry = self
                    .certificates
                    .earliest_expiry()
                    .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
                metrics.certificate_expiry.set(expiry.map_or(0, |since| since.as_secs().cast_signed()));
                metrics.nodes.set(self.directory.count().try_into().unwrap_or(i64::MAX));
                let listening = (self.listening)();
                metrics.cloud_stream_on.set(listening.is_left_to_cloudcore.into());
                metrics.kubelet_port.set(listening.kubelet_port.unwrap_or(0).into());
                metrics.ready.set(self.unready_with(&listening).is_none().into());
                reply(StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", metrics.render())
            }
        }
    }

    async fn authorize(
        &self,
        page: Result<Page, Refusal>,
        headers: &http::HeaderMap,
        audit: &mut RequestAudit,
    ) -> Result<Page, Refusal> {
        let identity = audit.caller.authenticate(headers).await?;
        audit.record.user = Some(identity.name.clone());
        let page = page?;
        match self.server.context.auth.gatekeeper.allows_on_all_nodes(&identity, page.access()).await? {
            true => audit.caller.admit(&identity.name).map(|()| page),
            false => Err(Refusal::forbidden(&identity.name, page.access())),
        }
    }
}

impl Handler for Admin {
    async fn certificate(&self, _: Hello<'_>) -> anyhow::Result<ServingCertificate> {
        Ok(ServingCertificate {
            key: (self.own_certificate)(),
            because: "it dialled the admin port",
            claims: Vec::new(),
        })
    }

    async fn handle(&self, request: Request<()>, caller: Arc<Caller>) -> Response<Body> {
        let mut audit = RequestAudit::new(caller, "admin");
        let (page, (head, ())) = (Page::of(&request), request.into_parts());
        match self.authorize(page, &head.headers, &mut audit).await {
            Ok(page) => {
                (audit.record.decision, audit.record.status) = (Decision::Allow, Some(StatusCode::OK.as_u16()));
                audit.end(Ending::Complete, None);
                self.render(page)
            }
            Err(refusal) => audit.refuse(refusal, false),
        }
    }
}
