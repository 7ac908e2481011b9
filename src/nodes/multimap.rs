//! A map from each key to a few values.

use std::collections::HashMap;
use std::hash::Hash;

/// A map from each key to a few values. A key with none takes no memory.
pub(crate) struct Multimap<Key, Value>(HashMap<Key, Vec<Value>>);

impl<Key, Value> Default for Multimap<Key, Value> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<Key: Eq + Hash, Value: PartialEq> Multimap<Key, Value> {
    /// Returns the values under `key`.
    pub(crate) fn get(&self, key: &Key) -> &[Value] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    /// Returns the keys that have a value.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }

    /// Adds a value under `key`.
    pub(crate) fn insert(&mut self, key: Key, value: Value) {
        self.0.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(value);
    }

    /// Removes the values under `key` that equal `value`.
    pub(crate) fn remove(&mut self, key: &Key, value: &Value) {
        let Some(values) = self.0.get_mut(key) else { return };
        values.retain(|other| other != value);
        if values.is_empty() {
            self.0.remove(key);
        }
    }
}
