//! Serving certificates: issued once on first use, renewed in the background, dropped with the node.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::{debug, warn};

use super::{Epoch, Issuer, Serving, Spec, Store, Subject};
use crate::nodes::Directory;
use crate::telemetry::{Metrics, Throttle};

/// How long a handshake waits for a better certificate when it has a usable one.
const PATIENCE: Duration = Duration::from_secs(2);
/// The fleet certificate is issued no more often than this, however many nodes join.
const FLEET_DEBOUNCE: Duration = Duration::from_secs(1);
const SWEEP: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
// Handshakes and renewals have separate limits, so that a handshake never waits behind renewals.
const CONCURRENT_FOR_HANDSHAKES: usize = 24;
const CONCURRENT_IN_BACKGROUND: usize = 8;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unavailable {
    #[error("certificates.fleet is off; turn it on, or run `edgegate relay` on the caller's host")]
    FleetOff,
    #[error("the node directory has no usable address for it")]
    NoAddress,
    #[error("it could not be issued: {0}")]
    Failed(String),
}

pub(crate) struct CertificateCache {
    directory: Arc<Directory>,
    issuer: Arc<dyn Issuer>,
    store: Option<Store>,
    /// `None` turns the fleet certificate off.
    fleet_limit: Option<usize>,
    fleet: Mutex<(Option<u64>, Option<Arc<Spec>>)>,
    slots: DashMap<Subject, Arc<Slot>>,
    for_handshakes: Arc<Semaphore>,
    in_background: Arc<Semaphore>,
    warnings: Throttle,
    metrics: Arc<Metrics>,
}

struct Slot {
    state: Mutex<State>,
    settled: Notify,
}

struct State {
    wanted: Arc<Spec>,
    current: Option<Arc<Serving>>,
    issuing_since: Option<Instant>,
    not_before: Instant,
    failures: u32,
    last_error: Option<String>,
}

impl State {
    fn unexpired(&self) -> Option<&Arc<Serving>> {
        self.current.as_ref().filter(|current| SystemTime::now() < current.not_after)
    }

    fn fitting(&self, epoch: Option<&Epoch>) -> Option<&Arc<Serving>> {
        self.unexpired().filter(|current| {
            current.spec == self.wanted && epoch.is_none_or(|epoch| current.epoch.as_ref() == Some(epoch))
        })
    }

    fn can_issue(&self) -> bool {
        self.issuing_since.is_none() && (self.failures == 0 || self.not_before <= Instant::now())
    }
}

impl CertificateCache {
    pub(crate) fn new(
        directory: Arc<Directory>,
        issuer: Arc<dyn Issuer>,
        store: Option<Store>,
        fleet_limit: Option<usize>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let stored = store.as_ref().map(Store::load).transpose()?.unwrap_or_default();
        let cache = Self {
            directory,
            issuer,
            store,
            fleet_limit,
            fleet: Mutex::default(),
            slots: DashMap::new(),
            for_handshakes: Arc::new(Semaphore::new(CONCURRENT_FOR_HANDSHAKES)),
            in_background: Arc::new(Semaphore::new(CONCURRENT_IN_BACKGROUND)),
            warnings: Throttle::default(),
            metrics,
        };
        for serving in stored {
            let slot = cache.slot_wanting(serving.spec.clone());
            slot.state.lock().current = Some(Arc::new(serving));
        }
        Ok(Arc::new(cache))
    }

    /// With nothing usable cached this waits for the issuer, so the caller sets the deadline.
    pub(crate) async fn get(self: &Arc<Self>, subject: &Subject) -> Result<Arc<Serving>, Unavailable> {
        // While nodes keep changing, each new certificate is already outdated. So the wait does not start again.
        let mut first_deadline = None;
        loop {
            let slot = self.slot_wanting(self.spec(subject)?);
            let settled = slot.settled.notified();
            let fallback = {
                let mut state = slot.state.lock();
                if let Some(fitting) = state.fitting(self.issuer.epoch().as_ref()) {
                    return Ok(fitting.clone());
                }
                if state.can_issue() {
                    self.start_issuing(&slot, &mut state, None);
                }
                match (state.issuing_since, state.unexpired().cloned()) {
                    (Some(since), last_good) => last_good.map(|last_good| (since + PATIENCE, last_good)),
                    (None, Some(last_good)) => return Ok(last_good),
                    (None, None) => return Err(Unavailable::Failed(state.last_error.clone().unwrap_or_default())),
                }
            };
            let Some((deadline, last_good)) = fallback else {
                settled.await;
                continue;
            };
            if timeout_at(*first_deadline.get_or_insert(deadline), settled).await.is_err() {
                return Ok(last_good);
            }
        }
    }

    /// Has the certificate issued in the background, before a handshake needs it.
    pub(crate) fn ask_ahead(&self, subject: &Subject) {
        if let Ok(spec) = self.spec(subject) {
            self.slot_wanting(spec);
        }
    }

    /// When the cached certificate expires, and why the last attempt to replace it failed.
    pub(crate) fn status(&self, subject: &Subject) -> (Option<SystemTime>, Option<String>) {
        self.slots.get(subject).map_or((None, None), |slot| {
            let state = slot.state.lock();
            (state.current.as_ref().map(|current| current.not_after), state.last_error.clone())
        })
    }

    pub(crate) fn earliest_expiry(&self) -> Option<SystemTime> {
        self.slots.iter().filter_map(|slot| Some(slot.state.lock().current.as_ref()?.not_after)).min()
    }

    pub(crate) async fn maintain(self: Arc<Self>) {
        self.directory.completed().await;
        let mut generation = self.directory.address_generation();
        generation.mark_changed();
        loop {
            let next_sweep = Instant::now() + SWEEP;
            if generation.has_changed().unwrap_or(false) {
                generation.mark_unchanged();
                self.follow_directory().await;
            }
            timeout_at(next_sweep, self.renew_due()).await.ok();
            sleep_until(next_sweep).await;
        }
    }

