//! Writes this gateway's kubelet port on the Nodes whose tunnels it holds.
//!
//! A Node without a tunnel is written only if its port leads to no gateway at all. Otherwise kubectl would time
//! out on it instead of hearing why it is unreachable.
//!
//! kube's Controller is not used for the queue. It would keep a second copy of every Node, and most writes here
//! are caused by a tunnel and not by a change to an object.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet, VecDeque};
use std::net::IpAddr;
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

use super::holder::Neighbourhood;
use super::{Directory, HOLDER_ANNOTATION, Holder, Node, TunnelPorts, Tunnels};
use crate::config;
use crate::kube::{Cluster, call};
use crate::net::is_local_address;
use crate::telemetry::{Metrics, Throttle};
use crate::wire::NodeName;

pub(crate) const NO_PORT: &str = "the tunnelport record names no address of this host, so no kubelet port leads here. \
    If cloudcore runs on this host, restart it, which writes the entry again. Otherwise set cluster.kubeletPort and \
    cluster.advertiseAddress";

const CONCURRENT_WRITES: usize = 16;
/// The least time between two writes to one Node, so that an edge that keeps resetting its port costs little.
const WRITE_SPACING: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// How long the watch gets to show our write before it is repeated.
const ECHO_WAIT: Duration = Duration::from_secs(10);
/// Two replicas with a live tunnel each take a Node from one another no more often than this.
const CONTEST_SPACING: Duration = Duration::from_mins(1);

/// The wait before writing a Node that has no tunnel here, so that a replica that has one can write first.
const ADOPTION_DELAY: Duration = Duration::from_secs(3);

/// Where the DNAT, or a relay, finds this gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Place {
    port: u16,
    address: Option<IpAddr>,
}

struct Write {
    node: Arc<Node>,
    port: u16,
    /// When the node's tunnel was opened, and the annotation that claims it. `None` without a tunnel here.
    claim: Option<(SystemTime, Holder)>,
}

/// The sessions, each known by its node and its start, that lately took their Node from another replica.
#[derive(Default)]
struct Contests {
    sessions: HashSet<(NodeName, SystemTime)>,
    oldest_first: VecDeque<(Instant, (NodeName, SystemTime))>,
}

impl Contests {
    /// Says no to a session that has entered within `CONTEST_SPACING`.
    fn enter(&mut self, session: (NodeName, SystemTime)) -> bool {
        while let Some((_, over)) = self.oldest_first.pop_front_if(|(when, _)| when.elapsed() >= CONTEST_SPACING) {
            self.sessions.remove(&over);
        }
        let is_first = self.sessions.insert(session.clone());
        self.oldest_first.extend(is_first.then(|| (Instant::now(), session)));
        is_first
    }
}

pub(crate) struct Publisher<T> {
    api: Api<core::Node>,
    directory: Arc<Directory>,
    tunnels: Arc<T>,
    record: watch::Receiver<TunnelPorts>,
    settings: config::Cluster,
    shared_ports: Option<RangeInclusive<u16>>,
    place: Mutex<Option<Place>>,
    contests: Mutex<Contests>,
    turns: Semaphore,
    warnings: Throttle,
    metrics: Arc<Metrics>,
}

