//! Which session holds each node's tunnel, and what became of the last one.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use dashmap::DashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use tracing::{info, warn};

use super::Rejection;
use super::meter::LinkMeter;
use super::redial::Waiting;
use super::{OpenError, Purpose, Session, Stream, is_planned};
use crate::auth::Permit;
use crate::config::Config;
use crate::nodes::Directory;
use crate::nodes::{Changes, Subscription};
use crate::telemetry::{Metrics, rounded, timestamp};
use crate::wire::NodeName;
use crate::wire::opening::Intermediary;
use crate::wire::tunnel::EdgeRequest;

/// A refused edge redials every 2 s; it is reported this often.
const REFUSAL_REPEAT: Duration = Duration::from_mins(1);
const EVENT_BACKLOG: usize = 1024;
const TWO_MACHINES: &str = "Two machines seem to claim this node, as clones of one disk do";
/// What an operator does about two machines that claim one node.
pub(crate) const CLONE_FIX: &str =
    "Give one of them another hostnameOverride, delete its /etc/kubeedge/certs, and join it again";
/// What an operator does about an edge that does not dial.
pub(crate) const NEVER_DIALLED: &str = "Check that the node is up, that modules.edgeStream.enable is true in its \
    edgecore.yaml, that edgeStream.server reaches this gateway's tunnel port, and that the gateway's log does not show \
    its address as an untrusted peer";
const REPLACED: &str = "the edge connected again";

/// What is known of a node that has no tunnel here.
#[derive(Clone, Debug, Default)]
pub(crate) struct Absence {
    pub lost: Option<(SystemTime, Arc<str>)>,
    pub refused: Option<(SystemTime, Arc<str>)>,
    /// What was lately seen at the tunnel port. It names no node, and may not concern this one.
    pub intermediary: Option<Intermediary>,
}

impl Absence {
    /// Says whether the edge has dialled since its tunnel ended, and was refused.
    pub(super) fn is_refused(&self) -> bool {
        self.refused.as_ref().map(|(when, _)| when) > self.lost.as_ref().map(|(when, _)| when)
    }

    /// Returns the refusal, if the edge was still being refused at that time.
    pub(crate) fn refusal_at(&self, time: SystemTime) -> Option<&(SystemTime, Arc<str>)> {
        self.refused.as_ref().filter(|(when, _)| self.is_refused() && *when + REFUSAL_REPEAT * 2 > time)
    }
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when =
            |time: &SystemTime| format!("{} ago, at {}", rounded(time.elapsed().unwrap_or_default()), timestamp(*time));
        match &self.lost {
            Some((time, reason)) => write!(f, "it was last seen {} ({reason}). ", when(time))?,
            None => f.write_str("none was seen since the gateway started. ")?,
        }
        match (&self.refused, self.intermediary) {
            (Some((time, reason)), _) => write!(f, "{}, {reason}", when(time)),
            (None, Some(seen)) => {
                write!(f, "If the node is up, its tunnel may be one that fails at the tunnel port, where {seen}")
            }
            (None, None) => f.write_str(NEVER_DIALLED),
        }
    }
}

/// A node, and what has happened to its tunnel.
pub(crate) type TunnelEvent = (NodeName, TunnelChange);

/// What can happen to a tunnel, with the reason.
#[derive(Clone, Debug)]
pub(crate) enum TunnelChange {
    Connected,
    Lost(Arc<str>),
    Refused(Arc<str>),
    /// A second machine claims the node.
    Contested(Arc<str>),
}

#[derive(Default)]
struct Entry {
    session: Option<Arc<Session>>,
    absence: Absence,
    breaks: u64,
    meter: Arc<LinkMeter>,
}

/// What one gateway has counted for a node since it started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Totals {
    pub breaks: u64,
    pub link_bytes_to_edge: u64,
    pub link_bytes_from_edge: u64,
}

/// The tunnels that this gateway holds, by node.
pub(crate) struct Registry {
    entries: DashMap<NodeName, Entry>,
    events: broadcast::Sender<TunnelEvent>,
    changes: Changes<NodeName>,
    intermediary: Mutex<Option<(Instant, Intermediary)>>,
    pub(super) waiting: Waiting,
    metrics: Arc<Metrics>,
}

