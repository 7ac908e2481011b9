//! Writes this gateway's kubelet port, and the condition, on the Nodes whose tunnels it holds.
//!
//! kube's Controller is not used for the queue. It would keep a second copy of every Node, and most writes here
//! are caused by a tunnel and not by a change to an object.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::decide::{Endpoint, Facts, Write, claim, rival};
use super::neighbours::Neighbourhood;
use super::write::as_entry;
use crate::config;
use crate::kube::{ApiError, Backoff, Cluster, call};
use crate::net::{Recent, is_local_address};
use crate::nodes::{Directory, HOLDER_ANNOTATION, Holder, Node, TunnelCondition};
use crate::telemetry::{Metrics, Throttle, warn_throttled};
use crate::tunnel::Registry;
use crate::watches::TunnelPorts;
use crate::wire::NodeName;

pub(crate) const NO_PORT: &str = "the tunnelport record names no address of this host, so no kubelet port leads here. \
    If cloudcore runs on this host, restart it, which writes the entry again. Otherwise set cluster.kubeletPort and \
    cluster.advertiseAddress";

const CONCURRENT_WRITES: usize = 16;
/// Even a write that succeeds is followed by a pause, so that an edge that keeps resetting its port costs little.
const WRITES: Backoff = Backoff { first: Duration::from_millis(500), factor: 2.0, longest: Duration::from_secs(8) };
/// How long the watch gets to show our write before it is repeated.
const ECHO_WAIT: Duration = Duration::from_secs(10);
/// Two replicas with a live tunnel each take a Node from one another no more often than this.
const CONTEST_SPACING: Duration = Duration::from_mins(1);

/// The wait before writing a Node that has no tunnel here, so that a replica that has one can write first.
const ADOPTION_DELAY: Duration = Duration::from_secs(3);

/// Keeps Nodes' kubelet ports and holder annotations right.
pub(crate) struct Publisher {
    api: Api<core::Node>,
    directory: Arc<Directory>,
    tunnels: Arc<Registry>,
    record: watch::Receiver<TunnelPorts>,
    settings: config::Cluster,
    shared_ports: Option<RangeInclusive<u16>>,
    endpoint: Mutex<Option<Endpoint>>,
    /// The sessions, each known by its node and its start, that lately took their Node from another replica.
    contests: Recent<(NodeName, SystemTime)>,
    turns: Semaphore,
    warnings: Throttle,
    metrics: Arc<Metrics>,
}

