//! Telling subscribers which keys have changed.
//!
//! Repeats of a key merge. So a slow subscriber misses nothing, and holds at most one entry for each key.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// The announcing end of a feed of changed keys.
pub(crate) struct Changes<Key> {
    subscribers: Mutex<Vec<Weak<Unseen<Key>>>>,
}

struct Unseen<Key> {
    keys: Mutex<BTreeSet<Key>>,
    added: Notify,
}

/// The keys that have changed since one subscriber last looked.
pub struct Subscription<Key>(Arc<Unseen<Key>>);

impl<Key> Default for Changes<Key> {
    fn default() -> Self {
        Self { subscribers: Mutex::default() }
    }
}

impl<Key: Clone + Ord> Changes<Key> {
    /// Starts a subscription to what changes from now on.
    pub(crate) fn subscribe(&self) -> Subscription<Key> {
        let unseen = Arc::new(Unseen { keys: Mutex::default(), added: Notify::new() });
        self.subscribers.lock().push(Arc::downgrade(&unseen));
        Subscription(unseen)
    }

    /// Tells every subscriber that `key` has changed.
    pub(crate) fn announce(&self, key: &Key) {
        let tell = |unseen: Arc<Unseen<Key>>| {
            unseen.keys.lock().insert(key.clone());
            unseen.added.notify_one();
        };
        self.subscribers.lock().retain(|subscriber| subscriber.upgrade().map(tell).is_some());
    }
}

impl<Key> Subscription<Key> {
    /// Returns what has changed since the last call, which may be nothing.
    pub fn take(&mut self) -> BTreeSet<Key> {
        std::mem::take(&mut self.0.keys.lock())
    }

    /// Waits for at least one change. Safe to cancel.
    pub async fn next(&mut self) -> BTreeSet<Key> {
        loop {
            match self.take() {
                keys if keys.is_empty() => self.0.added.notified().await,
                keys => return keys,
            }
        }
    }
}
