//! Bind, wire, run, drain.

mod cloud_stream;
mod drain;
mod duty;
mod edge_tls;
mod material;
mod parts;
mod ports;
mod reservations;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use futures::FutureExt;
use futures::future::{OptionFuture, join};
pub(crate) use material::Files;
pub(crate) use parts::static_nodes;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::info;

use self::edge_tls::EdgeTls;
use self::parts::Parts;
use self::ports::Ports;
use crate::admin::{Admin, Listening};
use crate::config::{Config, Listen};
use crate::https::StandIn;
use crate::kube::Cluster;
use crate::net::{answer_probes, raise_descriptor_limit};
use crate::nodes::{Directory, NamePolicy};
use crate::pki::{CertificateCache, SecretStore};
use crate::publish::{Conditions, report_left_out_addresses, report_tunnel_events};
use crate::telemetry::{AuditLog, Metrics};
use crate::tunnel::{Departures, Registry, Relays, TunnelServer};
use crate::watches::takeover::Record;

const RELEASE_EVERY: Duration = Duration::from_secs(1);

/// A gateway whose ports are bound, and that is ready to run.
pub(crate) struct App {
    /// As bound, which differs from the settings for port 0.
    pub addresses: Listen,
    parts: Parts,
    edges: Arc<TunnelServer>,
    certificates: Arc<CertificateCache>,
    secrets: Option<Arc<SecretStore>>,
    conditions: Option<Arc<Conditions>>,
    /// Stopped first, so that edges turn to another replica.
    accepting: JoinSet<()>,
    /// The kubelet port, which stays open for as long as a tunnel does.
    serving: JoinSet<()>,
    background: JoinSet<()>,
}

impl App {
    /// Fails on faults that an operator must fix. Temporary faults are retried in the background.
    pub(crate) fn start(config: Config, probe_socket: Option<&Path>) -> anyhow::Result<Self> {
        raise_descriptor_limit();
        let files = Files::load(&config)?;
        let cluster = connect(&config)?;
        let [mut accepting, mut serving, mut background] = [(); 3].map(|()| JoinSet::new());
        let ports = Ports::new(&config, &reservations(&config, cluster.as_ref(), &mut background))?;
        let metrics = Arc::new(Metrics::default());
        let label_keys = config.access.iter().flat_map(|rule| rule.labels.keys().cloned());
        let directory = Arc::new(Directory::new(NamePolicy::of(&config)).keeping_labels(label_keys));
        let parts = Parts {
            material: files.keep_current(cluster.as_ref(), &metrics, &mut background),
            tunnels: Registry::new(&config, directory.clone(), metrics.clone()),
            directory,
            peers: Arc::default(),
            leaving: CancellationToken::new(),
            audit: AuditLog::open(&config.audit, metrics.clone())?,
            streams: Arc::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            departures: Departures::default(),
            stand_in: StandIn::new(config.limits.handshake)?,
            config,
            cluster,
            metrics,
        };
        background.spawn(parts.tunnels.clone().follow_directory());
        background.spawn(parts.tunnels.clone().follow_relays(parts.departures.clone()));
        background.spawn(parts.audit.clone().keep_summarizing());
        let (publisher, conditions) = parts.fill_directory(&mut background).unzip();
        let secrets = parts.secrets();
        let certificates = parts.certificates(secrets.as_ref(), &mut background)?;
        let edge_tls =
            Arc::new(EdgeTls::new(parts.material.trust.edges.clone(), parts.material.tunnel_certificate.clone())?);
        let (insiders, gatekeeper) = parts.identities();
        let callers = parts.callers(insiders.clone(), gatekeeper.clone());
        let edges = parts.edges(edge_tls.clone(), Relays::new(insiders, gatekeeper))?;
        let server = callers.clone();
        let gateway = parts.gateway(certificates.clone(), ports.addresses().kubelet.port(), &mut background)?;
        serving
            .spawn(ports.kubelet.clone().keep(move |listener| server.clone().accept_from(listener, gateway.clone())));
        // Only a gateway that edges can reach writes to their Nodes.
        let server = edges.clone();
        let writers = publisher.clone().zip(conditions.clone());
        let takeover = await_takeover(parts.cluster.clone().filter(|_| parts.config.cluster.steered)).boxed().shared();
        let taken_over = takeover.clone();
        accepting.spawn(ports.tunnel.clone().keep(move |listener| {
            let publishing = OptionFuture::from(
                writers
                    .clone()
                    .map(|(ports, conditions)| join(ports.run(), taken_over.clone().then(|()| conditions.run()))),
            );
            join(server.clone().accept_from(listener), publishing).map(drop)
        }));
        accepting.spawn(release_edges(ports.clone(), edges.clone()));
        // Stopped with the listeners, so that TunnelLost is not reported during shutdown.
        if let Some(cluster) = &parts.cluster {
            accepting.spawn(report_tunnel_events(cluster.clone(), parts.tunnels.events()));
            accepting.spawn(report_left_out_addresses(cluster.clone(), parts.directory.clone()));
            if parts.config.cluster.steered {
                let port = parts.config.listen.tunnel.port();
                let directory = parts.directory.clone();
                let watching = cloud_stream::watch_for_gaps(cluster.clone(), port, directory, parts.metrics.clone());
                accepting.spawn(takeover.then(|()| watching));
            }
        }

        let addresses = ports.addresses();
        let watched = ports.clone();
        let leaving = parts.leaving.clone();
        let status = Arc::new(Admin {
            directory: parts.directory.clone(),
            tunnels: parts.tunnels.clone(),
            certificates: certificates.clone(),
            streams: parts.streams.clone(),
            relays: parts.relays(&mut background),
            server: callers,
            trust: parts.material.trust.clone(),
            metrics: parts.metrics.clone(),
            deadline: parts.config.limits.request_head,
            own_certificate: Box::new(move || edge_tls.certificate()),
            listening: Box::new(move || Listening {
                is_leaving: leaving.is_cancelled(),
                obstacle: watched.obstacle(),
                is_left_to_cloudcore: watched.are_left_to_cloudcore(),
                kubelet_port: publisher.as_ref().map_or(Some(addresses.kubelet.port()), |writer| writer.kubelet_port()),
            }),
        });
        let admin = status.clone();
        let health = status.clone();
        background.spawn(ports.admin.keep(move |listener| admin.clone().serve_admin(listener)));
        background.spawn(ports.health.keep(move |listener| health.clone().serve_health(listener)));
        if let Some(path) = probe_socket {
            background.spawn(answer_probes(path, move || status.unready())?);
        }
        let Listen { kubelet, tunnel, admin, health } = &addresses;
        info!(%kubelet, %tunnel, %admin, %health, version = env!("CARGO_PKG_VERSION"), "listening");
        Ok(Self { addresses, parts, edges, certificates, secrets, conditions, accepting, serving, background })
    }

