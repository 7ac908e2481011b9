//! Serving certificates: issued once, ahead or on first use, renewed in the background, dropped with the node.

mod agenda;
mod progress;
mod slot;
mod upkeep;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::{debug, warn};

use self::slot::{Slot, State, fits};
use super::{Issuer, Serving, Spec, Store, Subject};
use crate::auth::Turns;
use crate::kube::Backoff;
use crate::nodes::Directory;
use crate::telemetry::{Metrics, Throttle};

/// How long a handshake waits for a better certificate when it has a usable one.
const PATIENCE: Duration = Duration::from_secs(2);
/// The fleet certificate is issued no more often than this, however many nodes join.
const FLEET_DEBOUNCE: Duration = Duration::from_secs(1);
const RETRIES: Backoff = Backoff { first: Duration::from_secs(1), factor: 2.0, longest: Duration::from_secs(30) };
// Handshakes have a limit of their own, so that none waits behind the certificates that are asked for ahead.
// The signer works through its queue in order, 20 a second, so neither a scraper nor the background may make it long.
const CONCURRENT_FOR_HANDSHAKES: usize = 24;
const CONCURRENT_FOR_ONE_CALLER: usize = 3;
const CONCURRENT_IN_BACKGROUND: usize = 4;
/// More than the signer serves within a handshake's deadline. Further ones would only fill the kubelet port's table of
/// new connections, and hold up other callers.
const WAITING_FOR_ONE_CALLER: usize = 256;

/// Why there is no certificate to show.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("certificates.fleet is off; turn it on, or run `edgegate relay` on the caller's host")]
    FleetOff,
    #[error("the node directory has no usable address for it")]
    NoAddress,
    #[error(
        "it is not signed yet, and {WAITING_FOR_ONE_CALLER} handshakes from this address already wait for the signer"
    )]
    Queued,
    #[error("it could not be issued: {0}")]
    Failed(String),
}

/// The serving certificates of the nodes and of the fleet.
pub struct CertificateCache {
    directory: Arc<Directory>,
    issuer: Arc<dyn Issuer>,
    store: Store,
    /// `None` turns the fleet certificate off.
    fleet_limit: Option<usize>,
    fleet: Mutex<(Option<u64>, Option<Arc<Spec>>)>,
    slots: DashMap<Subject, Arc<Slot>>,
    schedule: Mutex<upkeep::Schedule>,
    callers: Turns<IpAddr>,
    for_handshakes: Arc<Semaphore>,
    in_background: Arc<Semaphore>,
    warnings: Throttle,
    metrics: Arc<Metrics>,
}

impl CertificateCache {
    /// Makes the cache, with what `store` holds. Without `fleet_limit` there is no fleet certificate.
    pub fn new(
        directory: Arc<Directory>,
        issuer: Arc<dyn Issuer>,
        store: Store,
        fleet_limit: Option<usize>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let stored = if let Store::Folder(folder) = &store { folder.load()? } else { Vec::new() };
        let slot_of =
            |serving: Serving| (serving.spec.subject.clone(), Slot::new(serving.spec.clone(), Some(serving.into())));
        Ok(Arc::new(Self {
            directory,
            issuer,
            store,
            fleet_limit,
            fleet: Mutex::default(),
            slots: stored.into_iter().map(slot_of).collect(),
            schedule: Mutex::default(),
            callers: Turns::new(CONCURRENT_FOR_ONE_CALLER),
            for_handshakes: Arc::new(Semaphore::new(CONCURRENT_FOR_HANDSHAKES)),
            in_background: Arc::new(Semaphore::new(CONCURRENT_IN_BACKGROUND)),
            warnings: Throttle::default(),
            metrics,
        }))
    }

    /// Returns the certificate for `subject`, to a handshake with `caller`. With nothing usable cached this waits for
    /// the issuer, so the handshake sets the deadline.
    pub async fn get(self: &Arc<Self>, subject: &Subject, caller: IpAddr) -> Result<Arc<Serving>, Unavailable> {
        self.store.loaded().await;
        // While nodes keep changing, each new certificate is already outdated. So the wait does not start again.
        let mut first_deadline = None;
        let mut turn = None;
        loop {
            let slot = self.slot_wanting(self.spec(subject)?);
            let settled = slot.settled.notified();
            let (needs_turn, fallback) = {
                let mut state = slot.state.lock();
                if let Some(fitting) = state.fitting(self.issuer.epoch().as_ref()) {
                    return Ok(fitting.clone());
                }
                if let Some(turn) = turn.take().filter(|_| state.can_issue()) {
                    self.start_issuing(&slot, &mut state, turn);
                }
                let last_good = state.unexpired().cloned();
                let Some(since) = state.issuing_since.or(state.can_issue().then(Instant::now)) else {
                    return last_good.ok_or_else(|| Unavailable::Failed(state.last_error.clone().unwrap_or_default()));
                };
                (state.issuing_since.is_none(), last_good.map(|last_good| (since + PATIENCE, last_good)))
            };
            if needs_turn && self.callers.queued(&caller) >= WAITING_FOR_ONE_CALLER {
                return fallback.map(|(_, last_good)| last_good).ok_or(Unavailable::Queued);
            }
            // The handshake itself waits for the turn, so one that gives up holds up no other.
            let next_step = async {
                tokio::select! {
                    () = settled => None,
                    turn = async { (self.callers.wait(caller).await, self.for_handshakes.clone().acquire_owned().await) },
                        if needs_turn => Some(turn),
                }
            };
            turn = match fallback {
                None => next_step.await,
                Some((deadline, last_good)) => {
                    match timeout_at(*first_deadline.get_or_insert(deadline), next_step).await {
                        Ok(turn) => turn,
                        Err(_) => return Ok(last_good),
                    }
                }
            };
        }
    }

