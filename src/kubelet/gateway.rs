//! One request, step by step: authenticate, parse, find the node, authorize, forward.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::anyhow;
use http::header::UPGRADE;
use http::{Request, Response};

use super::forward::Answer;
use super::locate::Locator;
use super::request::{Outbound, query_of};
use super::route::{OptionalRoutes, Route};
use super::tally::Tally;
use super::{Body, Caller, Handler, Refusal, ServingCertificate};
use crate::auth::Permit;
use crate::config;
use crate::pki::{CertificateCache, Choice, choose};
use crate::telemetry::Decision;
use crate::tunnel::Registry;

pub struct Gateway {
    pub locator: Locator,
    pub certificates: Arc<CertificateCache>,
    pub tunnels: Arc<Registry>,
    pub edge: config::Edge,
}

impl Handler for Gateway {
    async fn certificate(
        &self,
        server_name: Option<&str>,
        destination: Option<SocketAddr>,
    ) -> anyhow::Result<ServingCertificate> {
        let Locator { directory, shared_ports, .. } = &self.locator;
        if !directory.is_complete() {
            directory.completed().await;
        }
        let Choice { subject, because, claims } = choose(server_name, destination, directory, shared_ports.as_ref());
        match self.certificates.get(&subject).await {
            Ok(serving) => Ok(ServingCertificate { key: serving.key.clone(), because, claims }),
            Err(unavailable) => Err(anyhow!("it needs {subject}, because {because}, but {unavailable}")),
        }
    }

    async fn handle(&self, mut request: Request<()>, caller: Arc<Caller>) -> Response<Body> {
        let mut tally = Tally::new(caller, "unknown");
        let optional = OptionalRoutes { logs: self.edge.enable_logs, configz: self.edge.enable_configz };
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, ()) = request.into_parts();
        let route = Route::parse(&head.method, head.uri.path(), optional);
        if let Ok(route) = &route {
            tally.describe(route, query_of(&head));
        }
        let known_route = route.as_ref().ok().cloned();
        match self.ask_edge(&head, route.map_err(Refusal::from), &mut tally).await {
            Ok(answer) => answer.into_response(upgrade, tally),
            Err(refusal) => tally.refuse(refusal, known_route.as_ref(), head.headers.contains_key(UPGRADE)),
        }
    }
}

impl Gateway {
    async fn ask_edge(
        &self,
        head: &http::request::Parts,
        route: Result<Route, Refusal>,
        tally: &mut Tally,
    ) -> Result<Answer, Refusal> {
        let (route, permit) = self.authorize(head, route, tally).await?;
        tally.record.decision = Decision::Allow;
        let outbound = Outbound::new(&route, head, self.edge.port_of(permit.node()))?;
        if matches!(route, Route::Pod(..) | Route::NodeLogs(_)) {
            tally.record_start();
        }
        Answer::fetch(permit, outbound, &self.tunnels, &tally.caller.server).await
    }

    async fn authorize(
        &self,
        head: &http::request::Parts,
        route: Result<Route, Refusal>,
        tally: &mut Tally,
    ) -> Result<(Route, Permit), Refusal> {
        let caller = tally.caller.clone();
        let gatekeeper = &caller.server.gatekeeper;
        let identity = caller.authenticate(&head.headers).await?;
        tally.record.user = Some(identity.name.clone());
        let route = route?;
        let forbidden = || Refusal::forbidden(&identity.name, route.access());
        let node = match self.locator.locate(&route, &caller.claims, head).await {
            Ok(node) => node,
            // The explanation says which nodes and pods exist.
            Err(lost) if gatekeeper.allows_on_all_nodes(&identity, route.access()).await? => return Err(lost),
            Err(_) => return Err(forbidden()),
        };
        tally.record.node = Some(node.clone());
        let permit = gatekeeper.authorize(&identity, route.access(), node).await?.ok_or_else(forbidden)?;
        Ok((route, permit))
    }
}
