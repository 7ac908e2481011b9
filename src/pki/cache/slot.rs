//! What the cache holds for one subject.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::pki::{Epoch, Serving, Spec};

pub(super) struct Slot {
    pub state: Mutex<State>,
    pub settled: Notify,
}

pub(super) struct State {
    pub wanted: Arc<Spec>,
    pub current: Option<Arc<Serving>>,
    pub issuing_since: Option<Instant>,
    pub not_before: Instant,
    pub failures: usize,
    pub last_error: Option<String>,
}

impl Slot {
    pub(super) fn new(wanted: Arc<Spec>, current: Option<Arc<Serving>>) -> Arc<Self> {
        let state =
            State { wanted, current, issuing_since: None, not_before: Instant::now(), failures: 0, last_error: None };
        Arc::new(Self { state: Mutex::new(state), settled: Notify::new() })
    }
}

/// Says whether a certificate is valid, has the wanted names, and comes from the current CA.
pub(super) fn fits(serving: &Serving, wanted: &Arc<Spec>, epoch: Option<&Epoch>) -> bool {
    SystemTime::now() < serving.not_after
        && serving.spec == *wanted
        && epoch.is_none_or(|epoch| serving.epoch.as_ref() == Some(epoch))
}

impl State {
    pub(super) fn take(&mut self, serving: Serving) {
        self.current = Some(Arc::new(serving));
        self.failures = 0;
        self.last_error = None;
    }

    /// Whether half the time between the renewal that was due and the expiry has gone.
    pub(super) fn is_overdue(&self) -> bool {
        self.current.as_ref().is_some_and(|current| {
            let spare = current.not_after.duration_since(current.renew_at).unwrap_or_default();
            SystemTime::now() > current.renew_at + spare / 2
        })
    }

    pub(super) fn unexpired(&self) -> Option<&Arc<Serving>> {
        self.current.as_ref().filter(|current| SystemTime::now() < current.not_after)
    }

    pub(super) fn fitting(&self, epoch: Option<&Epoch>) -> Option<&Arc<Serving>> {
        self.current.as_ref().filter(|current| fits(current, &self.wanted, epoch))
    }

    /// When the certificate in hand is to be renewed. `None` if a new one is needed now.
    pub(super) fn good_until(&self, epoch: Option<&Epoch>) -> Option<SystemTime> {
        self.fitting(epoch).map(|current| current.renew_at).filter(|renew_at| SystemTime::now() < *renew_at)
    }

    pub(super) fn can_issue(&self) -> bool {
        self.issuing_since.is_none() && (self.failures == 0 || self.not_before <= Instant::now())
    }
}
