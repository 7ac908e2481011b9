//! A cache of answers that expire. Each is fetched once, however many callers wait for it.
//!
//! moka is not used, because it evicts entries when it is full, and here a flood of bad tokens must not push out
//! the good ones.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

const SWEEP_EVERY: Duration = Duration::from_secs(30);

/// A digest of the question, so that no token stays in memory.
pub(super) type Key = [u8; 32];
type Cell<V> = Arc<OnceCell<(V, Instant)>>;

pub(super) struct ExpiringCache<V> {
    capacity: usize,
    entries: Mutex<(HashMap<Key, Cell<V>>, Instant)>,
}

impl<V: Clone> ExpiringCache<V> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, entries: Mutex::new((HashMap::new(), Instant::now())) }
    }

    /// `fetch` gives the answer and how long it holds.
    pub(super) async fn get(&self, key: Key, fetch: impl Future<Output = (V, Duration)>) -> V {
        let asked = Instant::now();
        let fetch = || async move {
            let (value, lifetime) = fetch.await;
            (value, asked + lifetime)
        };
        self.cell(key, asked).get_or_init(fetch).await.0.clone()
    }

    /// The answer, if it is known without asking.
    pub(super) fn peek(&self, key: &Key) -> Option<V> {
        let entries = self.entries.lock();
        let (value, expiry) = entries.0.get(key)?.get()?;
        (Instant::now() < *expiry).then(|| value.clone())
    }

    /// When the cache is full, a new question is asked without being remembered: a flood of
    /// bad tokens must not push out the good ones.
    fn cell(&self, key: Key, now: Instant) -> Cell<V> {
        let is_live =
            |cell: &Cell<V>| cell.get().map_or_else(|| Arc::strong_count(cell) > 1, |(_, expiry)| now < *expiry);
        let (entries, next_sweep) = &mut *self.entries.lock();
        if now >= *next_sweep {
            entries.retain(|_, cell| is_live(cell));
            *next_sweep = now + SWEEP_EVERY;
        }
        let known = entries.get(&key);
        if let Some(cell) = known.filter(|cell| is_live(cell)) {
            return cell.clone();
        }
        let cell = Cell::default();
        if known.is_some() || entries.len() < self.capacity {
            entries.insert(key, cell.clone());
        }
        cell
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_answer_is_fetched_once_kept_for_its_time_and_never_pushed_out() {
        let cache = ExpiringCache::new(1);
        let fetches = AtomicU32::new(0);
        let get = |key| {
            cache.get([key; 32], async {
                tokio::task::yield_now().await;
                (fetches.fetch_add(1, Ordering::Relaxed), Duration::from_secs(10))
            })
        };
        assert_eq!(join_all([get(0), get(0), get(0)]).await, [0, 0, 0]);
        assert_eq!([get(1).await, get(1).await, get(0).await], [1, 2, 0]);
        tokio::time::advance(Duration::from_secs(10)).await;
        assert_eq!(get(0).await, 3);
    }
}
