//! Carries out what `holding::decide` says about each Node, and gives this gateway's port to those that have none.
//!
//! kube's Controller is not used for the queue. It would keep a second copy of every Node, and most writes here
//! are caused by a tunnel and not by a change to an object.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, info, warn};

use super::endpoint::{Endpoint, Facts};
use super::neighbours::Neighbourhood;
use super::write::NodeWrite;
use crate::config;
use crate::kube::{Backoff, Cluster};
use crate::local::is_local_address;
use crate::nodes::holding::{Change, Memory, Step};
use crate::nodes::{Directory, Node, TunnelCondition};
use crate::telemetry::{Metrics, Throttle, warn_throttled};
use crate::tunnel::{Router, Session, TunnelEnd};
use crate::wire::NodeName;

pub(crate) const NO_PORT: &str = "the tunnelport record names no address of this host, so no kubelet port leads here. \
    If cloudcore runs on this host, restart it, which writes the entry again. Otherwise set cluster.kubeletPort and \
    cluster.advertiseAddress";

const CONCURRENT_WRITES: usize = 16;
/// Even a write that succeeds is followed by a pause, so that an edge that keeps resetting its port costs little.
const WRITES: Backoff = Backoff { first: Duration::from_millis(250), factor: 2.0, longest: Duration::from_secs(4) };
/// How long the watch gets to show a newer Node, after a write or a conflict.
const ECHO_WAIT: Duration = Duration::from_secs(10);
/// The wait before writing a Node that has no tunnel here, so that a replica that has one can write first.
const ADOPTION_DELAY: Duration = Duration::from_secs(3);

/// Keeps Nodes' kubelet ports and holder annotations right.
pub(crate) struct Publisher {
    cluster: Cluster,
    directory: Arc<Directory>,
    router: Arc<Router>,
    settings: config::Cluster,
    shared_ports: Option<RangeInclusive<u16>>,
    endpoint: Mutex<Option<Endpoint>>,
    turns: Semaphore,
    warnings: Throttle,
    metrics: Arc<Metrics>,
}

/// One node that needs steps, and the tunnel that `memory` is about.
struct Case {
    name: NodeName,
    session: Option<Arc<Session>>,
    memory: Memory,
    opened: Instant,
}

enum Task {
    Step(Step),
    Write(Arc<Node>, NodeWrite),
}

