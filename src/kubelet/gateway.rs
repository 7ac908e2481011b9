//! One request, step by step: authenticate, parse, find the node, authorize, forward.

use std::sync::Arc;

use http::header::{SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use rustls::sign::CertifiedKey;
use tokio::time::timeout;

use super::Edged;
use super::locate::Locator;
use super::request::Outbound;
use super::route::{NodePage, OptionalRoutes, PodAction, Route, RouteError};
use super::rules::{AccessRules, Admitted, RuledOut};
use crate::config;
use crate::exchange::{Answer, PortGuard, flag, parameter, query_of};
use crate::https::{
    Body, Caller, Cause, Form, Handler, Hello, NoCertificate, OpenStreams, Refusal, RequestAudit, ServingCertificate,
    StandIn, reply,
};
use crate::nodes::Claim;
use crate::pki::{CertificateCache, Choice, Subject, Unavailable, choose};
use crate::reach::{self, Reach};
use crate::telemetry::{Asked, Ending};
use crate::tunnel::Reception;
use crate::wire::NodeName;

/// kubectl's is a UUID.
const MAX_SESSION: usize = 64;

/// The handler of the kubelet port.
pub(crate) struct Gateway {
    pub locator: Locator,
    pub certificates: Arc<CertificateCache>,
    /// Self-signed, and the same whatever is asked for.
    pub for_outsiders: Arc<CertifiedKey>,
    pub stand_in: Arc<StandIn>,
    pub settings: config::Edge,
    pub audit: config::Audit,
    pub edged: Edged,
    pub reach: Arc<Reach>,
    pub rules: Arc<AccessRules>,
    pub streams: Arc<OpenStreams>,
}

enum Outcome {
    Answered(Answer),
    Relayed(reach::Connection),
    StreamEnded,
}

#[derive(Debug, thiserror::Error)]
#[error("node {0} has no open stream {1}; `edgegate streams` lists them")]
struct NoSuchStream(NodeName, String);

impl Cause for NoSuchStream {
    fn status(&self) -> StatusCode {
        StatusCode::NOT_FOUND
    }
}

impl Handler for Gateway {
    async fn certificate(&self, hello: Hello<'_>) -> Result<ServingCertificate, NoCertificate> {
        let Locator { directory, shared_ports, .. } = &self.locator;
        directory.completed().await;
        let Choice { mut subject, mut because, mut claims } =
            choose(hello.server_name, hello.origin.destination, directory, shared_ports.as_ref());
        if let Some(node) = &hello.origin.node {
            subject = Subject::Node(node.clone());
            because = "its relay names that node";
            claims.push(Claim::Named(node.clone(), None));
        }
        if !hello.is_from_insider().await {
            let because = "its address is not known to be the cloud's. If it may see which edge nodes there are, add \
                           it to clients.addressRanges";
            return Ok(ServingCertificate { key: self.for_outsiders.clone(), because, claims, hold: None });
        }
        let hold = match &subject {
            Subject::Node(node) if hello.origin.can_be_passed_on() => match self.edged.tunnels.receive(node).await {
                Reception::Serve(hold) => hold,
                Reception::PassOn => return Err(NoCertificate::PassOn),
            },
            _ => None,
        };
        let caller = hello.origin.source.ip();
        let patience = self.stand_in.patience(caller, || directory.is_api_server(caller));
        match timeout(patience, self.certificates.get(&subject, caller)).await {
            Ok(Ok(serving)) => Ok(ServingCertificate { key: serving.key.clone(), because, claims, hold }),
            Ok(Err(Unavailable::Queued | Unavailable::Failed(_))) | Err(_) => {
                let because = "the certificate that it needs is not signed yet. `edgegate doctor` says why";
                Ok(ServingCertificate { key: self.stand_in.key.clone(), because, claims, hold })
            }
            Ok(Err(unavailable)) => {
                Err(NoCertificate::Unavailable(format!("it needs {subject}, because {because}, but {unavailable}")))
            }
        }
    }

    async fn handle(&self, mut request: Request<()>, caller: Arc<Caller>) -> Response<Body> {
        let switch = caller.switch(&mut request);
        let (head, ()) = request.into_parts();
        let optional = OptionalRoutes { logs: self.settings.enable_logs, configz: self.settings.enable_configz };
        let route = Route::parse(&head.method, head.uri.path(), optional);
        let mut audit = caller.audit(route.as_ref().map_or(Asked::route("unknown"), |route| self.asked(route, &head)));
        let form = match route {
            Ok(Route::Pod(PodAction::Logs, _)) if !head.headers.contains_key(UPGRADE) => Form::TextForLogs,
            // A relay passes the text of a refusal on to its own caller.
            Ok(Route::Relayed(_)) => Form::Text,
            _ if head.headers.contains_key(UPGRADE) => Form::Status,
            _ => Form::Text,
        };
        match self.take_steps(&caller, &head, route, &mut audit).await {
            Ok(Outcome::Answered(answer)) => answer.into_response(switch, audit),
            Ok(Outcome::Relayed(connection)) => connection.into_response(switch, audit),
            Ok(Outcome::StreamEnded) => {
                audit.answered(StatusCode::OK);
                audit.end(Ending::Complete);
                reply(StatusCode::OK, "text/plain; charset=utf-8", "ended\n".into())
            }
            Err(refusal) => caller.refuse(audit, refusal, form),
        }
    }
}

impl Gateway {
    async fn take_steps(
        &self,
        caller: &Arc<Caller>,
        head: &Parts,
        route: Result<Route, RouteError>,
        audit: &mut RequestAudit,
    ) -> Result<Outcome, Refusal> {
        let identity = caller.authenticate(&head.headers).await?;
        audit.authenticated(&identity);
        let route = route?;
        let node = match self.locator.locate(&route, &caller.claims, head).await {
            Ok(node) => node,
            // The reason reveals which nodes and pods exist, so only a caller with rights to all nodes gets it.
            Err(lost) => return caller.authorize_on_all_nodes(&identity, route.access()).await.and(Err(lost.into())),
        };
        audit.located(&node);
        let _hold = self.edged.tunnels.registry.session(&node).map(|session| session.hold()).ok();
        let permit = caller.authorize(identity, route.access(), node, route.target()).await?;
        let (mut permit, admitted) = match route.kind() {
            Some(kind) => self.rules.admit(permit, kind).map(|(permit, admitted)| (permit, Some(admitted)))?,
            None => (permit, None),
        };
        let forwarding = admitted.filter(|_| matches!(route, Route::Pod(PodAction::PortForward, _)));
        forwarding.iter().try_for_each(|admitted| check_ports(admitted, head, audit))?;
        if let Route::Relayed(_) = route {
            return Box::pin(self.reach.connect(permit, caller, head, audit)).await.map(Outcome::Relayed);
        }
        caller.admit(permit.user())?;
        if let Route::Reach(_, path) = &route {
            let request = reach::Request::on_kubelet_port(head, path);
            return Box::pin(self.reach.fetch(&permit, permit.user(), request, audit)).await.map(Outcome::Answered);
        }
        audit.permitted(&permit);
        if let Route::EndStream(id) = route {
            let is_ended = self.streams.end(Some(permit.node()), &id, parameter(query_of(head), "reason").as_deref());
            return if is_ended {
                Ok(Outcome::StreamEnded)
            } else {
                Err(NoSuchStream(permit.node().clone(), id).into())
            };
        }
        let mut outbound = Outbound::new(&route, head, permit.user(), self.settings.port_of(permit.node()))?;
        let listed = self.locator.directory.node(permit.node().as_str());
        if listed.is_some_and(|node| node.stamps_whole_lines()) || flag(query_of(head), "timestamps") {
            outbound.outlive_the_tunnel(&route);
        }
        if let Route::Pod(PodAction::Exec, _) = route {
            outbound.resumes_itself = self.edged.copies.recognise(permit.node(), head);
        }
        outbound.ports = forwarding.map(|admitted| admitted as Arc<dyn PortGuard>);
        match route {
            Route::Node(NodePage::Metrics | NodePage::Stats | NodePage::Health, _) => audit.mark_routine(),
            Route::Node(NodePage::Pods | NodePage::Config, _) => {}
            _ => permit = audit.stream_starts(permit),
        }
        Ok(Outcome::Answered(self.edged.ask(&permit, &outbound).await?))
    }

    fn asked(&self, route: &Route, head: &Parts) -> Asked {
        let has_command = self.audit.exec_arguments && matches!(route, Route::Pod(PodAction::Exec, _));
        let arguments = form_urlencoded::parse(query_of(head).as_bytes()).filter(|(key, _)| key == "command");
        let session = head.headers.get("kubectl-session").and_then(|value| value.to_str().ok());
        Asked {
            command: has_command.then(|| arguments.map(|(_, word)| word.into_owned()).collect()),
            kubectl_session: session.map(|text| text.chars().take(MAX_SESSION).collect()),
            ..route.asked()
        }
    }
}

/// A port-forward over WebSocket names its ports in the query. Over SPDY, each stream names its own later. SPDY inside
/// a WebSocket hides them.
fn check_ports(admitted: &Admitted, head: &Parts, audit: &RequestAudit) -> Result<(), RuledOut> {
    let lists: Vec<_> = form_urlencoded::parse(query_of(head).as_bytes()).filter(|(key, _)| key == "port").collect();
    for port in lists.iter().flat_map(|(_, list)| list.split(',')).filter_map(|port| port.parse().ok()) {
        audit.traffic().note_port(port);
        admitted.check_port(port)?;
    }
    let mut protocols = head.headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter();
    let hides_ports =
        protocols.any(|list| String::from_utf8_lossy(list.as_bytes()).to_ascii_uppercase().contains("SPDY"));
    if hides_ports { admitted.check_any_port() } else { Ok(()) }
}
