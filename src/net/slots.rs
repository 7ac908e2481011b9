//! A limited number of slots, of which no single holder can take all.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;

/// One holder may have this many slots for each one that it leaves to the others.
const HELD_PER_FREE: usize = 3;

/// The slots of one limit, and who holds them.
pub(crate) struct Slots<Holder> {
    table: Mutex<Table<Holder>>,
}

struct Table<Holder> {
    free: usize,
    held: HashMap<Holder, usize>,
}

/// One slot that has been taken. Dropping it gives the slot back.
pub(crate) struct Slot<Holder: Eq + Hash> {
    slots: Arc<Slots<Holder>>,
    holder: Holder,
}

impl<Holder: Clone + Eq + Hash> Slots<Holder> {
    /// Makes `count` free slots.
    pub(crate) fn new(count: usize) -> Arc<Self> {
        Arc::new(Self { table: Mutex::new(Table { free: count, held: HashMap::new() }) })
    }

    /// Takes a slot, or returns `None` if the holder has its share already.
    pub(crate) fn take(self: &Arc<Self>, holder: Holder) -> Option<Slot<Holder>> {
        let Table { free, held } = &mut *self.table.lock();
        if held.get(&holder).copied().unwrap_or(0) >= HELD_PER_FREE * *free {
            return None;
        }
        *free -= 1;
        *held.entry(holder.clone()).or_default() += 1;
        Some(Slot { slots: self.clone(), holder })
    }
}

impl<Holder: Eq + Hash> Drop for Slot<Holder> {
    fn drop(&mut self) {
        let Table { free, held } = &mut *self.slots.table.lock();
        *free += 1;
        match held.get_mut(&self.holder) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(held.remove(&self.holder)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_holder_leaves_a_quarter_of_what_was_free_and_all_comes_back() {
        let slots = Slots::new(64);
        for _ in 0..2 {
            let held = [1, 2, 3, 4, 5].map(|holder| std::iter::from_fn(|| slots.take(holder)).collect::<Vec<_>>());
            assert_eq!(held.each_ref().map(Vec::len), [48, 12, 3, 1, 0]);
        }
        assert!(slots.table.lock().held.is_empty());
    }
}
