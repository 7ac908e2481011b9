//! Builds the gateway's parts from its settings.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::duty::Duty;
use super::edge_tls::EdgeTls;
use super::material::{Files, Material};
use super::rules;
use crate::admin::{Admin, Listening};
use crate::auth::{Gatekeeper, Insiders, Reviewer};
use crate::config::{self, Config, Port};
use crate::https::{self, HttpsServer, OpenStreams, StandIn};
use crate::kube::Cluster;
use crate::kubelet::{AccessRules, Edged, Gateway, Locator};
use crate::net::{HandshakeLimiter, PendingConnections, Slots};
use crate::nodes::{Directory, NamePolicy, Node};
use crate::pki::{self, Authority, CertificateCache, CsrIssuer, Folder, Live, SecretStore, Store, Subject};
use crate::pods::{PodTable, Pods};
use crate::publish::{BreakStore, Conditions, Publisher};
use crate::reach::Reach;
use crate::telemetry::{AuditLog, Metrics, Throttle};
use crate::tls::{OUTSIDER_NAMES, self_signed};
use crate::tunnel::{self, Departures, Registry, Router, SpoolSpace, TunnelChange, TunnelServer};
use crate::watches::{Relays, feed_directory, feed_labelled_pods};

/// A client sends its ClientHello right behind its connection, however long the round trip is.
const HELLO_GRACE: Duration = Duration::from_millis(250);

pub(super) struct Parts {
    pub config: Config,
    pub cluster: Option<Cluster>,
    pub material: Material,
    pub directory: Arc<Directory>,
    pub tunnels: Arc<Registry>,
    pub router: Arc<Router>,
    pub rules: Arc<AccessRules>,
    /// `None` without the chart.
    pub breaks: Option<Arc<BreakStore>>,
    pub metrics: Arc<Metrics>,
    pub audit: Arc<AuditLog>,
    pub streams: Arc<OpenStreams>,
    pub tasks: TaskTracker,
    pub leaving: CancellationToken,
    pub draining: CancellationToken,
    pub departures: Departures,
    pub stand_in: Arc<StandIn>,
}

/// Fills the directory with the nodes that the settings list.
pub(crate) fn static_nodes(config: &Config, directory: &Directory) {
    for node in config.nodes.iter().flatten() {
        directory.upsert(Node::new(node.name.clone(), node.addresses.iter().map(String::as_str)));
    }
    directory.mark_complete();
}

impl Parts {
    /// Makes what every other part shares.
    pub(super) fn new(
        config: Config,
        cluster: Option<Cluster>,
        files: Files,
        background: &mut JoinSet<()>,
    ) -> anyhow::Result<Self> {
        let metrics = Arc::new(Metrics::default());
        let directory = Arc::new(Directory::new(NamePolicy::of(&config)));
        let tunnels = Registry::new(metrics.clone());
        let first_rules = config.cluster.access_config_map.is_none().then(|| config.access.clone());
        let breaks = (cluster.as_ref().zip(config.cluster.gateway_service.clone()))
            .map(|(cluster, service)| BreakStore::new(cluster, service, directory.clone(), tunnels.clone()));
        let parts = Self {
            rules: AccessRules::new(first_rules, config.edge.clone(), directory.clone(), metrics.clone()),
            breaks,
            material: files.keep_current(cluster.as_ref(), &metrics, background),
            router: Router::new(&config, tunnels.clone(), directory.clone()),
            tunnels,
            directory,
            leaving: CancellationToken::new(),
            audit: AuditLog::new(&config.audit, audit_destination(&config.audit)?, metrics.clone())?,
            streams: Arc::default(),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            departures: Departures::default(),
            stand_in: StandIn::new(config.limits.handshake)?,
            config,
            cluster,
            metrics,
        };
        background.spawn(parts.router.clone().follow_changes());
        background.spawn(parts.router.clone().follow_relays(parts.departures.clone()));
        background.spawn(parts.audit.clone().keep_summarizing());
        if let Some(breaks) = &parts.breaks {
            background.spawn(breaks.clone().keep_storing());
        }
        Ok(parts)
    }

    /// Has the access rules follow their ConfigMap, or else the settings `file`.
    pub(super) fn follow_rules(&self, file: Option<PathBuf>, background: &mut JoinSet<()>) {
        let rules = self.rules.clone();
        if let Some((cluster, name)) = self.cluster.clone().zip(self.config.cluster.access_config_map.clone()) {
            background.spawn(rules::follow_config_map(cluster, name, rules));
        } else if let Some(file) = file {
            background.spawn(rules::follow_file(file, self.config.access.clone(), rules));
        }
    }

