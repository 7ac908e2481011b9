//! Bind, wire, run, drain.

mod cloud_stream;
mod drain;
mod duty;
mod edge_tls;
mod material;
mod parts;
mod ports;
mod reservations;
mod rules;
mod tasks;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context as _;
use futures::FutureExt;
use futures::future::OptionFuture;
pub(crate) use material::Files;
pub(crate) use parts::static_nodes;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::info;

use self::parts::Parts;
use self::ports::Ports;
use self::tasks::{TakenOver, Tasks};
use crate::admin::Listening;
use crate::config::{Config, Listen};
use crate::kube::Cluster;
use crate::net::raise_descriptor_limit;
use crate::pki::{CertificateCache, SecretStore};
use crate::publish::{BreakStore, Conditions, Publisher};
use crate::tunnel::{Relays, TunnelServer};
use crate::watches::takeover::Record;

/// A gateway whose ports are bound, and that is ready to run.
pub(crate) struct App {
    /// As bound, which differs from the settings for port 0.
    pub addresses: Listen,
    parts: Parts,
    edges: Arc<TunnelServer>,
    certificates: Arc<CertificateCache>,
    secrets: Option<Arc<SecretStore>>,
    conditions: Option<Arc<Conditions>>,
    tasks: Tasks,
}

impl App {
    /// Fails on faults that an operator must fix. Temporary faults are retried in the background. The access rules
    /// follow the settings `file`.
    pub(crate) fn start(config: Config, file: Option<PathBuf>, probe_socket: Option<&Path>) -> anyhow::Result<Self> {
        raise_descriptor_limit();
        let files = Files::load(&config)?;
        let cluster = connect(&config)?;
        let mut tasks = Tasks::default();
        let background = &mut tasks.background;
        let ports = Ports::new(&config, &reservations(&config, cluster.as_ref(), background))?;
        let addresses = ports.addresses();

        let parts = Parts::new(config, cluster, files, background)?;
        let (publisher, conditions) = parts.fill_directory(background).unzip();
        parts.follow_rules(file, background);
        let secrets = parts.secrets();
        let certificates = parts.certificates(secrets.as_ref(), background)?;
        let edge_tls = parts.edge_tls()?;
        let (insiders, gatekeeper) = parts.identities();
        let callers = parts.callers(insiders.clone(), gatekeeper.clone());
        let edges = parts.edges(edge_tls.clone(), Relays::new(insiders, gatekeeper, parts.router.clone()))?;
        let gateway = parts.gateway(certificates.clone(), addresses.kubelet.port(), background)?;
        let listening = listening(&parts, &ports, publisher.clone());
        let admin = parts.admin(certificates.clone(), callers.clone(), edge_tls, listening, background);

        let taken_over = await_takeover(&parts);
        tasks.serve_callers(&ports, callers, gateway);
        tasks.serve_edges(&ports, &edges, publisher.zip(conditions.clone()), taken_over.clone());
        tasks.report_faults(&parts, taken_over);
        tasks.serve_admin(&ports, admin, probe_socket)?;
        let Listen { kubelet, tunnel, admin, health } = &addresses;
        info!(%kubelet, %tunnel, %admin, %health, version = env!("CARGO_PKG_VERSION"), "listening");
        Ok(Self { addresses, parts, edges, certificates, secrets, conditions, tasks })
    }

    /// Serves until `shutdown`, and then drains.
    pub(crate) async fn run_until(mut self, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let ran = tokio::select! {
            () = shutdown => Ok(()),
            error = self.tasks.failure() => Err(error),
        };
        self.parts.leaving.cancel();
        self.tasks.accepting.shutdown().await;
        // The next gateway gets the newest certificates before it gets their tunnels.
        OptionFuture::from(self.secrets.as_ref().map(|secrets| secrets.flush(&self.certificates))).await;
        drain::drain(&self.parts, &self.edges, &mut self.tasks.serving).await;
        tokio::join!(
            OptionFuture::from(self.conditions.as_deref().map(Conditions::leave)),
            OptionFuture::from(self.parts.breaks.as_deref().map(BreakStore::flush)),
        );
        tokio::task::block_in_place(|| self.parts.audit.flush());
        self.tasks.background.shutdown().await;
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

/// Returns what tells the admin port whether callers and edges can reach the gateway.
fn listening(
    parts: &Parts,
    ports: &Ports,
    publisher: Option<Arc<Publisher>>,
) -> impl Fn() -> Listening + Send + Sync + 'static {
    let (leaving, ports) = (parts.leaving.clone(), ports.clone());
    move || Listening {
        is_leaving: leaving.is_cancelled(),
        obstacle: ports.obstacle(),
        is_left_to_cloudcore: ports.are_left_to_cloudcore(),
        kubelet_port: publisher.as_ref().map_or(Some(ports.addresses().kubelet.port()), |it| it.kubelet_port()),
    }
}

/// Until the takeover it is no fault that cloudStream answers, or that a node has no tunnel here.
fn await_takeover(parts: &Parts) -> TakenOver {
    let cluster = parts.cluster.clone().filter(|_| parts.config.cluster.steered);
    let waiting = async move {
        if let Some(cluster) = cluster {
            Record::wait_for(&cluster, |record| record.taken_over).await;
        }
    };
    waiting.boxed().shared()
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