impl<T: Tunnels> Publisher<T> {
    pub(crate) fn new(
        cluster: &Cluster,
        config: &config::Config,
        directory: Arc<Directory>,
        tunnels: Arc<T>,
        record: watch::Receiver<TunnelPorts>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            api: Api::all(cluster.client.clone()),
            directory,
            tunnels,
            record,
            settings: config.cluster.clone(),
            shared_ports: config.shared_address_ports.clone().map(|range| range.0),
            place: Mutex::default(),
            contests: Mutex::default(),
            turns: Semaphore::new(CONCURRENT_WRITES),
            warnings: Throttle::default(),
            metrics,
        })
    }

    pub(crate) async fn run(self: Arc<Self>) {
        self.directory.completed().await;
        let (mut changes, mut tunnel_changes, mut record) =
            (self.directory.changes(), self.tunnels.changes(), self.record.clone());
        record.mark_changed();
        let (mut busy, mut tasks) = (HashSet::new(), JoinSet::new());
        loop {
            let candidates = tokio::select! {
                Ok(()) = record.changed() => {
                    self.find_place();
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

    /// The kubelet port that leads to this gateway right now.
    pub(crate) fn kubelet_port(&self) -> Option<u16> {
        self.current_place().map(|place| place.port)
    }

    fn current_place(&self) -> Option<Place> {
        let record = self.record.borrow().clone();
        let own = match self.settings.advertise_address {
            Some(address) => record.get_key_value(&address),
            // cloudcore's newest entry has the highest port. Of a dual-stack pod's two addresses, IPv4 comes first.
            None => record.iter().filter(|(ip, _)| is_local_address(**ip)).min_by_key(|(_, port)| Reverse(**port)),
        };
        let port = (self.settings.kubelet_port.map(config::Port::get))
            .or(self.settings.gateway_service.as_ref().map(|_| config::EDGED_PORT))
            .or(own.map(|(_, port)| *port))?;
        Some(Place { port, address: self.settings.advertise_address.or(own.map(|(ip, _)| *ip)) })
    }

    /// If this gateway's entry disappears, the last port stays in use, because the DNAT rule may still exist.
    fn find_place(&self) {
        let Some(place) = self.current_place() else { return warn!("{NO_PORT}") };
        if self.place.lock().replace(place).is_none_or(|previous| previous.port != place.port) {
            info!("nodes whose tunnels are here get the kubelet port {}", place.port);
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

    fn due(&self, name: &NodeName) -> Option<Write> {
        let (place, node) = ((*self.place.lock())?, self.directory.node(name.as_str())?);
        let Some(opened_at) = self.tunnels.opened_at(name) else {
            return self.leads_nowhere(&node, place).then_some(Write { node, port: place.port, claim: None });
        };
        let holder = Holder::new(place.address, self.port_among_neighbours(&node));
        let port = holder.shared_port.unwrap_or(place.port);
        let is_current = node.kubelet_port == Some(port) && Holder::of(&node).as_ref() == Some(&holder);
        (!is_current).then_some(Write { node, port, claim: Some((opened_at, holder)) })
    }

    /// Whether the Node has edged's own port, or that of a gateway that is gone. Other ports are left alone,
    /// because an administrator may have set them.
    fn leads_nowhere(&self, node: &Node, place: Place) -> bool {
        let port = node.kubelet_port.unwrap_or_default();
        let record = self.record.borrow();
        let is_gone = |holder: Holder| {
            self.settings.kubelet_port.is_none()
                && holder.shared_port != Some(port)
                && holder.address.is_some_and(|address| record.get(&address) != Some(&port))
        };
        port != place.port
            && !record.values().any(|recorded| *recorded == port)
            && ([0, config::EDGED_PORT].contains(&port) || Holder::of(node).is_some_and(is_gone))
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
        let mut pause = WRITE_SPACING;
        let adoptable_at = Instant::now() + ADOPTION_DELAY;
        while let Some(write) = self.due(&name) {
            let may_write = match &write.claim {
                Some((opened_at, holder)) => self.may_take(&write.node, *opened_at, holder).await,
                None => Instant::now() >= adoptable_at,
            };
            if may_write {
                pause = match Box::pin(self.write(&name, write.claim.is_some())).await {
                    true => WRITE_SPACING,
                    false => (pause * 2).min(MAX_BACKOFF),
                };
            }
            sleep(pause).await;
        }
        name
    }

    /// When an edge moves to another replica, its old session lingers here until it times out.
    /// So a Node is taken from another replica only for a session that answers.
    async fn may_take(&self, node: &Node, opened_at: SystemTime, ours: &Holder) -> bool {
        let rival = Holder::of(node).and_then(|holder| holder.address).filter(|other| Some(*other) != ours.address);
        let Some(rival) = rival else { return true };
        if !self.tunnels.answers(&node.name).await {
            return false;
        }
        if !self.record.borrow().contains_key(&rival) || self.contests.lock().enter((node.name.clone(), opened_at)) {
            return true;
        }
        if self.warnings.allow() {
            warn!(node = %node.name, "the gateway at {rival} claims this node too; do two machines share its hostname?");
        }
        false
    }

    /// Checks again that the write is due after waiting for a permit, since that wait can be long.
    async fn write(&self, name: &NodeName, has_tunnel: bool) -> bool {
        let turn = self.turns.acquire().await;
        let Some(Write { node, port, claim }) = self.due(name).filter(|write| write.claim.is_some() == has_tunnel)
        else {
            return true;
        };
        let annotations: HashMap<_, _> =
            claim.map(|(_, holder)| (HOLDER_ANNOTATION, holder.encode())).into_iter().collect();
        let patch = json!({
            "metadata": { "annotations": annotations },
            "status": { "daemonEndpoints": { "kubeletEndpoint": { "Port": port } } },
        });
        let written =
            call(self.api.patch_status(name.as_str(), &PatchParams::default(), &Patch::Merge(patch))).await.map(drop);
        drop(turn);
        Metrics::count_result(&self.metrics.node_writes, written.is_ok());
        match &written {
            Ok(()) => debug!(node = %name, "wrote the kubelet port {port}"),
            Err(error) if self.warnings.allow() => warn!(node = %name, "cannot write its kubelet port: {error}"),
            Err(_) => {}
        }
        let deadline = Instant::now() + ECHO_WAIT;
        let is_unchanged = || self.directory.node(name.as_str()).is_some_and(|seen| Arc::ptr_eq(&seen, &node));
        while written.is_ok() && is_unchanged() && Instant::now() < deadline {
            sleep(WRITE_SPACING / 5).await;
        }
        written.is_ok()
    }
}
