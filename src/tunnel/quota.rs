//! How a node's `limits.streamsPerNode` streams are shared out.
//!
//! Every kubectl user arrives as the API server, so users cannot be told apart. Kinds of request and namespaces
//! can be, and none of them may take all of a node's streams.

use std::collections::BTreeMap;
use std::fmt;

/// Each kind has this fraction of the places to itself.
const RESERVED_ONE_IN: usize = 16;
/// One namespace may hold this many places for each one that it leaves to the others.
const HELD_PER_FREE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RequestKind {
    Logs,
    Interactive,
    /// Metrics, health and the like, which have no namespace.
    Node,
    /// Other ports of the node, and pods' ports.
    Reach,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub streams: usize,
    /// No places are kept for a kind that is turned off.
    pub has_reach: bool,
}

/// The streams that compete for the same places.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Share {
    pub kind: RequestKind,
    pub namespace: Option<String>,
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            RequestKind::Logs => "logs",
            RequestKind::Interactive => "exec, attach and port-forward",
            RequestKind::Node => "metrics and other reads of the node",
            RequestKind::Reach => "connections to ports",
        })?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in the namespace {namespace}"))
    }
}

#[derive(Default)]
pub(super) struct StreamQuota {
    held: BTreeMap<Share, usize>,
}

impl StreamQuota {
    pub(super) fn total(&self) -> usize {
        self.held.values().sum()
    }

    pub(super) fn held_by(&self, share: &Share) -> usize {
        self.held.get(share).copied().unwrap_or(0)
    }

    /// How many more streams of this share would be admitted.
    pub(super) fn room(&self, share: &Share, Capacity { streams: limit, has_reach }: Capacity) -> usize {
        let held_by_kind = |kind| self.held.iter().filter(|(other, _)| other.kind == kind).map(|(_, held)| held).sum();
        let kept = |kind| usize::max(held_by_kind(kind), if kind == share.kind { 0 } else { limit / RESERVED_ONE_IN });
        let kinds = [RequestKind::Logs, RequestKind::Interactive, RequestKind::Node];
        let kinds = kinds.into_iter().chain(has_reach.then_some(RequestKind::Reach));
        let free = limit.saturating_sub(kinds.map(kept).sum());
        (HELD_PER_FREE * free).saturating_sub(self.held_by(share)).div_ceil(HELD_PER_FREE + 1)
    }

    pub(super) fn take(&mut self, share: Share) {
        *self.held.entry(share).or_default() += 1;
    }

    pub(super) fn give_back(&mut self, share: &Share) {
        self.held.entry(share.clone()).and_modify(|held| *held -= 1);
        self.held.retain(|_, held| *held > 0);
        if self.held.is_empty() {
            // An emptied `BTreeMap` keeps one allocation. Free it, because most tunnels are idle.
            self.held = BTreeMap::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(quota: &mut StreamQuota, kind: RequestKind, namespace: &str) -> usize {
        let share = Share { kind, namespace: Some(namespace.into()) };
        let capacity = Capacity { streams: 256, has_reach: false };
        let promised = quota.room(&share, capacity);
        while quota.room(&share, capacity) > 0 {
            quota.take(share.clone());
        }
        assert_eq!(quota.held_by(&share), promised);
        promised
    }

    #[test]
    fn each_namespace_leaves_room_for_the_next() {
        let mut quota = StreamQuota::default();
        assert_eq!(["a", "b", "c", "d"].map(|name| fill(&mut quota, RequestKind::Logs, name)), [168, 42, 11, 3]);
    }

    #[test]
    fn no_number_of_namespaces_takes_another_kinds_places() {
        let mut quota = StreamQuota::default();
        for kind in [RequestKind::Logs, RequestKind::Interactive] {
            let taken: usize = (0..300).map(|namespace| fill(&mut quota, kind, &namespace.to_string())).sum();
            assert!(taken >= 16, "{kind:?} got {taken}");
        }
        assert_eq!(fill(&mut quota, RequestKind::Node, ""), 12);
        assert!(quota.total() <= 256);
    }
}
