//! Remembering keys for a fixed time.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The keys that were noted lately, each with its time.
pub(crate) struct Recent<Key> {
    memory: Duration,
    /// With the time of the last sweep.
    noted: Mutex<(HashMap<Key, Instant>, Instant)>,
}

impl<Key: Eq + Hash> Recent<Key> {
    /// Makes an empty set, which forgets each key after `memory`, and frees it within twice that.
    pub(crate) fn new(memory: Duration) -> Self {
        Self { memory, noted: Mutex::new((HashMap::new(), Instant::now())) }
    }

    /// Notes `key` as seen now.
    pub(crate) fn note(&self, key: Key) {
        let (noted, swept) = &mut *self.noted.lock();
        if swept.elapsed() >= self.memory {
            noted.retain(|_, when| when.elapsed() < self.memory);
            *swept = Instant::now();
        }
        noted.insert(key, Instant::now());
    }

    /// Forgets `key`, and says whether it was known.
    pub(crate) fn take(&self, key: &Key) -> bool {
        self.noted.lock().0.remove(key).is_some_and(|when| when.elapsed() < self.memory)
    }

    /// Returns how long ago `key` was noted, unless it is forgotten.
    pub(crate) fn age(&self, key: &Key) -> Option<Duration> {
        self.noted.lock().0.get(key).map(Instant::elapsed).filter(|age| *age < self.memory)
    }
}