impl Publisher {
    /// Makes the publisher. `record` gives the gateways and their ports.
    pub(crate) fn new(
        cluster: &Cluster,
        config: &config::Config,
        directory: Arc<Directory>,
        tunnels: Arc<Registry>,
        record: watch::Receiver<TunnelPorts>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            api: cluster.all(),
            directory,
            tunnels,
            record,
            settings: config.cluster.clone(),
            shared_ports: config.shared_address_ports(),
            endpoint: Mutex::default(),
            contests: Recent::new(CONTEST_SPACING),
            turns: Semaphore::new(CONCURRENT_WRITES),
            warnings: Throttle::default(),
            metrics,
        })
    }

    /// Follows the tunnels and the Nodes for ever, and writes what is wrong.
    pub(crate) async fn run(self: Arc<Self>) {
        self.directory.completed().await;
        let mut changes = self.directory.changes();
        let mut tunnel_changes = self.tunnels.changes();
        let mut record = self.record.clone();
        record.mark_changed();
        let mut busy = HashSet::new();
        let mut tasks = JoinSet::new();
        loop {
            let candidates = tokio::select! {
                Ok(()) = record.changed() => {
                    self.find_endpoint();
                    self.directory.names()
                }
                changed = changes.next() => changed.iter().flat_map(|name| self.with_clashing(name)).collect(),
                changed = tunnel_changes.next() => changed.into_iter().collect(),
                Some(Ok(name)) = tasks.join_next() => {
                    busy.remove(&name);
                    vec![name]
                }
            };
            for name in candidates {
                if !busy.contains(&name) && self.due(&name).is_some() {
                    busy.insert(name.clone());
                    tasks.spawn(self.clone().reconcile(name));
                }
            }
        }
    }

    /// Returns the kubelet port that leads to this gateway right now.
    pub(crate) fn kubelet_port(&self) -> Option<u16> {
        self.current_endpoint().map(|endpoint| endpoint.port)
    }

    fn current_endpoint(&self) -> Option<Endpoint> {
        Facts { settings: &self.settings, record: &self.record.borrow().clone() }.endpoint(is_local_address)
    }

    /// If this gateway's entry disappears, the last port stays in use, because the DNAT rule may still exist.
    fn find_endpoint(&self) {
        let Some(endpoint) = self.current_endpoint() else { return warn!("{NO_PORT}") };
        if self.endpoint.lock().replace(endpoint).is_none_or(|previous| previous.port != endpoint.port) {
            info!("nodes whose tunnels are here get the kubelet port {}", endpoint.port);
        }
    }

    /// The node, and any other at the same address that has the same shared port.
    fn with_clashing(&self, name: &NodeName) -> Vec<NodeName> {
        let clashing = || {
            let node = self.directory.node(name.as_str())?;
            let port =
                node.kubelet_port.filter(|port| self.shared_ports.as_ref().is_some_and(|it| it.contains(port)))?;
            Some(Neighbourhood::of(&node, &self.directory)?.on(port))
        };
        clashing().iter().flatten().map(|other| other.name.clone()).chain([name.clone()]).collect()
    }

    fn due(&self, name: &NodeName) -> Option<(Arc<Node>, Write)> {
        let endpoint = (*self.endpoint.lock())?;
        let node = self.directory.node(name.as_str())?;
        let write = match self.tunnels.session(name) {
            Ok(_) => claim(&node, endpoint, self.port_among_neighbours(&node)),
            Err(_) => Facts { settings: &self.settings, record: &self.record.borrow() }.adopt(&node, endpoint),
        };
        Some((node, write?))
    }

    fn port_among_neighbours(&self, node: &Node) -> Option<u16> {
        let range = self.shared_ports.as_ref()?;
        let port = Neighbourhood::of(node, &self.directory)?.shared_port(range);
        if port.is_none() && self.warnings.allow() {
            warn!(node = %node.name, "more nodes share its address than sharedAddressPorts has ports; widen the range");
        }
        port
    }

    async fn reconcile(self: Arc<Self>, name: NodeName) -> NodeName {
        let mut failures = 0;
        let adoptable_at = Instant::now() + ADOPTION_DELAY;
        while let Some((node, write)) = self.due(&name) {
            let may_write = match write.holder {
                Some(holder) => self.may_take(&node, holder, write.port).await,
                None => Instant::now() >= adoptable_at,
            };
            if may_write {
                failures = if Box::pin(self.write(&name, write)).await.is_ok() { 0 } else { failures + 1 };
            }
            sleep(WRITES.pause(failures)).await;
        }
        name
    }

    /// When an edge moves to another replica, or back to cloudStream after a trial, its old session can linger here
    /// until it times out. So a Node is taken from either only for a session that answers.
    async fn may_take(&self, node: &Node, ours: Holder, port: u16) -> bool {
        let rival = rival(node, ours);
        if rival.is_none() && (!self.settings.steered || node.kubelet_port == Some(port)) {
            return true;
        }
        let Ok(session) = self.tunnels.session(&node.name) else { return false };
        if !session.answers().await {
            return false;
        }
        let Some(rival) = rival.filter(|rival| self.record.borrow().contains_key(rival)) else { return true };
        let contest = (node.name.clone(), session.since);
        if self.contests.age(&contest).is_some() {
            self.tunnels.record_rival(&node.name, rival);
            return false;
        }
        self.contests.note(contest);
        true
    }

    /// Checks again that such a write is due after waiting for a turn, since that wait can be long.
    async fn write(&self, name: &NodeName, planned: Write) -> Result<(), ApiError> {
        let turn = self.turns.acquire().await;
        let due = self.due(name).filter(|(_, write)| write.holder.is_some() == planned.holder.is_some());
        let Some((node, Write { port, holder })) = due else { return Ok(()) };
        let annotations: HashMap<_, _> = holder.iter().map(|holder| (HOLDER_ANNOTATION, holder.encode())).collect();
        let mut status = serde_json::Map::new();
        status.insert("daemonEndpoints".into(), json!({ "kubeletEndpoint": { "Port": port } }));
        if holder.is_some() && node.keeps_conditions() && !node.is_said_connected() {
            status.insert("conditions".into(), json!([as_entry(&TunnelCondition::connected(SystemTime::now()))]));
        }
        let patch = Patch::Strategic(json!({ "metadata": { "annotations": annotations }, "status": status }));
        let written = call(self.api.patch_status(name.as_str(), &PatchParams::default(), &patch)).await.map(drop);
        drop(turn);
        Metrics::count_result(&self.metrics.node_writes, &written);
        written
            .inspect_err(|it| warn_throttled!(self.warnings, node = %name, "cannot write its kubelet port: {it}"))?;
        debug!(node = %name, "wrote the kubelet port {port}");
        let deadline = Instant::now() + ECHO_WAIT;
        let is_unchanged = || self.directory.node(name.as_str()).is_some_and(|seen| Arc::ptr_eq(&seen, &node));
        while is_unchanged() && Instant::now() < deadline {
            sleep(WRITES.first / 5).await;
        }
        Ok(())
    }
}
