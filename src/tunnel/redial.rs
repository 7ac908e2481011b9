//! Waiting for an edge that is about to dial again.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{Registry, Session, Visit};
use crate::config::Config;
use crate::net::{Place, Places, is_local_address};
use crate::nodes::{Directory, Node};
use crate::wire::NodeName;

/// Requests, connections and followed logs that may wait at once. One node's can take three quarters.
const MAX_WAITING: usize = 16_384;
/// Nodes share these, so that one that nobody waits for costs no memory.
const BELLS: usize = 256;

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
    Serve(Option<Visit>),
    /// The relay should try another gateway.
    PassOn,
}

/// How a wait for a tunnel ends.
pub(super) enum Whereabouts {
    Here(Arc<Session>),
    AtAnotherGateway,
    Unknown,
}

pub(super) struct Waiting {
    directory: Arc<Directory>,
    advertised: Option<IpAddr>,
    started: Instant,
    pub redial_wait: Duration,
    /// A connection must still have time for its handshake afterwards.
    handshake_wait: Duration,
    phase: Mutex<Phase>,
    places: Arc<Places<NodeName>>,
    hasher: RandomState,
    bells: [Notify; BELLS],
}

impl Waiting {
    pub(super) fn new(config: &Config, directory: Arc<Directory>) -> Self {
        Self {
            directory,
            advertised: config.cluster.advertise_address,
            started: Instant::now(),
            redial_wait: config.limits.redial_wait,
            handshake_wait: config.limits.redial_wait.min(config.limits.handshake.mul_f32(0.8)),
            phase: Mutex::new(Phase::Serving),
            places: Places::new(MAX_WAITING),
            hasher: RandomState::new(),
            bells: std::array::from_fn(|_| Notify::new()),
        }
    }

    /// Has those who wait for `node` look again.
    pub(super) fn wake(&self, node: &NodeName) {
        self.bell(node).notify_waiters();
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    #[expect(clippy::indexing_slicing, reason = "a byte is less than BELLS")]
    fn bell(&self, node: &NodeName) -> &Notify {
        &self.bells[usize::from(self.hasher.hash_one(node).to_le_bytes()[0])]
    }

    fn is_held_elsewhere(&self, node: &NodeName) -> bool {
        self.directory.node(node.as_str()).and_then(|node| node.holder?.address).is_some_and(|ip| self.is_another(ip))
    }

    fn is_another(&self, gateway: IpAddr) -> bool {
        Some(gateway) != self.advertised && self.directory.is_gateway(&gateway.into()) && !is_local_address(gateway)
    }
}

impl Registry {
    /// Returns the other gateway that has the node's tunnel, going by the Node.
    pub(crate) fn other_holder(&self, node: &Node) -> Option<IpAddr> {
        let may_be_up = node.condition.is_none() || node.is_said_connected();
        node.holder?.address.filter(|ip| may_be_up && self.waiting.is_another(*ip))
    }

    /// Wakes those who wait whenever their Node changes, since it may name another gateway now.
    pub(crate) async fn follow_directory(self: Arc<Self>) {
        let mut changes = self.waiting.directory.changes();
        loop {
            changes.next().await.iter().for_each(|node| self.waiting.wake(node));
        }
    }

    /// Notes that the gateway is stopping.
    pub(crate) fn enter(&self, phase: Phase) {
        *self.waiting.phase.lock() = phase;
        self.waiting.bells.iter().for_each(Notify::notify_waiters);
    }

    /// Waits for the node's tunnel, until `patience` has passed since it was lost or the gateway started.
    pub(crate) async fn await_redial(&self, node: &NodeName, patience: Duration) {
        self.look_for(node, patience, Phase::Serving).await;
    }

    /// Waits like `await_redial`, and then for a sign that the tunnel is alive. This is for what must not be sent twice.
    pub(crate) async fn await_sound_tunnel(&self, node: &NodeName) {
        let patience = self.waiting.redial_wait;
        let checking = async {
            while let Whereabouts::Here(session) = self.look_for(node, patience, Phase::Serving).await
                && session.should_be_checked()
                && !session.answers().await
            {}
        };
        tokio::time::timeout(patience, checking).await.ok();
    }

    /// Holds a relay's connection until it is clear which gateway has the node's tunnel.
    pub(crate) async fn receive(&self, node: &NodeName) -> Reception {
        let receiving = async {
            let mut place = None;
            loop {
                let rung = self.waiting.bell(node).notified();
                match self.look_for(node, self.waiting.redial_wait, Phase::HandingOver).await {
                    Whereabouts::Here(session) => match session.admit_visit() {
                        None if self.has_place(node, &mut place) => rung.await,
                        visit => return Some(Reception::Serve(visit)),
                    },
                    Whereabouts::AtAnotherGateway => return Some(Reception::PassOn),
                    Whereabouts::Unknown => return None,
                }
            }
        };
        let decided = tokio::time::timeout(self.waiting.handshake_wait, receiving).await.ok().flatten();
        decided.unwrap_or(if self.waiting.phase() == Phase::Serving {
            Reception::Serve(None)
        } else {
            Reception::PassOn
        })
    }

    /// Waits only while the gateway serves, or is in the phase `also_in`.
    pub(super) async fn look_for(&self, node: &NodeName, patience: Duration, also_in: Phase) -> Whereabouts {
        let waiting = &self.waiting;
        let mut place = None;
        loop {
            let rung = waiting.bell(node).notified();
            let absent_for = match self.session(node) {
                Ok(session) if !session.has_ended() => return Whereabouts::Here(session),
                Ok(_) => Duration::ZERO,
                Err(absence) if absence.is_refused() => return Whereabouts::Unknown,
                Err(absence) => {
                    absence.lost.map_or(waiting.started.elapsed(), |(lost, _)| lost.elapsed().unwrap_or_default())
                }
            };
            let Some(left) = patience.checked_sub(absent_for) else { return Whereabouts::Unknown };
            if waiting.is_held_elsewhere(node) {
                return Whereabouts::AtAnotherGateway;
            }
            let may_come =
                [Phase::Serving, also_in].contains(&waiting.phase()) && waiting.directory.node(node.as_str()).is_some();
            if !may_come || !self.has_place(node, &mut place) || timeout_at(Instant::now() + left, rung).await.is_err()
            {
                return Whereabouts::Unknown;
            }
        }
    }

    fn has_place(&self, node: &NodeName, place: &mut Option<Place<NodeName>>) -> bool {
        *place = place.take().or_else(|| self.waiting.places.take(node.clone()));
        place.is_some()
    }
}