impl Registry {
    /// Makes a registry with no tunnel.
    pub(crate) fn new(config: &Config, directory: Arc<Directory>, metrics: Arc<Metrics>) -> Arc<Self> {
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        Arc::new(Self {
            entries: DashMap::new(),
            events,
            changes: Changes::default(),
            intermediary: Mutex::default(),
            waiting: Waiting::new(config, directory),
            metrics,
        })
    }

    /// Opens a stream to the permit's node. There is no other way to open one, and it ends when the permit does.
    pub(crate) fn open(&self, permit: &Permit, request: &EdgeRequest, purpose: &Purpose) -> Result<Stream, OpenError> {
        self.session(permit.node()).map_err(OpenError::Offline)?.open(permit, request, purpose)
    }

    /// Subscribes to the names of the nodes whose tunnels open or end.
    pub(crate) fn changes(&self) -> Subscription<NodeName> {
        self.changes.subscribe()
    }

    /// Subscribes to what happens to tunnels. A subscriber that falls behind misses some.
    pub(crate) fn events(&self) -> broadcast::Receiver<TunnelEvent> {
        self.events.subscribe()
    }

    /// Returns a node's tunnel, or what is known of why it has none.
    pub(crate) fn session(&self, node: &NodeName) -> Result<Arc<Session>, Absence> {
        let entry = self.entries.get(node);
        entry.as_ref().and_then(|entry| entry.session.clone()).ok_or_else(|| {
            let seen = self.intermediary.lock().filter(|(when, _)| when.elapsed() < REFUSAL_REPEAT);
            Absence {
                intermediary: seen.map(|(_, it)| it),
                ..entry.map(|entry| entry.absence.clone()).unwrap_or_default()
            }
        })
    }

    /// Returns the node's counts of breaks and bytes.
    pub(crate) fn totals(&self, node: &NodeName) -> Totals {
        self.entries.get(node).map_or_else(Totals::default, |entry| Totals {
            breaks: entry.breaks,
            link_bytes_to_edge: entry.meter.to_edge.load(Relaxed),
            link_bytes_from_edge: entry.meter.from_edge.load(Relaxed),
        })
    }

    /// `None` for a node that has been neither admitted nor refused.
    pub(super) fn meter(&self, node: &NodeName) -> Option<Arc<LinkMeter>> {
        Some(self.entries.get(node)?.meter.clone())
    }

    pub(super) fn record_intermediary(&self, intermediary: Intermediary) {
        *self.intermediary.lock() = Some((Instant::now(), intermediary));
    }

    /// Returns every tunnel.
    pub(crate) fn sessions(&self) -> Vec<Arc<Session>> {
        self.entries.iter().filter_map(|entry| entry.session.clone()).collect()
    }

