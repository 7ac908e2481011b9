//! Takes each request to its node's tunnel: at once, after a wait for the edge, or through another gateway.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::waiters::Waiters;
use super::{Absence, OpenError, Purpose, Registry, Session, Stream, TunnelHold};
use crate::auth::Permit;
use crate::config::Config;
use crate::nodes::holding::{Facts, Memory, Route, Tunnel, Verdict, decide};
use crate::nodes::{Directory, Node};
use crate::wire::NodeName;
use crate::wire::tunnel::EdgeRequest;

/// Whether tunnels still come to this gateway.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Serving,
    /// It is stopping, and its edges will turn up at another gateway.
    HandingOver,
    /// It is stopping, and knows of no other gateway to wait for.
    Stopping,
}

/// What to do with a new connection that a relay has brought for one node.
pub(crate) enum Reception {
    /// With the promise that the node's tunnel, if it is here, stays for the first request.
    Serve(Option<TunnelHold>),
    /// The relay should try another gateway.
    PassOn,
}

/// Who looks for a tunnel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seeker {
    Request,
    /// A new connection, which its relay can take to each gateway in turn.
    Relayed,
    /// A gateway that has let the tunnel go, and waits for the Node to name the next.
    Handover,
}

/// How a wait for a tunnel ends.
pub(super) enum Whereabouts {
    Here(Arc<Session>),
    AtAnotherGateway,
    Unknown,
}

/// Acts on `holding::decide` for requests. The publisher acts on it for Nodes.
pub(crate) struct Router {
    pub registry: Arc<Registry>,
    directory: Arc<Directory>,
    pub(super) waiters: Waiters,
    /// The address by which Nodes name this gateway.
    own: Mutex<Option<IpAddr>>,
    phase: Mutex<Phase>,
    started: Instant,
    /// The nodes whose tunnels were lately ended to even out the load, and when.
    pub(super) shed: Mutex<Vec<(NodeName, Instant)>>,
    pub(super) redial_wait: Duration,
    /// A connection must still have time for its handshake afterwards.
    handshake_wait: Duration,
}

impl Router {
    /// Makes the router for the tunnels in `registry`.
    pub(crate) fn new(config: &Config, registry: Arc<Registry>, directory: Arc<Directory>) -> Arc<Self> {
        Arc::new(Self {
            registry,
            directory,
            waiters: Waiters::new(),
            own: Mutex::new(config.cluster.advertise_address),
            phase: Mutex::new(Phase::Serving),
            started: Instant::now(),
            shed: Mutex::default(),
            redial_wait: config.limits.redial_wait,
            handshake_wait: config.limits.redial_wait.min(config.limits.handshake.mul_f32(0.8)),
        })
    }

    /// Wakes those who wait whenever their tunnel, their Node or the list of gateways changes, for ever.
    pub(crate) async fn follow_changes(self: Arc<Self>) {
        let (mut nodes, mut tunnels) = (self.directory.changes(), self.registry.changes());
        let mut replicas = self.directory.replicas();
        loop {
            tokio::select! {
                changed = nodes.next() => changed.iter().for_each(|node| self.waiters.wake(node)),
                changed = tunnels.next() => changed.iter().for_each(|node| self.waiters.wake(node)),
                Ok(()) = replicas.changed() => self.waiters.wake_all(),
            }
        }
    }

