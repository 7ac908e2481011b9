//! A sorted set of node names that is cheap to copy.
//!
//! Most addresses belong to one node, which then costs no allocation. Some are shared by thousands of sites.

use std::ops::Deref;
use std::sync::Arc;

use crate::wire::NodeName;

/// One node name or several.
#[derive(Clone, Debug)]
pub enum Names {
    One(NodeName),
    Many(Arc<Vec<NodeName>>),
}

impl Names {
    /// Says whether `name` is in the set.
    pub fn includes(&self, name: &NodeName) -> bool {
        self.binary_search(name).is_ok()
    }

    /// Returns the names that both sets have, or `None` if there is none.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        if std::ptr::eq::<[NodeName]>(&raw const **self, &raw const **other) {
            return Some(self.clone());
        }
        let (fewer, more) = if self.len() <= other.len() { (self, other) } else { (other, self) };
        let common: Vec<_> = fewer.iter().filter(|name| more.includes(name)).cloned().collect();
        (!common.is_empty()).then(|| Self::Many(Arc::new(common)))
    }

    pub(super) fn insert(&mut self, name: &NodeName) {
        if let Err(position) = self.binary_search(name) {
            self.edit(|names| names.insert(position, name.clone()));
        }
    }

    pub(super) fn remove(&mut self, name: &NodeName) {
        if let Ok(position) = self.binary_search(name) {
            self.edit(|names| drop(names.remove(position)));
        }
    }

    fn edit(&mut self, change: impl FnOnce(&mut Vec<NodeName>)) {
        if let Self::One(only) = self {
            *self = Self::Many(Arc::new(vec![only.clone()]));
        }
        if let Self::Many(names) = self {
            change(Arc::make_mut(names));
        }
    }
}

impl Deref for Names {
    type Target = [NodeName];

    fn deref(&self) -> &[NodeName] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
        }
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Names {}

/// How many names [`some_names`] lists.
pub(crate) const NAMES_SHOWN: usize = 10;

/// Lists the first few names for a message, as in `a, b, …`.
pub(crate) fn some_names<'a>(names: impl IntoIterator<Item = &'a NodeName>) -> String {
    let mut names = names.into_iter().map(NodeName::as_str);
    let shown: Vec<_> = names.by_ref().take(NAMES_SHOWN).collect();
    shown.join(", ") + if names.next().is_some() { ", …" } else { "" }
}
