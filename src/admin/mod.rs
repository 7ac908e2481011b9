//! Health, metrics, and the lists of nodes and streams.

mod node_metrics;
mod plain;
mod status;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::stream;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
pub(crate) use plain::PlainServer;
use rustls::sign::CertifiedKey;
use serde_json::json;

use crate::auth::Access;
use crate::exchange::parameter;
use crate::https::{
    Body, Caller, Cause, Denial, Form, Handler, Hello, HttpsServer, NoCertificate, OpenStreams, Refusal, RequestAudit,
    ServingCertificate, reply,
};
use crate::kubelet::AccessRules;
use crate::net::Listener;
use crate::nodes::Directory;
use crate::pki::{CallerTrust, CertificateCache};
use crate::publish::{BreakStore, NO_PORT};
use crate::status::{POD_HEADER, Progress, Signing, TOKEN_AUDIENCE, TOKEN_HEADER};
use crate::telemetry::{Asked, Ending, Metrics};
use crate::tunnel::{Registry, Router, TunnelEnd};
use crate::watches::Relays;
use crate::wire::diagnosis::{Code, Diagnosis};

const TEXT: &str = "text/plain; charset=utf-8";
/// A stream's id has 16 digits.
const MAX_ID: usize = 64;
pub(crate) const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Answers the health and admin ports.
pub(crate) struct Admin {
    pub directory: Arc<Directory>,
    pub tunnels: Arc<Registry>,
    pub router: Arc<Router>,
    pub certificates: Arc<CertificateCache>,
    pub streams: Arc<OpenStreams>,
    pub relays: Arc<Relays>,
    pub rules: Arc<AccessRules>,
    /// `None` without the chart.
    pub breaks: Option<Arc<BreakStore>>,
    /// In a pod, this is its name.
    pub host_name: String,
    pub server: Arc<HttpsServer>,
    pub trust: CallerTrust,
    pub metrics: Arc<Metrics>,
    /// `limits.requestHead`.
    pub deadline: Duration,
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
    NodeMetrics,
    Nodes,
    Streams,
}

impl Page {
    fn of<B>(request: &Request<B>) -> Result<Self, Denial> {
        match (request.method(), request.uri().path()) {
            (&Method::GET, "/metrics") => Ok(Self::Metrics),
            (&Method::GET, "/metrics/nodes") => Ok(Self::NodeMetrics),
            (&Method::GET, "/nodes") => Ok(Self::Nodes),
            (&Method::GET, "/streams") => Ok(Self::Streams),
            _ => Err(Denial::NoSuchRoute),
        }
    }

    fn access(self) -> Access {
        let subresources: &[&str] = match self {
            Self::Metrics | Self::NodeMetrics => &["metrics"],
            Self::Nodes | Self::Streams => &["tunnels", "proxy"],
        };
        Access { verb: "get", subresources }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("this gateway has no open stream with that id; `edgegate streams` lists them")]
struct NoSuchStream;

impl Cause for NoSuchStream {
    fn status(&self) -> StatusCode {
        StatusCode::NOT_FOUND
    }
}

impl Admin {
    /// Serves `/healthz`, `/readyz` and `/signing`, to anyone.
    pub(crate) async fn serve_health(self: Arc<Self>, listener: Listener) {
        let server = PlainServer::new(self.deadline, move |request| {
            std::future::ready(match request.uri().path() {
                "/healthz" => reply(StatusCode::OK, TEXT, "ok\n".into()),
                "/readyz" => match self.unready() {
                    None => reply(StatusCode::OK, TEXT, "ok\n".into()),
                    Some(reason) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{reason}\n")),
                },
                "/signing" => {
                    let Progress { waiting, store_fault, .. } = self.certificates.progress();
                    reply(StatusCode::OK, "application/json", json!(Signing { waiting, store_fault }).to_string())
                }
                _ => Refusal::from(Denial::NoSuchRoute).into_response(Form::Text),
            })
        });
        loop {
            let (socket, peer) = listener.accept().await;
            server.spawn(socket, peer).await;
        }
    }

    /// Serves the metrics and the lists.
    pub(crate) async fn serve_admin(self: Arc<Self>, listener: Listener) {
        let admin = self.clone();
        let local = PlainServer::new(self.deadline, move |request| {
            std::future::ready(match Page::of(&request) {
                Ok(page) => admin.render(page, request.uri().query().unwrap_or_default()),
                Err(unknown) => Refusal::from(unknown).into_response(Form::Text),
            })
        });
        loop {
            let (socket, peer) = listener.accept().await;
            match peer.ip().is_loopback() {
                true => local.spawn(socket, peer).await,
                false => self.server.spawn(socket, peer, Arc::new(self.clone())).await,
            }
        }
    }

    /// Returns why the gateway cannot serve, if it cannot.
    pub(crate) fn unready(&self) -> Option<String> {
        self.unready_with(&(self.listening)()).map(|fault| fault.line())
    }

    fn unready_with(&self, listening: &Listening) -> Option<Diagnosis> {
        let because = |detail: &str| Diagnosis::new(Code::NotReady, detail);
        Some(if listening.is_leaving {
            because(&TunnelEnd::GatewayStops.to_string())
        } else if let Some(obstacle) = &listening.obstacle {
            because(obstacle)
        } else if !self.directory.is_complete() {
            because("the node directory has not loaded")
        } else if !self.certificates.is_loaded() {
            because("the stored certificates have not loaded")
        } else if !self.rules.are_loaded() {
            because(self.rules.fault().as_deref().unwrap_or("the access rules have not loaded"))
        } else if self.trust.clients.get().is_none() {
            because("the client CA has not loaded").with_fix("If the cluster publishes none, set clients.caFile")
        } else if self.trust.edges.get().is_none() {
            because("the tunnel CA has not loaded").with_fix("Start cloudcore, or set tunnel.caFile")
        } else if listening.kubelet_port.is_none() {
            because(NO_PORT)
        } else {
            return None;
        })
    }

