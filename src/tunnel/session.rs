//! One edge's tunnel, as the rest of the gateway sees it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::admission::Credential;
use super::inbox::Inbox;
use super::mux::Mux;
use super::quota::{Share, StreamQuota, StreamSlot};
use super::{Cut, Flow, SpoolSpace, TunnelEnd};
use crate::config::{Limits, Size};
use crate::nodes::Directory;
use crate::telemetry::Metrics;
use crate::wire::NodeName;
use crate::wire::diagnosis::Diagnosis;
use crate::wire::proxy::RelayId;
use crate::wire::tunnel::EdgeRequest;

/// Who is at the other end of a connection to the tunnel port.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// The edge's own end, also behind a relay.
    pub address: SocketAddr,
    pub relay: Option<RelayId>,
}

const STUCK_AFTER: Duration = Duration::from_secs(5);
/// Several round trips on a satellite link.
const PROBE_WAIT: Duration = Duration::from_secs(3);
/// Nobody notices this much more on an exec.
const QUICK_ROUND_TRIP: Duration = Duration::from_millis(100);
/// What an edge may take for an answer, besides the round trip.
const OVERDUE: Duration = Duration::from_millis(50);

/// Why a stream cannot be opened.
#[derive(Debug, thiserror::Error)]
pub(crate) enum OpenError {
    #[error(
        "it has {total} open streams, {held} of them for {share} by this caller, and the rest of its {limit} \
         ({setting}) are kept for other requests; close some, or raise the limit"
    )]
    TooManyStreams { total: usize, held: usize, share: Share, limit: usize, setting: &'static str },
    #[error("the request is longer than {0} (limits.requestHeadSize)")]
    TooLong(Size),
    #[error(transparent)]
    Ended(Cut),
    #[error("{0}")]
    Offline(Diagnosis),
    /// The tunnel is not here, and will not come back, because this gateway is stopping.
    #[error("{0}")]
    HandedOver(Diagnosis),
    #[error("its tunnel is at the gateway {0}, going by its Node. Try again. If this lasts, that gateway is down")]
    Elsewhere(IpAddr),
}

/// What a stream is for: whose share it takes, and how long it lasts.
#[derive(Clone, Debug)]
pub(crate) struct Purpose {
    pub share: Share,
    pub span: Span,
}

/// How long a stream lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Span {
    Finite,
    /// It lasts until its caller leaves, so a drain does not wait for it.
    Endless,
}

/// What every session shares.
pub(crate) struct Context {
    pub limits: Limits,
    pub directory: Arc<Directory>,
    pub spool: Arc<SpoolSpace>,
    pub metrics: Arc<Metrics>,
    /// Set when the drain's time is up. Backlogs are then dropped, so that callers hear of the cut before we
    /// exit.
    pub out_of_time: AtomicBool,
}

/// One edge's tunnel.
pub(crate) struct Session {
    pub node: NodeName,
    pub peer: SocketAddr,
    pub(super) relay: Option<RelayId>,
    pub since: SystemTime,
    pub(super) credential: Credential,
    pub(super) context: Arc<Context>,
    /// Slots are taken only while `state` is locked.
    quota: Arc<StreamQuota>,
    pub(super) state: Mutex<State>,
    /// Tells the link to look at `state` again.
    pub(super) changed: Notify,
    pub(super) answered: Notify,
    /// Set once another gateway has shown that the node's first machine is there.
    pub(super) is_second_machine: AtomicBool,
}

#[derive(Default)]
pub(super) struct State {
    pub mux: Mux<(Arc<Inbox>, Share), Arc<StreamSlot>>,
    /// When each was opened, by its id.
    finite_streams: BTreeMap<u64, Instant>,
    holds: usize,
    /// The tunnel is about to be handed over, so new connections for it wait.
    pub is_leaving: bool,
    /// When the gateway sent the first thing that the edge has not answered.
    pub awaiting_since: Option<Instant>,
    pub pinged_in_vain_since: Option<Instant>,
    pub last_heard: Option<Instant>,
    pub ping_wanted: bool,
    pub pushing_back: bool,
    pub round_trip: Option<Duration>,
    pub ended: Option<TunnelEnd>,
}