    pub(super) fn fill_directory(&self, background: &mut JoinSet<()>) -> Option<(Arc<Publisher>, Arc<Conditions>)> {
        let Self { config, directory, tunnels, metrics, .. } = self;
        let Some(cluster) = &self.cluster else {
            static_nodes(config, directory);
            return None;
        };
        let service = config.cluster.gateway_service.clone();
        background.spawn(feed_directory(cluster.clone(), service, directory.clone(), Vec::new()));
        let conditions = Arc::new(Conditions {
            cluster: cluster.clone(),
            directory: directory.clone(),
            tunnels: tunnels.clone(),
            settings: config.cluster.clone(),
            metrics: metrics.clone(),
        });
        Some((Publisher::new(cluster, config, directory.clone(), self.router.clone(), metrics.clone()), conditions))
    }

    pub(super) fn edge_tls(&self) -> anyhow::Result<Arc<EdgeTls>> {
        EdgeTls::new(self.material.trust.edges.clone(), self.material.tunnel_certificate.clone()).map(Arc::new)
    }

    pub(super) fn admin(
        &self,
        certificates: Arc<CertificateCache>,
        server: Arc<HttpsServer>,
        edge_tls: Arc<EdgeTls>,
        listening: impl Fn() -> Listening + Send + Sync + 'static,
        background: &mut JoinSet<()>,
    ) -> Arc<Admin> {
        Arc::new(Admin {
            directory: self.directory.clone(),
            tunnels: self.tunnels.clone(),
            router: self.router.clone(),
            certificates,
            streams: self.streams.clone(),
            relays: self.relays(background),
            rules: self.rules.clone(),
            breaks: self.breaks.clone(),
            host_name: rustix::system::uname().nodename().to_string_lossy().into(),
            server,
            trust: self.material.trust.clone(),
            metrics: self.metrics.clone(),
            deadline: self.config.limits.request_head,
            own_certificate: Box::new(move || edge_tls.certificate()),
            listening: Box::new(listening),
        })
    }

    fn relays(&self, background: &mut JoinSet<()>) -> Arc<Relays> {
        let relays = Arc::new(Relays::default());
        if let Some((cluster, service)) = self.cluster.clone().zip(self.config.cluster.gateway_service.as_ref()) {
            background.spawn(relays.clone().follow(cluster, format!("{service}-host-relay")));
        }
        relays
    }

    /// Returns the Secrets for certificates, if the settings call for them.
    pub(super) fn secrets(&self) -> Option<Arc<SecretStore>> {
        let count = self.config.certificates.secrets;
        let cluster = self.cluster.clone().filter(|_| count > 0 && self.material.authority.is_none())?;
        let duty = Duty {
            directory: self.directory.clone(),
            tunnels: self.tunnels.clone(),
            advertised: self.config.cluster.advertise_address,
        };
        let is_ours = move |subject: &Subject| duty.is_ours(subject);
        Some(SecretStore::new(cluster, count, self.directory.clone(), is_ours, self.metrics.clone()))
    }

    pub(super) fn certificates(
        &self,
        secrets: Option<&Arc<SecretStore>>,
        background: &mut JoinSet<()>,
    ) -> anyhow::Result<Arc<CertificateCache>> {
        let Self { config, directory, metrics, .. } = self;
        let fleet_limit = config.has_fleet_certificate().then_some(config.limits.fleet_addresses);
        let cache =
            |issuer, store| CertificateCache::new(directory.clone(), issuer, store, fleet_limit, metrics.clone());
        let cache = match &self.material.authority {
            Some(authority) => cache(Authority::issuer(authority.clone(), config.issuer.lifetime()), Store::Nowhere)?,
            None => {
                let cluster = self.cluster.as_ref().context("issuer.kind csr needs a cluster")?;
                let state_dir = config.state_dir();
                let root_ca = Live::new(None);
                let issuer =
                    CsrIssuer::new(cluster, config.issuer.clone(), &state_dir, directory.clone(), root_ca.clone());
                let cache = match secrets {
                    None => cache(Arc::new(issuer), Store::Folder(Folder::open(&state_dir)?))?,
                    Some(secrets) => {
                        let cache = cache(Arc::new(issuer), secrets.store())?;
                        Folder::import(&state_dir)?.into_iter().for_each(|serving| cache.adopt(serving));
                        background.spawn(secrets.clone().follow(cache.clone()));
                        cache
                    }
                };
                background.spawn(pki::follow_root_ca(cluster.clone(), root_ca, metrics.clone()));
                background.spawn(ask_ahead(cache.clone(), directory.clone(), self.tunnels.clone()));
                cache
            }
        };
        background.spawn(cache.clone().maintain());
        Ok(cache)
    }

    /// Returns what decides who a peer is. Both ports share it, and so its caches.
    pub(super) fn identities(&self) -> (Arc<Insiders>, Arc<Gatekeeper>) {
        let config = &self.config;
        let gatekeeper = match &self.cluster {
            Some(cluster) => Gatekeeper::Cluster(Box::new(Reviewer::new(cluster.client.clone(), &config.clients))),
            None => Gatekeeper::Subjects(config.clients.allowed_subjects.iter().cloned().collect()),
        };
        (Arc::new(Insiders::new(&config.clients, self.directory.clone(), self.pods())), Arc::new(gatekeeper))
    }

