//! The requests and connections that wait for a node's tunnel.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::config::Config;
use crate::net::{Slot, Slots, is_local_address};
use crate::nodes::Directory;
use crate::wire::NodeName;

/// Requests, connections and followed logs that may wait at once. One node's can take three quarters.
const MAX_WAITING: usize = 16_384;
/// Nodes share these, so that one that nobody waits for costs no memory.
const SIGNALS: usize = 256;

/// Whether tunnels still come to this gateway.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Serving,
    /// It is stopping, and its edges will turn up at another gateway.
    HandingOver,
    /// It is stopping, and knows of no other gateway to wait for.
    Stopping,
}

pub(super) struct Waiters {
    pub directory: Arc<Directory>,
    advertised: Option<IpAddr>,
    pub started: Instant,
    pub redial_wait: Duration,
    /// A connection must still have time for its handshake afterwards.
    pub handshake_wait: Duration,
    phase: Mutex<Phase>,
    slots: Arc<Slots<NodeName>>,
    hasher: RandomState,
    signals: [Notify; SIGNALS],
}

impl Waiters {
    pub(super) fn new(config: &Config, directory: Arc<Directory>) -> Self {
        Self {
            directory,
            advertised: config.cluster.advertise_address,
            started: Instant::now(),
            redial_wait: config.limits.redial_wait,
            handshake_wait: config.limits.redial_wait.min(config.limits.handshake.mul_f32(0.8)),
            phase: Mutex::new(Phase::Serving),
            slots: Slots::new(MAX_WAITING),
            hasher: RandomState::new(),
            signals: std::array::from_fn(|_| Notify::new()),
        }
    }

    /// Has those who wait for `node` look again.
    pub(super) fn wake(&self, node: &NodeName) {
        self.signal(node).notify_waiters();
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    pub(super) fn enter(&self, phase: Phase) {
        *self.phase.lock() = phase;
        self.signals.iter().for_each(Notify::notify_waiters);
    }

    /// Takes a slot among those who wait, unless the caller has one already.
    pub(super) fn has_slot(&self, node: &NodeName, slot: &mut Option<Slot<NodeName>>) -> bool {
        *slot = slot.take().or_else(|| self.slots.take(node.clone()));
        slot.is_some()
    }

    #[expect(clippy::indexing_slicing, reason = "a byte is less than SIGNALS")]
    pub(super) fn signal(&self, node: &NodeName) -> &Notify {
        &self.signals[usize::from(self.hasher.hash_one(node).to_le_bytes()[0])]
    }

    pub(super) fn is_held_elsewhere(&self, node: &NodeName) -> bool {
        self.directory.node(node.as_str()).and_then(|node| node.holder?.address).is_some_and(|ip| self.is_another(ip))
    }

    pub(super) fn is_another(&self, gateway: IpAddr) -> bool {
        Some(gateway) != self.advertised && self.directory.is_gateway(&gateway.into()) && !is_local_address(gateway)
    }
}
