//! The requests and connections that wait for a node's tunnel.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::net::{Slot, Slots};
use crate::wire::NodeName;

/// Requests, connections and followed logs that may wait at once. One node's can take three quarters.
const MAX_WAITING: usize = 16_384;
/// Nodes share these, so that one that nobody waits for costs no memory.
const SIGNALS: usize = 256;

pub(super) struct Waiters {
    slots: Arc<Slots<NodeName>>,
    hasher: RandomState,
    signals: [Notify; SIGNALS],
}

impl Waiters {
    pub(super) fn new() -> Self {
        Self {
            slots: Slots::new(MAX_WAITING),
            hasher: RandomState::new(),
            signals: std::array::from_fn(|_| Notify::new()),
        }
    }

    /// Resolves at the next `wake` for this node, and now and then for another.
    pub(super) fn woken(&self, node: &NodeName) -> Notified<'_> {
        self.signal(node).notified()
    }

    /// Has those who wait for `node` look again.
    pub(super) fn wake(&self, node: &NodeName) {
        self.signal(node).notify_waiters();
    }

    pub(super) fn wake_all(&self) {
        self.signals.iter().for_each(Notify::notify_waiters);
    }

    /// Takes a slot among those who wait, unless the caller has one already.
    pub(super) fn has_slot(&self, node: &NodeName, slot: &mut Option<Slot<NodeName>>) -> bool {
        *slot = slot.take().or_else(|| self.slots.take(node.clone()));
        slot.is_some()
    }

    #[expect(clippy::indexing_slicing, reason = "a byte is less than SIGNALS")]
    fn signal(&self, node: &NodeName) -> &Notify {
        &self.signals[usize::from(self.hasher.hash_one(node).to_le_bytes()[0])]
    }
}
