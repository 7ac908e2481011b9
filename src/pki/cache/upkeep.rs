//! The cache's background work: following the directory, and renewing what is due.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until, timeout_at};

use super::CertificateCache;
use super::agenda::Agenda;
use super::slot::State;
use crate::pki::Subject;

pub(super) const SWEEP: Duration = Duration::from_secs(1);
/// How often a certificate that another replica should renew is looked at, in case that one has gone.
pub(super) const DUTY_CHECK: Duration = Duration::from_secs(15);

/// Renewals follow the wall clock, as certificates do. Pauses between attempts do not.
#[derive(Default)]
pub(super) struct Schedule {
    renewals: Agenda<SystemTime>,
    attempts: Agenda<Instant>,
}

impl Schedule {
    fn forget(&mut self, subject: &Subject) {
        self.renewals.remove(subject);
        self.attempts.remove(subject);
    }

    fn pop_due(&mut self) -> Option<Subject> {
        self.renewals.pop_due(SystemTime::now()).or_else(|| self.attempts.pop_due(Instant::now()))
    }
}

impl CertificateCache {
    /// Follows the directory and renews certificates, for ever.
    pub async fn maintain(self: Arc<Self>) {
        self.directory.completed().await;
        self.store.loaded().await;
        let mut nodes = self.directory.changes();
        let mut addresses = self.directory.address_changes();
        let mut known_epoch = None;
        loop {
            let next_sweep = Instant::now() + SWEEP;
            let epoch = Some(self.issuer.epoch());
            // Only the first sweep and a new CA concern every certificate.
            let changed: Vec<_> = match std::mem::replace(&mut known_epoch, epoch) == known_epoch {
                true => (nodes.take().into_iter().map(Subject::Node))
                    .chain(addresses.take().into_iter().map(Subject::Shared))
                    .chain([Subject::Fleet])
                    .collect(),
                false => self.slots.iter().map(|slot| slot.key().clone()).collect(),
            };
            for subject in changed {
                self.follow_directory(&subject).await;
                tokio::task::consume_budget().await;
            }
            timeout_at(next_sweep, self.issue_what_is_due()).await.ok();
            sleep_until(next_sweep).await;
        }
    }

    async fn follow_directory(&self, subject: &Subject) {
        if !self.slots.contains_key(subject) {
            return;
        }
        if let Ok(spec) = self.spec(subject) {
            return self.plan(&self.slot_wanting(spec).state.lock());
        }
        self.slots.remove(subject);
        self.schedule.lock().forget(subject);
        self.store.remove(subject).await;
    }

    async fn issue_what_is_due(self: &Arc<Self>) {
        while let Ok(permit) = self.in_background.clone().acquire_owned().await {
            let Some(subject) = self.schedule.lock().pop_due() else { return };
            // A handshake can make a slot just after its node's removal was handled.
            self.follow_directory(&subject).await;
            let Some(slot) = self.slots.get(&subject).map(|slot| slot.clone()) else { continue };
            let mut state = slot.state.lock();
            match state.can_issue() && state.good_until(self.issuer.epoch().as_ref()).is_none() {
                true if self.store.is_left_to_another(&subject) && !state.is_overdue() => {
                    self.schedule.lock().attempts.set(&subject, Instant::now() + DUTY_CHECK);
                }
                true => self.start_issuing(&slot, &mut state, permit),
                false => self.plan(&state),
            }
        }
    }

    /// Notes when the slot next needs work. One that is being issued is planned when that ends.
    pub(super) fn plan(&self, state: &State) {
        let subject = &state.wanted.subject;
        let good_until = state.good_until(self.issuer.epoch().as_ref());
        let mut schedule = self.schedule.lock();
        schedule.forget(subject);
        match good_until {
            _ if state.issuing_since.is_some() => {}
            Some(renew_at) => schedule.renewals.set(subject, renew_at),
            None => schedule.attempts.set(subject, state.not_before),
        }
    }
}
