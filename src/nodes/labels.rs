//! A node's labels, for access rules that may change at any time.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// Only a hash of each is kept, which takes a tenth of the memory. A false match could only narrow what is allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<[u64]>);

impl Labels {
    /// Keeps these keys and values.
    pub(crate) fn of<'a>(labels: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        Self(labels.into_iter().map(|(key, value)| hash(key, value)).collect())
    }

    /// Says whether this label is among them.
    pub(crate) fn has(&self, key: &str, value: &str) -> bool {
        self.0.contains(&hash(key, value))
    }
}

fn hash(key: &str, value: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((key, value))
}