    /// Says whether no tunnel is held.
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.iter().all(|entry| entry.session.is_none())
    }

    /// Makes `new` the node's session, unless the present one may keep it.
    pub(super) async fn install(&self, new: &Arc<Session>) -> Result<(), Rejection> {
        let old = self.session(&new.node).ok();
        if let Some(old) = &old {
            self.contest(old, new).await?;
        }
        let mut entry = self.entries.entry(new.node.clone()).or_default();
        if let Some(rival) = entry.session.as_ref().filter(|now| !old.as_ref().is_some_and(|old| Arc::ptr_eq(old, now)))
        {
            return Err(duplicate(rival));
        }
        entry.absence = Absence::default();
        let replaced = entry.session.replace(new.clone());
        entry.breaks += u64::from(replaced.is_some());
        drop(entry);
        match replaced {
            Some(old) => self.report_loss(&old, old.end(REPLACED)),
            None => drop(self.metrics.tunnels.inc()),
        }
        info!(node = %new.node, peer = %new.peer, "tunnel connected");
        self.announce(&new.node, TunnelChange::Connected);
        Ok(())
    }

    pub(super) fn retire(&self, session: &Arc<Session>, reason: Arc<str>) {
        let Some(mut entry) = self.entries.get_mut(&session.node) else { return };
        if entry.session.take_if(|current| Arc::ptr_eq(current, session)).is_none() {
            return;
        }
        entry.absence.lost = Some((SystemTime::now(), reason.clone()));
        entry.breaks += u64::from(!is_planned(&reason));
        drop(entry);
        self.metrics.tunnels.dec();
        self.report_loss(session, reason);
    }

    fn report_loss(&self, session: &Session, reason: Arc<str>) {
        info!(node = %session.node, peer = %session.peer, "tunnel lost: {reason}");
        self.announce(&session.node, TunnelChange::Lost(reason));
    }

    pub(super) fn record_refusal(
        &self,
        node: &NodeName,
        peer: IpAddr,
        reason: &str,
        change: fn(Arc<str>) -> TunnelChange,
    ) {
        self.record_fault(node, &format!("a tunnel from {peer} was refused: {reason}"), change);
    }

    /// Reports that another gateway has a tunnel for the node too, while the one here answers.
    pub(crate) fn record_rival(&self, node: &NodeName, gateway: IpAddr) {
        let reason = format!("the gateway at {gateway} has a tunnel for this node too. {TWO_MACHINES}. {CLONE_FIX}");
        self.record_fault(node, &reason, TunnelChange::Contested);
    }

    /// Returns why another claim to a node that has a tunnel was refused, if that was lately.
    pub(crate) fn recent_refusal(&self, node: &NodeName) -> Option<Arc<str>> {
        let (when, reason) = self.entries.get(node)?.absence.refused.clone()?;
        when.elapsed().is_ok_and(|age| age < REFUSAL_REPEAT * 2).then_some(reason)
    }

    fn record_fault(&self, node: &NodeName, reason: &str, change: fn(Arc<str>) -> TunnelChange) {
        let reason: Arc<str> = reason.into();
        let mut entry = self.entries.entry(node.clone()).or_default();
        let repeats = entry.absence.refused.as_ref().is_some_and(|(when, last)| {
            when.elapsed().is_ok_and(|age| age < if *last == reason { REFUSAL_REPEAT } else { Duration::from_secs(1) })
        });
        if repeats {
            return;
        }
        entry.absence.refused = Some((SystemTime::now(), reason.clone()));
        drop(entry);
        warn!(%node, "{reason}");
        self.announce(node, change(reason));
    }

    /// Ends the tunnel, or else forgets the history, of a node that is no longer served.
    pub(super) fn forget(&self, node: &NodeName, reason: &str) {
        match self.session(node) {
            Ok(session) => drop(session.end(reason)),
            Err(_) => drop(self.entries.remove_if(node, |_, entry| entry.session.is_none())),
        }
    }

    fn announce(&self, node: &NodeName, change: TunnelChange) {
        let event = match change {
            TunnelChange::Connected => "connected",
            TunnelChange::Lost(_) => "lost",
            TunnelChange::Refused(_) | TunnelChange::Contested(_) => "refused",
        };
        self.metrics.tunnel_events.get_or_create(&[("event", event)]).inc();
        self.changes.announce(node);
        self.waiting.wake(node);
        self.events.send((node.clone(), change)).ok();
    }
}

impl Registry {
    /// cloudcore will sign one edge a certificate in another's name, and clones share a key and often an address.
    /// So a session that answers stays.
    async fn contest(&self, old: &Session, new: &Session) -> Result<(), Rejection> {
        let looks_the_same = old.credential == new.credential && old.peer.ip() == new.peer.ip();
        // A tunnel that is not being read cannot answer, and must not keep its own edge out. A clone has
        // been dialling all along, and so was refused before.
        let is_pushing_back = old.state.lock().pushing_back;
        let cannot_be_asked = is_pushing_back && self.recent_refusal(&new.node).is_none();
        match (old.credential.shared, new.credential.shared) {
            (false, true) => Err(Rejection::OfEdge(format!(
                "it has a shared identity, and {} holds the tunnel with this node's own",
                old.peer
            ))),
            _ if looks_the_same && cannot_be_asked => Ok(()),
            _ if old.answers().await => Err(duplicate(old)),
            _ => Ok(()),
        }
    }
}

fn duplicate(holder: &Session) -> Rejection {
    Rejection::Duplicate(format!(
        "{} holds this node's tunnel and still answers. {TWO_MACHINES}. {CLONE_FIX}",
        holder.peer
    ))
}