    async fn follow_directory(&self) {
        let subjects: Vec<_> = self.slots.iter().map(|slot| slot.key().clone()).collect();
        for subject in subjects {
            if let Ok(spec) = self.spec(&subject) {
                self.slot_wanting(spec);
                continue;
            }
            self.slots.remove(&subject);
            if let Some(store) = &self.store {
                store.remove(&subject).await;
            }
        }
    }

    async fn renew_due(self: &Arc<Self>) {
        let (epoch, now) = (self.issuer.epoch(), SystemTime::now());
        let is_due = |state: &State| {
            state.can_issue() && state.fitting(epoch.as_ref()).is_none_or(|current| current.renew_at <= now)
        };
        let due: Vec<_> =
            self.slots.iter().filter(|slot| is_due(&slot.state.lock())).map(|slot| slot.clone()).collect();
        for slot in due {
            let Ok(permit) = self.in_background.clone().acquire_owned().await else { return };
            let mut state = slot.state.lock();
            if is_due(&state) {
                self.start_issuing(&slot, &mut state, Some(permit));
            }
        }
    }

    /// In a task of its own, so that it outlives a handshake that gives up.
    fn start_issuing(self: &Arc<Self>, slot: &Arc<Slot>, state: &mut State, permit: Option<OwnedSemaphorePermit>) {
        state.issuing_since = Some(Instant::now());
        let (cache, slot, not_before) = (self.clone(), slot.clone(), state.not_before);
        tokio::spawn(async move {
            if not_before > Instant::now() {
                sleep_until(not_before).await;
            }
            let _permit = match permit {
                Some(permit) => Some(permit),
                None => cache.for_handshakes.clone().acquire_owned().await.ok(),
            };
            let (spec, started) = (slot.state.lock().wanted.clone(), Instant::now());
            let outcome = cache.issue(&spec).await;
            cache.settle(&mut slot.state.lock(), started, outcome);
            slot.settled.notify_waiters();
        });
    }

    async fn issue(&self, spec: &Arc<Spec>) -> anyhow::Result<Serving> {
        let issued = self.issuer.issue(spec).await?;
        let now = SystemTime::now();
        let record = self.store.as_ref().map(|store| (store, Store::record(&issued, now)));
        let mut serving = Serving::new(issued, now)?;
        anyhow::ensure!(serving.spec == *spec, "the signer changed the subject or the SANs: {}", serving.describe());
        // Sharing the allocation makes the comparison on each handshake one of pointers.
        serving.spec = spec.clone();
        if let Some((store, record)) = record {
            store.save(&spec.subject, record).await;
        }
        Ok(serving)
    }

    fn settle(&self, state: &mut State, started: Instant, outcome: anyhow::Result<Serving>) {
        Metrics::count_result(&self.metrics.issuances, outcome.is_ok());
        state.issuing_since = None;
        match outcome {
            Ok(serving) => {
                debug!("issued {}: {}", serving.spec.subject, serving.describe());
                if serving.spec.subject == Subject::Fleet {
                    state.not_before = started + FLEET_DEBOUNCE;
                }
                (state.current, state.failures, state.last_error) = (Some(Arc::new(serving)), 0, None);
            }
            Err(error) => {
                let backoff = Duration::from_secs(1 << state.failures.min(5)).min(MAX_BACKOFF);
                if self.warnings.allow() {
                    warn!("cannot get {}: {error:#}; trying again in {backoff:?}", state.wanted.subject);
                }
                state.failures = state.failures.saturating_add(1);
                state.not_before = Instant::now() + backoff;
                state.last_error = Some(format!("{error:#}"));
            }
        }
    }

    fn slot_wanting(&self, spec: Arc<Spec>) -> Arc<Slot> {
        let empty = || State {
            wanted: spec.clone(),
            current: None,
            issuing_since: None,
            not_before: Instant::now(),
            failures: 0,
            last_error: None,
        };
        let slot = (self.slots.entry(spec.subject.clone()))
            .or_insert_with(|| Arc::new(Slot { state: Mutex::new(empty()), settled: Notify::new() }))
            .clone();
        let mut state = slot.state.lock();
        if state.wanted != spec {
            state.wanted = spec;
        }
        drop(state);
        slot
    }

    fn spec(&self, subject: &Subject) -> Result<Arc<Spec>, Unavailable> {
        match subject {
            Subject::Fleet => self.fleet_spec(self.fleet_limit.ok_or(Unavailable::FleetOff)?),
            _ => Spec::allowed(subject, &self.directory).map(Arc::new),
        }
        .ok_or(Unavailable::NoAddress)
    }

    fn fleet_spec(&self, limit: usize) -> Option<Arc<Spec>> {
        let generation = Some(*self.directory.address_generation().borrow());
        let mut fleet = self.fleet.lock();
        if fleet.0 != generation {
            let mut spec = Spec::allowed(&Subject::Fleet, &self.directory);
            if let Some(Spec { addresses, .. }) = &mut spec {
                if addresses.len() > limit && self.warnings.allow() {
                    warn!(
                        "the fleet certificate holds {limit} of {} edge addresses (limits.fleetAddresses); \
                         run `edgegate relay` beside the API server, which gives every node its own certificate",
                        addresses.len()
                    );
                }
                addresses.truncate(limit);
            }
            if fleet.1.as_deref() != spec.as_ref() {
                fleet.1 = spec.map(Arc::new);
            }
            fleet.0 = generation;
        }
        fleet.1.clone()
    }
}

#[cfg(test)]
mod tests;
