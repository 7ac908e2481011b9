//! How a node's streams are shared out, so that no kind of request, no user and no namespace can take them all.
//!
//! Every kubectl user arrives as the API server, so only their namespaces tell them apart. Reach has a pool of its
//! own, because its callers may be anonymous.
//!
//! With the default limit, the first namespace can follow 158 logs on a node, the next 39, and the next 10.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use derive_more::Display;
use parking_lot::Mutex;

use crate::config::Limits;

/// Each of the kubelet's kinds has this fraction of the slots to itself.
const RESERVED_ONE_IN: usize = 16;
/// One caller may hold this many slots for each one that it leaves to the others.
const CALLERS_HELD_PER_FREE: usize = 15;
/// The same for one namespace, within its caller's share.
const NAMESPACES_HELD_PER_FREE: usize = 3;

/// The kinds of request that have shares of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
pub(crate) enum RequestKind {
    #[display("logs")]
    Logs,
    #[display("exec, attach and port-forward")]
    Interactive,
    /// Metrics, health and the like, which have no namespace.
    #[display("metrics and other reads of the node")]
    Node,
    /// Other ports of the node, and pods' ports.
    #[display("connections to ports")]
    Reach,
}

impl RequestKind {
    /// The size of the pool that it draws on, and that setting's name.
    pub(super) fn limit(self, limits: &Limits) -> (usize, &'static str) {
        match self {
            Self::Reach => (limits.reach_streams_per_node, "limits.reachStreamsPerNode"),
            Self::Logs | Self::Interactive | Self::Node => (limits.streams_per_node, "limits.streamsPerNode"),
        }
    }

    pub(super) fn competes_with(self, other: Self) -> bool {
        (self == Self::Reach) == (other == Self::Reach)
    }
}

/// The streams that compete for the same slots.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Share {
    pub kind: RequestKind,
    /// The user's name, or an anonymous caller's address.
    pub caller: String,
    pub namespace: Option<String>,
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.fmt(f)?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in the namespace {namespace}"))
    }
}

#[derive(Default)]
pub(super) struct StreamQuota {
    held: Mutex<BTreeMap<Share, usize>>,
}

/// Dropping it gives the slot back.
pub(super) struct StreamSlot {
    quota: Arc<StreamQuota>,
    share: Share,
}

impl StreamQuota {
    pub(super) fn held(&self, counts: impl Fn(&Share) -> bool) -> usize {
        self.held.lock().iter().filter(|(share, _)| counts(share)).map(|(_, held)| held).sum()
    }

    /// How many more streams of this share would be admitted, in a pool of `limit`.
    pub(super) fn room(&self, share: &Share, limit: usize) -> usize {
        let reserved = |kind| if kind == share.kind { 0 } else { limit / RESERVED_ONE_IN };
        let kinds = [RequestKind::Logs, RequestKind::Interactive, RequestKind::Node, RequestKind::Reach];
        let rivals = kinds.into_iter().filter(|kind| kind.competes_with(share.kind));
        let free = limit.saturating_sub(rivals.map(|kind| reserved(kind).max(self.held(|it| it.kind == kind))).sum());
        let within = |free: usize, held, per_free: usize| (per_free * free).saturating_sub(held).div_ceil(per_free + 1);
        let of_caller = self.held(|it| it.kind == share.kind && it.caller == share.caller);
        within(within(free, of_caller, CALLERS_HELD_PER_FREE), self.held(|it| it == share), NAMESPACES_HELD_PER_FREE)
    }

    pub(super) fn take(self: &Arc<Self>, share: Share) -> StreamSlot {
        *self.held.lock().entry(share.clone()).or_default() += 1;
        StreamSlot { quota: self.clone(), share }
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        let mut held = self.quota.held.lock();
        match held.get_mut(&self.share) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(held.remove(&self.share)),
        }
        if held.is_empty() {
            // An emptied `BTreeMap` keeps one allocation. Free it, because most tunnels are idle.
            *held = BTreeMap::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Node(Arc<StreamQuota>, Vec<StreamSlot>);

    impl Node {
        fn fill(&mut self, kind: RequestKind, caller: &str, namespace: &str) -> usize {
            let share = Share { kind, caller: caller.into(), namespace: Some(namespace.into()) };
            let promised = self.0.room(&share, 256);
            while self.0.room(&share, 256) > 0 {
                self.1.push(self.0.take(share.clone()));
            }
            assert_eq!(self.0.held(|held| *held == share), promised);
            promised
        }

        fn fill_every_namespace(&mut self, kind: RequestKind, caller: &str) -> usize {
            (0..300).map(|namespace| self.fill(kind, caller, &namespace.to_string())).sum()
        }
    }

    #[test]
    fn each_namespace_leaves_room_for_the_next() {
        let mut node = Node::default();
        assert_eq!(["a", "b", "c", "d"].map(|name| node.fill(RequestKind::Logs, "api", name)), [158, 39, 10, 3]);
        node.1.clear();
        assert_eq!(node.0.held(|_| true), 0);
    }

    #[test]
    fn no_number_of_namespaces_takes_another_callers_slots_or_another_kinds() {
        let mut node = Node::default();
        assert_eq!(node.fill_every_namespace(RequestKind::Logs, "greedy"), 210);
        assert_eq!(node.fill_every_namespace(RequestKind::Logs, "api"), 14);
        assert_eq!(node.fill_every_namespace(RequestKind::Interactive, "greedy"), 15);
        assert_eq!(["greedy", "scraper"].map(|caller| node.fill(RequestKind::Node, caller, "")), [12, 3]);
    }

    #[test]
    fn reach_takes_nothing_from_the_kubelet_and_leaves_room_for_another_source() {
        let mut node = Node::default();
        assert_eq!(
            ["10.0.0.1", "10.0.0.2"].map(|source| node.fill_every_namespace(RequestKind::Reach, source)),
            [240, 15]
        );
        assert_eq!(node.fill(RequestKind::Logs, "api", "a"), 158);
    }
}