impl Publisher {
    /// Makes the publisher.
    pub(crate) fn new(
        cluster: &Cluster,
        config: &config::Config,
        directory: Arc<Directory>,
        router: Arc<Router>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cluster: cluster.clone(),
            directory,
            router,
            settings: config.cluster.clone(),
            shared_ports: config.shared_address_ports(),
            endpoint: Mutex::default(),
            turns: Semaphore::new(CONCURRENT_WRITES),
            warnings: Throttle::default(),
            metrics,
        })
    }

    /// Follows the tunnels and the Nodes for ever, and writes what is wrong.
    pub(crate) async fn run(self: Arc<Self>) {
        self.directory.completed().await;
        let mut changes = self.directory.changes();
        let mut tunnel_changes = self.router.registry.changes();
        let mut replicas = self.directory.replicas();
        replicas.mark_changed();
        let mut busy = HashSet::new();
        let mut tasks = JoinSet::new();
        loop {
            let candidates = tokio::select! {
                Ok(()) = replicas.changed() => {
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
                let mut case = Case { name, session: None, memory: Memory::default(), opened: Instant::now() };
                if !busy.contains(&case.name) && self.next_task(&mut case).is_some() {
                    busy.insert(case.name.clone());
                    tasks.spawn(self.clone().settle(case));
                }
            }
        }
    }

    /// Returns the kubelet port that leads to this gateway right now.
    pub(crate) fn kubelet_port(&self) -> Option<u16> {
        self.current_endpoint().map(|endpoint| endpoint.port)
    }

    fn current_endpoint(&self) -> Option<Endpoint> {
        Facts { settings: &self.settings, replicas: &self.directory.replicas().borrow() }.endpoint(is_local_address)
    }

    /// If this gateway's entry disappears, the last port stays in use, because the DNAT rule may still exist.
    fn find_endpoint(&self) {
        let Some(mut endpoint) = self.current_endpoint() else { return warn!("{NO_PORT}") };
        let mut known = self.endpoint.lock();
        endpoint.address = endpoint.address.or(known.and_then(|known| known.address));
        self.router.set_own_address(endpoint.address);
        if known.replace(endpoint).is_none_or(|previous| previous.port != endpoint.port) {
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

    fn next_task(&self, case: &mut Case) -> Option<Task> {
        let endpoint = (*self.endpoint.lock())?;
        let node = self.directory.node(case.name.as_str())?;
        let tunnel = self.router.registry.session(&case.name);
        let session = tunnel.as_ref().ok();
        if session.map(Arc::as_ptr) != case.session.as_ref().map(Arc::as_ptr) {
            (case.session, case.memory) = (session.cloned(), Memory::default());
        }
        let shared_port = session.and_then(|_| self.port_among_neighbours(&node));
        let is_outdated = endpoint.is_missing_from(&node, shared_port);
        let verdict = self.router.verdict(&node, tunnel.as_ref(), &mut case.memory, |it| it.is_outdated = is_outdated);
        let write = match verdict.step {
            Step::Write(change) => {
                let holder = Some(change.applied_to(node.holder, endpoint.address, shared_port));
                let is_claim = change == Change::Claim;
                let kept = node.condition.clone().filter(|_| node.is_said_connected());
                let condition = kept.unwrap_or_else(|| TunnelCondition::connected(SystemTime::now()));
                NodeWrite {
                    holder,
                    port: is_claim.then(|| shared_port.unwrap_or(endpoint.port)),
                    condition: (is_claim && node.lacks_connected_condition()).then_some(condition),
                }
            }
            Step::Nothing if session.is_none() => {
                let replicas = self.directory.replicas();
                let port = Facts { settings: &self.settings, replicas: &replicas.borrow() }.adopt(&node, endpoint)?;
                if case.opened.elapsed() < ADOPTION_DELAY {
                    return Some(Task::Step(Step::Wait(case.opened + ADOPTION_DELAY)));
                }
                NodeWrite { port: Some(port), ..NodeWrite::default() }
            }
            Step::Nothing => return None,
            step => return Some(Task::Step(step)),
        };
        Some(Task::Write(node, write))
    }

    fn port_among_neighbours(&self, node: &Node) -> Option<u16> {
        let range = self.shared_ports.as_ref()?;
        let port = Neighbourhood::of(node, &self.directory)?.shared_port(range);
        if port.is_none() && self.warnings.allow() {
            warn!(node = %node.name, "more nodes share its address than sharedAddressPorts has ports; widen the range");
        }
        port
    }

    /// Takes steps until the node needs none.
    async fn settle(self: Arc<Self>, mut case: Case) -> NodeName {
        let mut failures = 0;
        loop {
            let news = self.router.news(&case.name);
            let Some(task) = self.next_task(&mut case) else { return case.name };
            match (task, &case.session) {
                (Task::Write(..), _) => {
                    failures = if Box::pin(self.write(&mut case)).await.is_some() { 0 } else { failures + 1 };
                    sleep(WRITES.pause(failures)).await;
                }
                (Task::Step(Step::Wait(until)), _) => drop(timeout_at(until, news).await),
                (Task::Step(Step::Ping), Some(session)) => case.memory.pinged(session.pings_back().await),
                (Task::Step(Step::GiveUp), Some(session)) => drop(session.end(TunnelEnd::Moved)),
                (Task::Step(Step::Report(holder)), Some(session)) => {
                    self.router.registry.record_rival(session, holder);
                    case.memory.reported(Instant::now());
                }
                (Task::Step(_), _) => return case.name,
            }
        }
    }

    /// Decides again after waiting for a turn, since that wait can be long. `None` if the API server failed.
    async fn write(&self, case: &mut Case) -> Option<()> {
        let turn = self.turns.acquire().await;
        let Some(Task::Write(node, write)) = self.next_task(case) else { return Some(()) };
        let written = write.send(&self.cluster, &node, &self.metrics).await;
        drop(turn);
        case.memory.wrote(write.holder.filter(|_| written.is_ok()));
        match written {
            Ok(()) => debug!(node = %node.name, "wrote {write:?}"),
            Err(error) if error.is_conflict() => {}
            Err(error) => {
                warn_throttled!(self.warnings, node = %node.name, "cannot write its kubelet port: {error}");
                return None;
            }
        }
        let deadline = Instant::now() + ECHO_WAIT;
        let is_unchanged = || self.directory.node(node.name.as_str()).is_some_and(|seen| seen.version == node.version);
        while is_unchanged() && Instant::now() < deadline {
            sleep(WRITES.first / 2).await;
        }
        Some(())
    }
}