    pub(super) fn callers(&self, insiders: Arc<Insiders>, gatekeeper: Arc<Gatekeeper>) -> Arc<HttpsServer> {
        let config = &self.config;
        let context = https::Context {
            trust: self.material.trust.clone(),
            gatekeeper,
            insiders,
            stand_in: self.stand_in.clone(),
            limits: config.limits.clone(),
            audit: self.audit.clone(),
            streams: self.streams.clone(),
            metrics: self.metrics.clone(),
            tasks: self.tasks.clone(),
            leaving: self.leaving.clone(),
            draining: self.draining.clone(),
            departures: self.departures.clone(),
            connections: Slots::new(config.limits.connections),
        };
        HttpsServer::new(context, PendingConnections::new(config.limits.unauthenticated_connections, HELLO_GRACE))
    }

    pub(super) fn edges(&self, tls: Arc<EdgeTls>, relays: Arc<tunnel::Relays>) -> anyhow::Result<Arc<TunnelServer>> {
        let limits = self.config.limits.clone();
        let spool = SpoolSpace::new(self.config.spool_dir(), &limits, self.metrics.spool_bytes.clone())?;
        Ok(Arc::new(TunnelServer {
            tls,
            settings: self.config.tunnel.clone(),
            directory: self.directory.clone(),
            registry: self.tunnels.clone(),
            relays,
            context: Arc::new(tunnel::Context {
                limits,
                directory: self.directory.clone(),
                spool,
                metrics: self.metrics.clone(),
                out_of_time: false.into(),
            }),
            pending: PendingConnections::new(self.config.limits.unauthenticated_connections, HELLO_GRACE),
            limiter: HandshakeLimiter::default(),
            untrusted_warnings: Throttle::default(),
            tasks: self.tasks.clone(),
            warnings: Throttle::default(),
        }))
    }

    pub(super) fn gateway(
        &self,
        certificates: Arc<CertificateCache>,
        port: u16,
        background: &mut JoinSet<()>,
    ) -> anyhow::Result<Arc<Gateway>> {
        let Self { config, directory, router, metrics, .. } = self;
        let labelled_pods = Arc::new(PodTable::default());
        if let Some(cluster) = self.cluster.as_ref().filter(|_| config.reach.pods) {
            background.spawn(feed_labelled_pods(cluster.clone(), labelled_pods.clone()));
        }
        let reach = Arc::new(Reach::new(config, directory.clone(), labelled_pods.clone(), router.clone()));
        let locator = Locator {
            directory: directory.clone(),
            shared_ports: config.shared_address_ports(),
            pods: self.pods(),
            labelled_pods,
            listen_port: port,
            published_port: config.cluster.kubelet_port.map(Port::get),
            node_ports: config.reach.node_ports.clone(),
        };
        Ok(Arc::new(Gateway {
            locator,
            certificates,
            for_outsiders: Arc::new(self_signed(&OUTSIDER_NAMES)?),
            stand_in: self.stand_in.clone(),
            settings: config.edge.clone(),
            audit: config.audit.clone(),
            edged: Edged::new(router.clone(), config.limits.clone(), self.pods(), metrics.clone()),
            reach,
            rules: self.rules.clone(),
            streams: self.streams.clone(),
        }))
    }

    fn pods(&self) -> Option<Pods> {
        self.cluster.as_ref().map(|cluster| Pods::new(cluster.client.clone()))
    }
}

/// Opens the file that the settings name, or else standard output.
fn audit_destination(settings: &config::Audit) -> anyhow::Result<Option<Box<dyn Write + Send>>> {
    Ok(match (settings.enabled, &settings.file) {
        (false, _) => None,
        (true, None) => Some(Box::new(std::io::stdout())),
        (true, Some(path)) => Some(Box::new(
            (OpenOptions::new().append(true).create(true).mode(0o600).open(path))
                .with_context(|| format!("cannot open {}; change audit.file", path.display()))?,
        )),
    })
}

/// Signing is slow and rate-limited, so connected nodes get their certificates before first use.
async fn ask_ahead(certificates: Arc<CertificateCache>, directory: Arc<Directory>, tunnels: Arc<Registry>) {
    directory.completed().await;
    let mut events = tunnels.events();
    let mut event = Err(RecvError::Lagged(0));
    loop {
        match event {
            Ok((node, TunnelChange::Connected)) => certificates.ask_ahead(&Subject::Node(node)),
            Ok(_) => {}
            Err(_) => tunnels
                .sessions()
                .iter()
                .for_each(|session| certificates.ask_ahead(&Subject::Node(session.node.clone()))),
        }
        certificates.ask_ahead(&Subject::Fleet);
        event = events.recv().await;
    }
}