/// A request that is on its way to a tunnel, and has no stream yet.
pub(crate) struct TunnelHold(Arc<Session>);

impl Drop for TunnelHold {
    fn drop(&mut self) {
        self.0.state.lock().holds -= 1;
    }
}

impl Session {
    pub(super) fn new(node: NodeName, peer: Peer, credential: Credential, context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            node,
            peer: peer.address,
            relay: peer.relay,
            since: SystemTime::now(),
            credential,
            quota: Arc::default(),
            state: Mutex::default(),
            changed: Notify::new(),
            answered: Notify::new(),
            is_second_machine: AtomicBool::new(false),
            context,
        })
    }

    /// Queues a new stream's request, and returns the stream's id, its inbox and its slot.
    pub(super) fn add_stream(
        &self,
        request: &EdgeRequest,
        purpose: &Purpose,
    ) -> Result<(u64, Arc<Inbox>, Arc<StreamSlot>), OpenError> {
        let Context { limits, spool, .. } = &*self.context;
        let share = purpose.share.clone();
        let (limit, setting) = share.kind.limit(limits);
        self.displace_stuck_stream(&share, limit);
        let inbox = Inbox::new(spool, share.kind);
        let (id, slot) = self.update(|state| {
            if let Some(reason) = &state.ended {
                return Err(OpenError::Ended(Cut::TunnelEnded(reason.clone())));
            }
            if self.quota.room(&share, limit) == 0 {
                let total = self.quota.held(|other| other.kind.competes_with(share.kind));
                let held = self.quota.held(|other| *other == share);
                return Err(OpenError::TooManyStreams { total, held, share, limit, setting });
            }
            let payload = request.payload(state.mux.next_id());
            if payload.len() > limits.request_head_size.in_memory() {
                return Err(OpenError::TooLong(limits.request_head_size));
            }
            let slot = Arc::new(self.quota.take(share.clone()));
            if purpose.span == Span::Finite {
                state.finite_streams.insert(state.mux.next_id(), Instant::now());
            }
            Ok((state.mux.open(payload, (inbox.clone(), share), slot.clone()), slot))
        })?;
        Ok((id, inbox, slot))
    }

    /// containerd can hang for ever on a command that exits with stdin unread, and the API server
    /// then never notices that its client has gone. Such streams must not use up the node's slots.
    fn displace_stuck_stream(&self, newcomer: &Share, limit: usize) {
        let mut state = self.state.lock();
        let few = limit.div_ceil(8);
        if self.quota.room(newcomer, limit) > few {
            return;
        }
        // A namespace that only fills its own share displaces nobody else's streams.
        let competes = |share: &Share| share.kind.competes_with(newcomer.kind);
        let is_pool_full = limit - self.quota.held(competes) <= few;
        let rivals = state.mux.sinks().filter(|(_, (_, share))| share == newcomer || (is_pool_full && competes(share)));
        let stuck = rivals.map(|(id, (inbox, _))| (id, inbox.clone())).max_by_key(|(_, inbox)| inbox.stuck_for());
        if let Some((id, inbox)) = stuck.filter(|(_, inbox)| inbox.stuck_for() >= STUCK_AFTER) {
            state.mux.mark_stuck(id);
            inbox.note_input(Flow::Free);
            inbox.finish(Err(Cut::Displaced));
        }
    }

    pub(super) fn note_caller_left(&self, id: u64) {
        let streams = &mut self.state.lock().finite_streams;
        streams.remove(&id);
        if streams.is_empty() {
            // An empty map keeps its root, and most tunnels are idle.
            *streams = BTreeMap::new();
        }
    }

    pub(super) fn send(&self, id: u64, data: Bytes) {
        self.update(|state| state.mux.send(id, data));
    }

    pub(super) fn abandon(&self, id: u64) {
        self.update(|state| state.mux.abandon(id, Instant::now()));
    }

    /// Cuts every stream and closes the tunnel. If it has ended already, the earlier reason is kept.
    pub(crate) fn end(&self, reason: TunnelEnd) -> TunnelEnd {
        let (reason, inboxes) =
            self.update(|state| (state.ended.get_or_insert(reason).clone(), state.mux.abandon_all()));
        for (inbox, _) in inboxes {
            inbox.finish(Err(Cut::TunnelEnded(reason.clone())));
        }
        self.answered.notify_waiters();
        reason
    }

    /// Asks whether the edge is still at the other end, right now.
    pub(crate) async fn answers(&self) -> bool {
        let answered = self.answered.notified();
        let known = self.update(|state| {
            state.ping_wanted = true;
            (state.ended.is_some() || state.pushing_back).then_some(state.ended.is_none())
        });
        match known {
            Some(alive) => alive,
            None => timeout(PROBE_WAIT, answered).await.is_ok() && self.state.lock().ended.is_none(),
        }
    }

    /// Asks like `answers`, but a tunnel that is not being read counts as silent. Another gateway may have its edge.
    pub(crate) async fn pings_back(&self) -> bool {
        let answered = self.answered.notified();
        self.update(|state| state.ping_wanted = true);
        timeout(PROBE_WAIT, answered).await.is_ok() && !self.has_ended()
    }

    /// Ends the tunnel if it has no stream of any kind and no request is on its way, and says whether it did.
    pub(super) fn end_if_unused(&self, reason: TunnelEnd) -> bool {
        self.update(|state| {
            let is_unused = state.holds == 0 && self.open_streams() == 0 && state.ended.is_none();
            state.ended = state.ended.take().or(is_unused.then_some(reason));
            is_unused
        })
    }

    /// Returns the number of open streams.
    pub(crate) fn open_streams(&self) -> usize {
        self.quota.held(|_| true)
    }

    /// Says whether no request is on its way, and the only streams would never end by themselves.
    pub(super) fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.finite_streams.is_empty() && state.holds == 0
    }

    pub(super) fn has_finite_stream_older_than(&self, age: Duration) -> bool {
        self.state.lock().finite_streams.values().next().is_some_and(|opened| opened.elapsed() >= age)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.state.lock().ended.is_some()
    }

    /// Says whether to ping before sending something that cannot be repeated. A link can break without a word, so
    /// that is done whenever it is quick, and otherwise when an answer is overdue.
    pub(super) fn should_be_checked(&self) -> bool {
        let state = self.state.lock();
        let usual = state.round_trip.unwrap_or_default() * 2 + OVERDUE;
        state.round_trip.is_some_and(|round_trip| round_trip <= QUICK_ROUND_TRIP)
            || state.awaiting_since.is_some_and(|since| since.elapsed() > usual)
    }

    /// Announces a request, so that a drain keeps the tunnel for it.
    pub(crate) fn hold(self: &Arc<Self>) -> TunnelHold {
        self.state.lock().holds += 1;
        TunnelHold(self.clone())
    }

    /// Announces a new connection's first request, unless the tunnel is about to be handed over.
    pub(super) fn admit_hold(self: &Arc<Self>) -> Option<TunnelHold> {
        let hold = self.hold();
        let state = self.state.lock();
        let stays = !state.is_leaving && state.ended.is_none();
        drop(state);
        stays.then_some(hold)
    }

    /// Says whether a ping has had no answer for about as long as `answers` waits.
    pub(crate) fn is_silent(&self) -> bool {
        // The link notes a ping a moment after that wait has begun.
        self.state.lock().pinged_in_vain_since.is_some_and(|since| since.elapsed() >= PROBE_WAIT.mul_f32(0.8))
    }

    /// Returns how long ago the edge last sent anything.
    pub(crate) fn unheard_for(&self) -> Duration {
        self.state.lock().last_heard.map_or(Duration::ZERO, |heard| heard.elapsed())
    }

    /// Returns how long the edge last took to answer.
    pub(crate) fn round_trip(&self) -> Option<Duration> {
        self.state.lock().round_trip
    }

    /// Says whether the edge's certificate names no single node.
    pub(crate) fn has_shared_identity(&self) -> bool {
        self.credential.shared
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_one();
        result
    }
}