    /// Resolves at the next such change for this node, and now and then for another.
    pub(crate) fn news(&self, node: &NodeName) -> impl Future<Output = ()> + use<'_> {
        self.waiters.woken(node)
    }

    /// Notes the address by which Nodes name this gateway.
    pub(crate) fn set_own_address(&self, address: Option<IpAddr>) {
        *self.own.lock() = address;
    }

    /// Notes that the gateway is stopping.
    pub(crate) fn enter(&self, phase: Phase) {
        *self.phase.lock() = phase;
        self.waiters.wake_all();
    }

    /// Gathers the facts about a node, lets `adjust` add what only the caller knows, and decides.
    pub(crate) fn verdict(
        &self,
        node: &Node,
        tunnel: Result<&Arc<Session>, &Absence>,
        memory: &mut Memory,
        adjust: impl FnOnce(&mut Facts<'_>),
    ) -> Verdict {
        let is_second_machine = tunnel.is_ok_and(|session| session.is_second_machine.load(Relaxed));
        let tunnel = match tunnel {
            Ok(session) if session.has_ended() => Tunnel::AbsentFor(Duration::ZERO),
            Ok(_) => Tunnel::Open,
            Err(absence) if absence.is_refused() => Tunnel::Refused,
            Err(Absence { lost: Some((when, _)), .. }) => Tunnel::AbsentFor(when.elapsed().unwrap_or_default()),
            Err(_) => Tunnel::AbsentFor(self.started.elapsed()),
        };
        let replicas = self.directory.replicas();
        let mut facts = Facts {
            own: *self.own.lock(),
            tunnel,
            is_second_machine,
            holder: node.holder,
            condition: node.condition.as_ref().map(|condition| condition.reason),
            is_outdated: false,
            replicas: &replicas.borrow(),
            patience: self.redial_wait,
            now: Instant::now(),
        };
        adjust(&mut facts);
        decide(&facts, memory)
    }

    fn route(&self, name: &NodeName, patience: Duration) -> (Route, Result<Arc<Session>, Absence>) {
        let tunnel = self.registry.session(name);
        let route = match self.directory.node(name.as_str()) {
            Some(node) => {
                self.verdict(&node, tunnel.as_ref(), &mut Memory::default(), |it| it.patience = patience).route
            }
            // A Node that is replaced at once keeps its tunnel.
            None if tunnel.as_ref().is_ok_and(|session| !session.has_ended()) => Route::Serve,
            None => Route::Fail,
        };
        (route, tunnel)
    }

    /// Returns the other gateway that has the node's tunnel, going by the Node.
    pub(crate) fn other_holder(&self, node: &NodeName) -> Option<IpAddr> {
        if let Route::PassOn(holder) = self.route(node, Duration::ZERO).0 { Some(holder) } else { None }
    }

    /// Opens a stream to the permit's node. There is no other way to open one, and it ends when the permit does.
    pub(crate) fn open(&self, permit: &Permit, request: &EdgeRequest, purpose: &Purpose) -> Result<Stream, OpenError> {
        match self.route(permit.node(), Duration::ZERO) {
            (Route::PassOn(holder), _) => Err(OpenError::Elsewhere(holder)),
            (_, Ok(session)) => Stream::open(session, permit, request, purpose),
            (_, Err(absence)) if *self.phase.lock() != Phase::Serving => {
                Err(OpenError::HandedOver(absence.diagnosis()))
            }
            (_, Err(absence)) => {
                let holder = self.directory.node(permit.node().as_str()).and_then(|node| node.holder?.address);
                let earlier_holder = holder.filter(|holder| Some(*holder) != *self.own.lock());
                Err(OpenError::Offline(Absence { earlier_holder, ..absence }.diagnosis()))
            }
        }
    }

    /// Waits for the node's tunnel, until `patience` has passed since it was lost.
    pub(crate) async fn await_redial(&self, node: &NodeName, patience: Duration) {
        self.look_for(node, patience, Seeker::Request).await;
    }

    /// Waits like `await_redial`, and then for a sign that the tunnel is alive. This is for what must not be sent twice.
    pub(crate) async fn await_sound_tunnel(&self, node: &NodeName) {
        let checking = async {
            while let Whereabouts::Here(session) = self.look_for(node, self.redial_wait, Seeker::Request).await
                && session.should_be_checked()
                && !session.answers().await
            {}
        };
        timeout(self.redial_wait, checking).await.ok();
    }

    /// Holds a relay's connection until it is clear which gateway has the node's tunnel.
    pub(crate) async fn receive(&self, node: &NodeName) -> Reception {
        let receiving = async {
            let mut slot = None;
            loop {
                let woken = self.waiters.woken(node);
                match self.look_for(node, self.redial_wait, Seeker::Relayed).await {
                    // Once TLS has begun here, an exec could not follow its edge to the challenger.
                    Whereabouts::Here(session) if self.is_challenged(node) && !session.answers().await => woken.await,
                    Whereabouts::Here(session) => match session.admit_hold() {
                        None if self.waiters.has_slot(node, &mut slot) => woken.await,
                        hold => return Some(Reception::Serve(hold)),
                    },
                    Whereabouts::AtAnotherGateway => return Some(Reception::PassOn),
                    Whereabouts::Unknown => return None,
                }
            }
        };
        let decided = timeout(self.handshake_wait, receiving).await.ok().flatten();
        decided.unwrap_or(if *self.phase.lock() == Phase::Serving { Reception::Serve(None) } else { Reception::PassOn })
    }

    fn is_challenged(&self, node: &NodeName) -> bool {
        self.directory.node(node.as_str()).is_some_and(|node| node.holder.is_some_and(|it| it.challenger.is_some()))
    }

    pub(super) async fn look_for(&self, node: &NodeName, patience: Duration, seeker: Seeker) -> Whereabouts {
        let mut slot = None;
        loop {
            let woken = self.waiters.woken(node);
            let phase = *self.phase.lock();
            let may_wait = phase == Phase::Serving || (phase, seeker) == (Phase::HandingOver, Seeker::Handover);
            let until = match self.route(node, patience) {
                (Route::Serve, Ok(session)) => return Whereabouts::Here(session),
                (Route::PassOn(_), _) => return Whereabouts::AtAnotherGateway,
                (Route::Seek(_), _) if seeker == Seeker::Relayed => return Whereabouts::AtAnotherGateway,
                (Route::Wait(until) | Route::Seek(until), _) if may_wait => until,
                _ => return Whereabouts::Unknown,
            };
            if !self.waiters.has_slot(node, &mut slot) || timeout_at(until, woken).await.is_err() {
                return Whereabouts::Unknown;
            }
        }
    }
}