    /// Serves until `shutdown`, and then drains.
    pub(crate) async fn run_until(mut self, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let ran = tokio::select! {
            () = shutdown => Ok(()),
            // These tasks never end. Running on without one would be a silent outage.
            Some(ended) = self.background.join_next() => Err(anyhow!("a background task ended: {ended:?}")),
            Some(ended) = self.accepting.join_next() => Err(anyhow!("a listener ended: {ended:?}")),
            Some(ended) = self.serving.join_next() => Err(anyhow!("the kubelet listener ended: {ended:?}")),
        };
        self.parts.leaving.cancel();
        self.accepting.shutdown().await;
        // The next gateway gets the newest certificates before it gets their tunnels.
        OptionFuture::from(self.secrets.as_ref().map(|secrets| secrets.flush(&self.certificates))).await;
        drain::drain(&self.parts, &self.edges, &mut self.serving).await;
        OptionFuture::from(self.conditions.as_deref().map(Conditions::leave)).await;
        tokio::task::block_in_place(|| self.parts.audit.flush());
        self.background.shutdown().await;
        info!("stopped");
        ran
    }
}

/// Connects to the cluster, unless the settings list the nodes themselves.
pub(crate) fn connect(config: &Config) -> anyhow::Result<Option<Cluster>> {
    if config.nodes.is_some() {
        return Ok(None);
    }
    let cluster = Cluster::connect(config.kubeconfig.as_deref(), &config.cluster.namespace)
        .map(|cluster| cluster.with_cloudcore_in(config.cluster.cloudcore_namespace.clone()));
    match config.kubeconfig {
        Some(_) => cluster.map(Some),
        None => cluster
            .map(Some)
            .context("no cluster to serve (set `kubeconfig`, or list `nodes:`, in the file given to --config)"),
    }
}

/// Until the takeover it is no fault that cloudStream answers, or that a node has no tunnel here.
async fn await_takeover(cluster: Option<Cluster>) {
    OptionFuture::from(cluster.as_ref().map(|cluster| Record::wait_for(cluster, |record| record.taken_over))).await;
}

fn reservations(
    config: &Config,
    cluster: Option<&Cluster>,
    background: &mut JoinSet<()>,
) -> watch::Receiver<reservations::Reservations> {
    let (sender, receiver) = watch::channel(None);
    let own_ports = [config.listen.kubelet.port(), config.listen.tunnel.port()];
    // A steered gateway has an address of its own, where it cannot take a port from cloudcore.
    match (&config.cluster.cloudcore_config_file, cluster.filter(|_| !config.cluster.steered)) {
        (Some(path), _) => drop(background.spawn(reservations::follow_file(path.clone(), sender))),
        (None, Some(cluster)) => {
            drop(background.spawn(reservations::follow_config_map(cluster.clone(), own_ports, sender)))
        }
        (None, None) => drop(sender.send_replace(Some([].into()))),
    }
    receiver
}

/// While cloudStream is on, closes tunnels so that their edges redial and reach it.
async fn release_edges(ports: Ports, edges: Arc<TunnelServer>) {
    loop {
        sleep(RELEASE_EVERY).await;
        if ports.are_left_to_cloudcore() {
            edges.end_idle_tunnels("the gateway has left its ports to cloudStream");
        }
    }
}