    /// Takes a certificate that another gateway has had signed, if it fits the node better than ours, or as well and is
    /// newer.
    pub(crate) fn adopt(&self, serving: Serving) {
        let (wanted, epoch) = (self.spec(&serving.spec.subject).ok(), self.issuer.epoch());
        let rank =
            |it: &Serving| (wanted.as_ref().is_some_and(|wanted| fits(it, wanted, epoch.as_ref())), it.issued_at);
        let new_slot = || Slot::new(serving.spec.clone(), None);
        let slot = self.slots.entry(serving.spec.subject.clone()).or_insert_with(new_slot).clone();
        let mut state = slot.state.lock();
        if state.current.as_ref().is_none_or(|current| rank(current) < rank(&serving)) {
            state.take(serving);
            self.plan(&state);
            slot.settled.notify_waiters();
        }
    }

    /// Returns every certificate in hand.
    pub(super) fn held(&self) -> Vec<Arc<Serving>> {
        self.slots.iter().filter_map(|slot| slot.state.lock().current.clone()).collect()
    }

    /// Says whether the stored certificates have been read.
    pub(crate) fn is_loaded(&self) -> bool {
        self.store.is_loaded()
    }

    /// Has the certificate issued in the background, before a handshake needs it.
    pub(crate) fn ask_ahead(&self, subject: &Subject) {
        if let Ok(spec) = self.spec(subject) {
            self.slot_wanting(spec);
        }
    }

    /// Returns when the cached certificate expires, and why the last attempt to replace it failed.
    pub(crate) fn status(&self, subject: &Subject) -> (Option<SystemTime>, Option<String>) {
        self.slots.get(subject).map_or((None, None), |slot| {
            let state = slot.state.lock();
            (state.current.as_ref().map(|current| current.not_after), state.last_error.clone())
        })
    }

    /// Returns when the first of the cached certificates expires.
    pub(crate) fn earliest_expiry(&self) -> Option<SystemTime> {
        self.slots.iter().filter_map(|slot| Some(slot.state.lock().current.as_ref()?.not_after)).min()
    }

    /// In a task of its own, so that it outlives a handshake that gives up. `turn` is held until the issuer answers.
    fn start_issuing(self: &Arc<Self>, slot: &Arc<Slot>, state: &mut State, turn: impl Send + 'static) {
        state.issuing_since = Some(Instant::now());
        let cache = self.clone();
        let slot = slot.clone();
        let not_before = state.not_before;
        tokio::spawn(async move {
            if not_before > Instant::now() {
                sleep_until(not_before).await;
            }
            let spec = slot.state.lock().wanted.clone();
            let started = Instant::now();
            let outcome = cache.issue(&spec).await;
            drop(turn);
            let issued = cache.settle(&mut slot.state.lock(), started, outcome);
            slot.settled.notify_waiters();
            if let Some(issued) = issued {
                cache.store.save(&issued).await;
            }
        });
    }

    async fn issue(&self, spec: &Arc<Spec>) -> anyhow::Result<Serving> {
        let mut serving = Serving::new(self.issuer.issue(spec).await?, SystemTime::now())?;
        anyhow::ensure!(serving.spec == *spec, "the signer changed the subject or the SANs: {}", serving.describe());
        // Sharing the allocation makes the comparison on each handshake one of pointers.
        serving.spec = spec.clone();
        Ok(serving)
    }

    /// Returns the new certificate, if there is one.
    fn settle(&self, state: &mut State, started: Instant, outcome: anyhow::Result<Serving>) -> Option<Arc<Serving>> {
        Metrics::count_result(&self.metrics.issuances, &outcome);
        state.issuing_since = None;
        match outcome {
            Ok(serving) => {
                debug!("issued {}: {}", serving.spec.subject, serving.describe());
                if serving.spec.subject == Subject::Fleet {
                    state.not_before = started + FLEET_DEBOUNCE;
                }
                state.take(serving);
            }
            Err(error) => {
                let backoff = RETRIES.pause(state.failures);
                if self.warnings.allow() {
                    warn!("cannot get {}: {error:#}; trying again in {backoff:?}", state.wanted.subject);
                }
                state.failures = state.failures.saturating_add(1);
                state.not_before = Instant::now() + backoff;
                state.last_error = Some(format!("{error:#}"));
            }
        }
        self.plan(state);
        state.current.clone().filter(|_| state.failures == 0)
    }

    fn slot_wanting(&self, spec: Arc<Spec>) -> Arc<Slot> {
        let mut is_new = false;
        let new_slot = || {
            is_new = true;
            Slot::new(spec.clone(), None)
        };
        let slot = self.slots.entry(spec.subject.clone()).or_insert_with(new_slot).clone();
        let mut state = slot.state.lock();
        if is_new || state.wanted != spec {
            state.wanted = spec;
            self.plan(&state);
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
            let mut spec = Spec::of_fleet(&self.directory, limit.saturating_add(1));
            if let Some(Spec { addresses, .. }) = &mut spec {
                if addresses.len() > limit && self.warnings.allow() {
                    warn!(
                        "the fleet certificate holds only the first {limit} edge addresses (limits.fleetAddresses); \
                         run `edgegate relay` beside the API server, which gives every node its own certificate"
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
