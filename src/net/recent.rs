//! Remembering keys for a fixed time.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The keys that were noted lately, each with its time and any value.
pub(crate) struct Recent<Key, Value = ()> {
    memory: Duration,
    noted: Mutex<Noted<Key, Value>>,
}

/// With the time of the last sweep.
type Noted<Key, Value> = (HashMap<Key, (Instant, Value)>, Instant);

impl<Key: Eq + Hash> Recent<Key> {
    /// Notes `key` as seen now.
    pub(crate) fn note(&self, key: Key) {
        self.note_with(key, ());
    }
}

impl<Key: Eq + Hash, Value> Recent<Key, Value> {
    /// Makes an empty set, which forgets each key after `memory`, and frees it within twice that.
    pub(crate) fn new(memory: Duration) -> Self {
        Self { memory, noted: Mutex::new((HashMap::new(), Instant::now())) }
    }

    /// Notes `key` as seen now, with a value for `take`.
    pub(crate) fn note_with(&self, key: Key, value: Value) {
        let (noted, swept) = &mut *self.noted.lock();
        if swept.elapsed() >= self.memory {
            noted.retain(|_, (when, _)| when.elapsed() < self.memory);
            *swept = Instant::now();
        }
        noted.insert(key, (Instant::now(), value));
    }

    /// Forgets `key`, and returns its value if it was known.
    pub(crate) fn take(&self, key: &Key) -> Option<Value> {
        let (when, value) = self.noted.lock().0.remove(key)?;
        (when.elapsed() < self.memory).then_some(value)
    }

    /// Returns how long ago `key` was noted, unless it is forgotten.
    pub(crate) fn age(&self, key: &Key) -> Option<Duration> {
        self.noted.lock().0.get(key).map(|(when, _)| when.elapsed()).filter(|age| *age < self.memory)
    }
}
