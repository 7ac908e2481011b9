//! The tasks that run for as long as the gateway does, grouped by when they are stopped.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared, join};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::cloud_stream::watch_for_gaps;
use super::parts::Parts;
use super::ports::Ports;
use crate::admin::Admin;
use crate::https::HttpsServer;
use crate::kubelet::Gateway;
use crate::net::answer_probes;
use crate::publish::{Conditions, Publisher, report_left_out_addresses, report_tunnel_events};
use crate::tunnel::TunnelServer;

const RELEASE_EVERY: Duration = Duration::from_secs(1);

/// Resolves once edgegate has taken over from cloudStream.
pub(super) type TakenOver = Shared<BoxFuture<'static, ()>>;

#[derive(Default)]
pub(super) struct Tasks {
    /// Stopped first, so that edges turn to another replica.
    pub accepting: JoinSet<()>,
    /// The kubelet port, which stays open for as long as a tunnel does.
    pub serving: JoinSet<()>,
    pub background: JoinSet<()>,
}

impl Tasks {
    pub(super) fn serve_callers(&mut self, ports: &Ports, server: Arc<HttpsServer>, gateway: Arc<Gateway>) {
        let serve = move |listener| server.clone().accept_from(listener, gateway.clone());
        self.serving.spawn(ports.kubelet.clone().keep(serve));
    }

    /// The writers run only while the tunnel port is held, so that a gateway that edges cannot reach writes no Node.
    pub(super) fn serve_edges(
        &mut self,
        ports: &Ports,
        server: &Arc<TunnelServer>,
        writers: Option<(Arc<Publisher>, Arc<Conditions>)>,
        taken_over: TakenOver,
    ) {
        self.accepting.spawn(release_edges(ports.clone(), server.clone()));
        let server = server.clone();
        self.accepting.spawn(ports.tunnel.clone().keep(move |listener| {
            let writing = writers
                .clone()
                .map(|(publisher, conditions)| join(publisher.run(), taken_over.clone().then(|()| conditions.run())));
            join(server.clone().accept_from(listener), OptionFuture::from(writing)).map(drop)
        }));
    }

    /// These stop with the listeners, so that TunnelLost is not reported during shutdown.
    pub(super) fn report_faults(&mut self, parts: &Parts, taken_over: TakenOver) {
        let Parts { cluster: Some(cluster), config, directory, tunnels, metrics, .. } = parts else { return };
        self.accepting.spawn(report_tunnel_events(cluster.clone(), tunnels.events()));
        self.accepting.spawn(report_left_out_addresses(cluster.clone(), directory.clone()));
        if config.cluster.steered {
            let watching =
                watch_for_gaps(cluster.clone(), config.listen.tunnel.port(), directory.clone(), metrics.clone());
            self.accepting.spawn(taken_over.then(|()| watching));
        }
    }

    pub(super) fn serve_admin(
        &mut self,
        ports: &Ports,
        admin: Arc<Admin>,
        probe_socket: Option<&Path>,
    ) -> anyhow::Result<()> {
        let (pages, health) = (admin.clone(), admin.clone());
        self.background.spawn(ports.admin.clone().keep(move |listener| pages.clone().serve_admin(listener)));
        self.background.spawn(ports.health.clone().keep(move |listener| health.clone().serve_health(listener)));
        if let Some(path) = probe_socket {
            self.background.spawn(answer_probes(path, move || admin.unready())?);
        }
        Ok(())
    }

    /// Resolves if a task ends. None should, and running on without one would be a silent outage.
    pub(super) async fn failure(&mut self) -> anyhow::Error {
        tokio::select! {
            ended = self.background.join_next() => anyhow!("a background task ended: {ended:?}"),
            ended = self.accepting.join_next() => anyhow!("a listener ended: {ended:?}"),
            ended = self.serving.join_next() => anyhow!("the kubelet listener ended: {ended:?}"),
        }
    }
}

/// While cloudStream is on, closes tunnels so that their edges redial and reach it.
async fn release_edges(ports: Ports, edges: Arc<TunnelServer>) {
    loop {
        sleep(RELEASE_EVERY).await;
        if ports.are_left_to_cloudcore() {
            edges.release_idle_tunnels();
        }
    }
}
