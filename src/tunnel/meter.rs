//! The bytes that a node's tunnels have put on its link.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use dashmap::DashMap;

use crate::wire::heartbeat::Usage;
use crate::wire::proxy::RelayId;

/// One node's totals, over all its tunnels to this gateway.
#[derive(Default)]
pub(crate) struct LinkMeter {
    pub to_edge: AtomicU64,
    pub from_edge: AtomicU64,
}

impl LinkMeter {
    pub(super) fn add(&self, [to_edge, from_edge]: [u64; 2]) {
        self.to_edge.fetch_add(to_edge, Relaxed);
        self.from_edge.fetch_add(from_edge, Relaxed);
    }
}

/// The meter of each tunnel that a relay carries and measures, with the totals that it last reported.
#[derive(Default)]
pub(crate) struct RelayedMeters(DashMap<(RelayId, SocketAddr), (Arc<LinkMeter>, [u64; 2])>);

impl RelayedMeters {
    pub(super) fn insert(&self, relay: RelayId, peer: SocketAddr, meter: Arc<LinkMeter>) {
        self.0.insert((relay, peer), (meter, [0; 2]));
    }

    pub(super) fn remove(&self, relay: RelayId, peer: SocketAddr) {
        self.0.remove(&(relay, peer));
    }

    pub(super) fn report(&self, relay: RelayId, Usage { peer, to_edge, from_edge }: Usage) {
        if let Some((meter, reported)) = self.0.get_mut(&(relay, peer)).as_deref_mut() {
            let [to_before, from_before] = std::mem::replace(reported, [to_edge, from_edge]);
            meter.add([to_edge.saturating_sub(to_before), from_edge.saturating_sub(from_before)]);
        }
    }
}