    fn render(self: &Arc<Self>, page: Page, query: &str) -> Response<Body> {
        match page {
            // Pings take seconds. The head goes first, so that a caller knows that it has found the right gateway.
            Page::Nodes => {
                let (admin, query) = (self.clone(), query.to_owned());
                let report = async move { Ok(Frame::data(serde_json::to_vec(&admin.status(&query).await)?.into())) };
                let body = StreamBody::new(stream::once(report)).boxed_unsync();
                reply(StatusCode::OK, "application/json", String::new()).map(|_| body)
            }
            Page::Streams => {
                reply(StatusCode::OK, "application/json", json!({ "streams": self.streams.list() }).to_string())
            }
            Page::NodeMetrics => reply(StatusCode::OK, OPEN_METRICS, self.node_metrics()),
            Page::Metrics => {
                let metrics = &self.metrics;
                let expiry = self
                    .certificates
                    .earliest_expiry()
                    .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
                metrics.certificate_expiry.set(expiry.map_or(0, |since| since.as_secs().cast_signed()));
                let Progress { signed, waiting, .. } = self.certificates.progress();
                let nodes = self.directory.nodes();
                let ready = || nodes.iter().filter(|node| node.is_ready != Some(false));
                for (gauge, count) in [
                    (&metrics.certificates_signed, signed),
                    (&metrics.certificates_waiting, waiting),
                    (&metrics.nodes, nodes.len()),
                    (&metrics.nodes_ready, ready().count()),
                    (&metrics.nodes_unreachable, ready().filter(|node| !self.has_tunnel_anywhere(node)).count()),
                    (&metrics.api_servers_without_relay, self.relays.api_servers_without(&self.directory)),
                ] {
                    gauge.set(count.try_into().unwrap_or(i64::MAX));
                }
                let listening = (self.listening)();
                metrics.cloud_stream_on.set(listening.is_left_to_cloudcore.into());
                metrics.kubelet_port.set(listening.kubelet_port.unwrap_or(0).into());
                metrics.ready.set(self.unready_with(&listening).is_none().into());
                reply(StatusCode::OK, OPEN_METRICS, metrics.render())
            }
        }
    }
}

impl Admin {
    /// Answers a caller from another host. Only such a one, which has shown who it is, can end a stream.
    async fn answer(
        self: &Arc<Self>,
        request: &Request<()>,
        caller: &Caller,
        audit: &mut RequestAudit,
    ) -> Result<Response<Body>, Refusal> {
        let identity = match request.headers().get(TOKEN_HEADER).and_then(|token| token.to_str().ok()) {
            Some(token) => caller.authenticate_token(token, TOKEN_AUDIENCE).await?,
            None => caller.authenticate(request.headers()).await?,
        };
        audit.authenticated(&identity);
        let mut admit = async |access| {
            caller.authorize_on_all_nodes(&identity, access).await?;
            caller.admit(&identity.name)?;
            audit.permitted_on_all_nodes(&identity);
            Ok::<_, Refusal>(())
        };
        let query = request.uri().query().unwrap_or_default();
        if let Some(id) = stream_to_end(request) {
            admit(Access { verb: "delete", subresources: &["streams", "proxy"] }).await?;
            let is_ended = self.streams.end(None, id, parameter(query, "reason").as_deref());
            return Ok(is_ended.then(|| reply(StatusCode::OK, TEXT, "ended\n".into())).ok_or(NoSuchStream)?);
        }
        let page = Page::of(request)?;
        admit(page.access()).await?;
        if let Page::Metrics | Page::NodeMetrics = page {
            audit.mark_routine();
        }
        Ok(self.render(page, query))
    }
}

fn stream_to_end(request: &Request<()>) -> Option<&str> {
    request.uri().path().strip_prefix("/streams/").filter(|id| request.method() == Method::DELETE && id.len() <= MAX_ID)
}

impl Handler for Arc<Admin> {
    async fn certificate(&self, _: Hello<'_>) -> Result<ServingCertificate, NoCertificate> {
        Ok(ServingCertificate {
            key: (self.own_certificate)(),
            because: "it dialled the admin port",
            claims: Vec::new(),
            hold: None,
        })
    }

    async fn handle(&self, request: Request<()>, caller: Arc<Caller>) -> Response<Body> {
        // The API server's proxy picks a pod at random, and the caller asks again until it has the right one.
        if request.headers().get(POD_HEADER).is_some_and(|pod| *pod != self.host_name) {
            return reply(StatusCode::MISDIRECTED_REQUEST, TEXT, "this is another gateway\n".into());
        }
        let mut audit = caller.audit(match stream_to_end(&request) {
            Some(id) => Asked { stream: Some(id.into()), ..Asked::route("endStream") },
            None => Asked::route("admin"),
        });
        match self.answer(&request, &caller, &mut audit).await {
            Ok(response) => {
                audit.answered(StatusCode::OK);
                audit.end(Ending::Complete);
                response
            }
            Err(refusal) => caller.refuse(audit, refusal, Form::Text),
        }
    }
}
