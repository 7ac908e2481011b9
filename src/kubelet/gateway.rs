//! One request, step by step: authenticate, parse, find the node, authorize, forward.

use std::sync::Arc;

use anyhow::anyhow;
use http::header::UPGRADE;
use http::{Request, Response};
use rustls::sign::CertifiedKey;

use super::forward::Answer;
use super::locate::Locator;
use super::reach::{self, Reach};
use super::refusal::visible_for_logs;
use super::request::{Outbound, query_of};
use super::route::{OptionalRoutes, PodAction, Route};
use crate::auth::{Permit, Target};
use crate::config;
use crate::https::{Body, Caller, Handler, Hello, Refusal, RequestAudit, ServingCertificate};
use crate::nodes::Claim;
use crate::pki::{CertificateCache, Choice, Subject, choose};
use crate::telemetry::Decision;
use crate::tunnel::Registry;

pub(crate) struct Gateway {
    pub locator: Locator,
    pub certificates: Arc<CertificateCache>,
    /// Self-signed, and the same whatever is asked for.
    pub for_outsiders: Arc<CertifiedKey>,
    pub tunnels: Arc<Registry>,
    pub edge: config::Edge,
    pub reach: Arc<Reach>,
}

enum Outcome {
    Answered(Answer),
    Relayed(reach::Connection),
}

impl Handler for Gateway {
    async fn certificate(&self, hello: Hello<'_>) -> anyhow::Result<ServingCertificate> {
        let Locator { directory, shared_ports, .. } = &self.locator;
        if !directory.is_complete() {
            directory.completed().await;
        }
        let Choice { mut subject, mut because, mut claims } =
            choose(hello.server_name, hello.origin.destination, directory, shared_ports.as_ref());
        if let Some(node) = &hello.origin.node {
            (subject, because) = (Subject::Node(node.clone()), "its relay names that node");
            claims.push(Claim::Named(node.clone(), None));
        }
        if !hello.is_from_insider().await {
            let because = "its address is not known to be the cloud's. If it may see which edge nodes there are, add \
                           it to clients.addressRanges";
            return Ok(ServingCertificate { key: self.for_outsiders.clone(), because, claims });
        }
        match self.certificates.get(&subject).await {
            Ok(serving) => Ok(ServingCertificate { key: serving.key.clone(), because, claims }),
            Err(unavailable) => Err(anyhow!("it needs {subject}, because {because}, but {unavailable}")),
        }
    }

    async fn handle(&self, mut request: Request<()>, caller: Arc<Caller>) -> Response<Body> {
        let mut audit = RequestAudit::new(caller, "unknown");
        let optional = OptionalRoutes { logs: self.edge.enable_logs, configz: self.edge.enable_configz };
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, ()) = request.into_parts();
        let route = Route::parse(&head.method, head.uri.path(), optional);
        if let Ok(route) = &route {
            describe(&mut audit, route, query_of(&head));
        }
        let is_for_logs = matches!(route, Ok(Route::Pod(PodAction::Logs, _)));
        // A relay passes the text of a refusal on to its own caller.
        let wants_status = head.headers.contains_key(UPGRADE) && !matches!(route, Ok(Route::Relayed(_)));
        match self.ask_edge(&head, route.map_err(Refusal::from), &mut audit).await {
            Ok(Outcome::Answered(answer)) => answer.into_response(upgrade, audit),
            Ok(Outcome::Relayed(connection)) => connection.into_response(upgrade, audit),
            Err(refusal) => {
                let refusal = if is_for_logs { visible_for_logs(refusal) } else { refusal };
                audit.refuse(refusal, wants_status)
            }
        }
    }
}

impl Gateway {
    async fn ask_edge(
        &self,
        head: &http::request::Parts,
        route: Result<Route, Refusal>,
        audit: &mut RequestAudit,
    ) -> Result<Outcome, Refusal> {
        let (route, permit) = self.authorize(head, route, audit).await?;
        if !matches!(route, Route::Relayed(_)) {
            audit.caller.admit(permit.user())?;
        }
        match &route {
            Route::Reach(_, path) => {
                let request = reach::Request::on_kubelet_port(head, path);
                Box::pin(self.reach.fetch(&permit, request, audit)).await.map(Outcome::Answered)
            }
            Route::Relayed(_) => {
                Box::pin(reach::Connection::open(&self.reach, permit, head, audit)).await.map(Outcome::Relayed)
            }
            Route::Pod(..) | Route::Fixed { .. } | Route::NodeLogs(_) => {
                audit.record.decision = Decision::Allow;
                let outbound = Outbound::new(&route, head, permit.user(), self.edge.port_of(permit.node()))?;
                if !matches!(route, Route::Fixed { .. }) {
                    audit.record_start();
                }
                Answer::fetch(permit, outbound, &self.tunnels, &audit.caller).await.map(Outcome::Answered)
            }
        }
    }

    async fn authorize(
        &self,
        head: &http::request::Parts,
        route: Result<Route, Refusal>,
        audit: &mut RequestAudit,
    ) -> Result<(Route, Permit), Refusal> {
        let caller = audit.caller.clone();
        let gatekeeper = &caller.context.auth.gatekeeper;
        let identity = caller.authenticate(&head.headers).await?;
        audit.record.user = Some(identity.name.clone());
        let route = route?;
        let forbidden = || Refusal::forbidden(&identity.name, route.access());
        let node = match self.locator.locate(&route, &caller.claims, head).await {
            Ok(node) => node,
            // The reason reveals which nodes and pods exist, so only a caller with rights to all nodes gets it.
            Err(lost) if gatekeeper.allows_on_all_nodes(&identity, route.access()).await? => return Err(lost),
            Err(_) => return Err(forbidden()),
        };
        audit.record.node = Some(node.clone());
        let permit =
            gatekeeper.authorize(&identity, route.access(), node, route.target()).await?.ok_or_else(forbidden)?;
        Ok((route, permit))
    }
}

fn describe(audit: &mut RequestAudit, route: &Route, query: &str) {
    audit.record.route = route.label();
    audit.record.is_anonymous = matches!(route, Route::Relayed(_));
    match route.target() {
        Target::Kubelet => {}
        Target::NodePort(port) => audit.record.port = Some(port),
        Target::PodPort { namespace, name, port } => {
            (audit.record.namespace, audit.record.pod, audit.record.port) = (Some(namespace), Some(name), Some(port));
        }
    }
    let Route::Pod(action, pod) = route else { return };
    audit.record.namespace = Some(pod.namespace.clone());
    audit.record.pod = Some(pod.name.clone());
    audit.record.container.clone_from(&pod.container);
    if *action == PodAction::Exec && audit.caller.context.telemetry.audit.exec_arguments {
        let arguments = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "command");
        audit.record.command = Some(arguments.map(|(_, argument)| argument.into_owned()).collect());
    }
}
