//! Which session holds each node's tunnel, and what became of the last one.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tracing::{info, warn};

use super::absence::REFUSAL_REPEAT;
use super::breaks::BreakLog;
use super::contest::{contest, held_by, two_machines};
use super::meter::LinkMeter;
use super::{Absence, Session, TunnelEnd};
use crate::nodes::{Changes, Subscription};
use crate::status::Totals;
use crate::telemetry::Metrics;
use crate::wire::NodeName;
use crate::wire::diagnosis::Diagnosis;
use crate::wire::opening::Intermediary;

const EVENT_BACKLOG: usize = 1024;

/// A node, and what has happened to its tunnel.
pub(crate) type TunnelEvent = (NodeName, TunnelChange);

/// What can happen to a tunnel, with the reason.
#[derive(Clone, Debug)]
pub(crate) enum TunnelChange {
    Connected,
    Lost(TunnelEnd),
    Refused(Arc<Diagnosis>),
}

#[derive(Default)]
struct Entry {
    session: Option<Arc<Session>>,
    absence: Absence,
    breaks: u64,
    meter: Arc<LinkMeter>,
}

/// The tunnels that this gateway holds, by node.
pub(crate) struct Registry {
    entries: DashMap<NodeName, Entry>,
    events: broadcast::Sender<TunnelEvent>,
    changes: Changes<NodeName>,
    intermediary: Mutex<Option<(Instant, Intermediary)>>,
    pub breaks: BreakLog,
    metrics: Arc<Metrics>,
}

impl Registry {
    /// Makes a registry with no tunnel.
    pub(crate) fn new(metrics: Arc<Metrics>) -> Arc<Self> {
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        Arc::new(Self {
            entries: DashMap::new(),
            events,
            changes: Changes::default(),
            intermediary: Mutex::default(),
            breaks: BreakLog::default(),
            metrics,
        })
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
    pub(super) async fn install(&self, new: &Arc<Session>) -> Result<(), Diagnosis> {
        let old = self.session(&new.node).ok();
        if let Some(old) = &old {
            contest(old, new, self.recent_refusal(&new.node).as_deref()).await?;
        }
        let mut entry = self.entries.entry(new.node.clone()).or_default();
        if let Some(rival) = entry.session.as_ref().filter(|now| !old.as_ref().is_some_and(|old| Arc::ptr_eq(old, now)))
        {
            return Err(held_by(rival));
        }
        entry.absence = Absence::default();
        let replaced = entry.session.replace(new.clone());
        entry.breaks += u64::from(replaced.is_some());
        drop(entry);
        match replaced {
            Some(old) => self.report_loss(&old, old.end(TunnelEnd::Replaced)),
            None => drop(self.metrics.tunnels.inc()),
        }
        self.breaks.opened(new);
        info!(node = %new.node, peer = %new.peer, "tunnel connected");
        self.announce(&new.node, TunnelChange::Connected);
        Ok(())
    }

    pub(super) fn retire(&self, session: &Arc<Session>, reason: TunnelEnd) {
        let Some(mut entry) = self.entries.get_mut(&session.node) else { return };
        if entry.session.take_if(|current| Arc::ptr_eq(current, session)).is_none() {
            return;
        }
        entry.absence.lost = Some((SystemTime::now(), reason.clone()));
        entry.breaks += u64::from(!reason.is_planned());
        drop(entry);
        self.metrics.tunnels.dec();
        self.report_loss(session, reason);
    }

    fn report_loss(&self, session: &Session, reason: TunnelEnd) {
        self.breaks.ended(session, &reason);
        info!(node = %session.node, peer = %session.peer, "tunnel lost: {reason}");
        self.announce(&session.node, TunnelChange::Lost(reason));
    }

    pub(super) fn record_refusal(&self, node: &NodeName, peer: IpAddr, reason: Diagnosis) {
        self.record_fault(node, reason.after(format_args!("a tunnel from {peer} was refused: ")));
    }

    /// Reports that the tunnel at the gateway `holder` answers as well as this one, which is therefore not used.
    pub(crate) fn record_rival(&self, session: &Session, holder: IpAddr) {
        session.is_second_machine.store(true, Relaxed);
        let peer = session.peer.ip();
        let seen = format!("the tunnel from {peer} is not used, because the one at the gateway {holder} still answers");
        self.record_fault(&session.node, two_machines(&seen));
    }

    /// Returns why another claim to a node that has a tunnel was refused, if that was lately.
    pub(crate) fn recent_refusal(&self, node: &NodeName) -> Option<Arc<Diagnosis>> {
        let (when, reason) = self.entries.get(node)?.absence.refused.clone()?;
        when.elapsed().is_ok_and(|age| age < REFUSAL_REPEAT * 2).then_some(reason)
    }

    fn record_fault(&self, node: &NodeName, reason: Diagnosis) {
        let reason = Arc::new(reason);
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
        self.announce(node, TunnelChange::Refused(reason));
    }

    /// Ends the tunnel, or else forgets the history, of a node that is no longer served.
    pub(super) fn forget(&self, node: &NodeName, reason: TunnelEnd) {
        match self.session(node) {
            Ok(session) => drop(session.end(reason)),
            Err(_) => {
                self.entries.remove_if(node, |_, entry| entry.session.is_none());
                self.breaks.forget(node);
            }
        }
    }

    fn announce(&self, node: &NodeName, change: TunnelChange) {
        let event = match change {
            TunnelChange::Connected => "connected",
            TunnelChange::Lost(_) => "lost",
            TunnelChange::Refused(_) => "refused",
        };
        self.metrics.tunnel_events.get_or_create(&[("event", event)]).inc();
        self.changes.announce(node);
        self.events.send((node.clone(), change)).ok();
    }
}
