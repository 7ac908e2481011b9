//! Batch certificates, which serve many nodes while each waits for its own.
//!
//! Kubernetes signs about 20 certificates a second, and a scraper dials every node at once. So when handshakes
//! queue for the signer, one request names hundreds of the waiting nodes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::warn;

use super::CertificateCache;
use super::slot::{Slot, State};
use crate::pki::{Serving, Spec, Subject};
use crate::telemetry::Metrics;

/// How many batches may be with the signer at once.
const LANES: u8 = 8;
/// A batch starts no sooner than this after the one before, so that it has time to fill.
const GATHER: Duration = Duration::from_millis(250);
/// The bytes of its names. Go before 1.23 takes no certificate over 64 KiB.
const FULL_AT: usize = 16 << 10;

/// Holds each slot once at most.
#[derive(Default)]
pub(super) struct Waiting {
    slots: Mutex<VecDeque<Arc<Slot>>>,
    added: Notify,
    gathering: tokio::sync::Mutex<()>,
}

impl Waiting {
    pub(super) fn join(&self, slot: &Arc<Slot>, state: &mut State) {
        if state.wanted.subject != Subject::Fleet && !std::mem::replace(&mut state.awaits_batch, true) {
            self.slots.lock().push_back(slot.clone());
            self.added.notify_one();
        }
    }

    async fn next_batch(&self, lane: u8) -> (Spec, Vec<Arc<Slot>>) {
        let _turn = self.gathering.lock().await;
        while self.slots.lock().is_empty() {
            self.added.notified().await;
        }
        sleep(GATHER).await;
        let (mut addresses, mut members, mut size) = (Vec::new(), Vec::new(), 0);
        while size < FULL_AT {
            let Some(slot) = self.slots.lock().pop_front() else { break };
            let wanted = slot.state.lock().wanted.clone();
            size += wanted.addresses.iter().map(|address| address.to_string().len() + 2).sum::<usize>();
            addresses.extend_from_slice(&wanted.addresses);
            members.push(slot);
        }
        addresses.sort();
        addresses.dedup();
        (Spec { subject: Subject::Batch(lane), addresses }, members)
    }
}

impl CertificateCache {
    pub(super) async fn issue_batches(&self) {
        let Some(waiting) = &self.batches else { return };
        let lane = async |lane| {
            loop {
                let (spec, members) = waiting.next_batch(lane).await;
                let serving = self.issue_batch(&spec).await;
                for slot in members {
                    let mut state = slot.state.lock();
                    state.awaits_batch = false;
                    if serving.is_some() && state.unexpired().is_none() {
                        state.current.clone_from(&serving);
                        slot.settled.notify_waiters();
                    }
                }
            }
        };
        join_all((0..LANES).map(lane)).await;
    }

    /// It is never stored, and never renewed.
    async fn issue_batch(&self, spec: &Spec) -> Option<Arc<Serving>> {
        let outcome = self.issuer.issue(spec).await.and_then(|issued| Serving::new(issued, SystemTime::now()));
        Metrics::count_result(&self.metrics.issuances, outcome.is_ok());
        if let Err(error) = &outcome
            && self.warnings.allow()
        {
            warn!("cannot get {}: {error:#}; its nodes wait for their own", spec.subject);
        }
        outcome.ok().map(Arc::new)
    }
}
