//! The connections that have not been admitted yet, of which there may be only so many.
//!
//! If every new connection were refused at the limit, anyone could lock the API server out with idle ones. If
//! old ones were closed freely, a burst of honest handshakes would close each other. So each connection is
//! protected for a short time, and for longer once it has sent a ClientHello.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::raise_descriptor_limit;

/// How long an address that holds most of the slots may hold up the accept queue, while nobody is admitted.
/// Its further connections are then refused, so that those behind them get in.
const LONGEST_STALL: Duration = Duration::from_secs(1);

/// The connections that wait to be admitted.
pub(crate) struct PendingConnections {
    capacity: usize,
    grace: Duration,
    table: Mutex<Table>,
    vacated: Notify,
}

/// When a connection's protection ends, and its serial number.
type Key = (Instant, u64);

struct Table {
    arrivals: u64,
    count: usize,
    by_source: HashMap<IpAddr, BTreeMap<Key, CancellationToken>>,
    /// What was left of `LONGEST_STALL`, and when. It refills while nobody waits.
    stall_left: (Duration, Instant),
}

struct Full {
    evictable_at: Instant,
    source_holds_most: bool,
}

impl Table {
    /// Evicts for a newcomer from `newcomer`, or says when that will be possible.
    fn make_room(&mut self, newcomer: IpAddr, now: Instant) -> Result<(), Full> {
        let first_of_each = || {
            let sources = self.by_source.iter();
            sources.filter_map(|(source, slots)| Some((Reverse(slots.len()), *slots.first_key_value()?.0, *source)))
        };
        let majority = first_of_each().find(|(Reverse(slots), ..)| *slots > self.count.div_ceil(2));
        let unprotected = first_of_each().filter(|(_, (protected_until, _), _)| *protected_until <= now).min();
        let Some((_, key, source)) = majority.filter(|(.., source)| *source != newcomer).or(unprotected) else {
            let evictable_at = first_of_each().map(|(_, (protected_until, _), _)| protected_until).min().unwrap_or(now);
            return Err(Full { evictable_at, source_holds_most: majority.is_some() });
        };
        self.remove(source, key).inspect(CancellationToken::cancel);
        Ok(())
    }

    fn insert(&mut self, source: IpAddr, key: Key, eviction: CancellationToken) {
        self.by_source.entry(source).or_default().insert(key, eviction);
        self.count += 1;
    }

    fn remove(&mut self, source: IpAddr, key: Key) -> Option<CancellationToken> {
        let slots = self.by_source.get_mut(&source)?;
        let eviction = slots.remove(&key)?;
        if slots.is_empty() {
            self.by_source.remove(&source);
        }
        self.count -= 1;
        Some(eviction)
    }
}

impl PendingConnections {
    /// Makes room for `capacity` connections. A new connection is protected for `grace`. The capacity is cut to an
    /// eighth of the open-file limit.
    pub(crate) fn new(capacity: usize, grace: Duration) -> Arc<Self> {
        let capacity = usize::try_from(raise_descriptor_limit() / 8).unwrap_or(usize::MAX).clamp(1, capacity);
        let table =
            Table { arrivals: 0, count: 0, by_source: HashMap::new(), stall_left: (LONGEST_STALL, Instant::now()) };
        Arc::new(Self { capacity, grace, table: Mutex::new(table), vacated: Notify::new() })
    }

    /// Gives a new connection a slot, or `None` if it is refused.
    pub(crate) async fn admit(self: &Arc<Self>, source: IpAddr) -> Option<PendingSlot> {
        let (left, since) = self.table.lock().stall_left;
        let give_up_at = Instant::now() + (left + since.elapsed()).min(LONGEST_STALL);
        let slot = loop {
            let retry_at = match self.try_admit(source) {
                Ok(slot) => break Some(slot),
                Err(full) if !full.source_holds_most => full.evictable_at,
                // Timers are too coarse for a shorter wait.
                Err(_) if Instant::now() + Duration::from_millis(10) > give_up_at => break None,
                Err(full) => full.evictable_at.min(give_up_at),
            };
            timeout_at(retry_at, self.vacated.notified()).await.ok();
        };
        let stall_left = &mut self.table.lock().stall_left;
        let now = Instant::now();
        if stall_left.1 == since {
            *stall_left = (give_up_at.saturating_duration_since(now), now);
        }
        slot
    }

    fn try_admit(self: &Arc<Self>, source: IpAddr) -> Result<PendingSlot, Full> {
        let mut table = self.table.lock();
        let now = Instant::now();
        if table.count >= self.capacity {
            table.make_room(source, now)?;
        }
        table.arrivals += 1;
        let key = (now + self.grace, table.arrivals);
        let eviction = CancellationToken::new();
        table.insert(source, key, eviction.clone());
        Ok(PendingSlot { pending: self.clone(), entry: Mutex::new((source, key)), eviction })
    }
}

/// One connection's place among the pending ones.
pub(crate) struct PendingSlot {
    pending: Arc<PendingConnections>,
    entry: Mutex<(IpAddr, Key)>,
    eviction: CancellationToken,
}

impl PendingSlot {
    /// Resolves when the connection must close to make room. That cannot happen once it is admitted.
    pub(crate) async fn evicted(&self) {
        self.eviction.cancelled().await;
    }

    /// Replaces the connection's protection with one that lasts `time` from now.
    pub(crate) fn protect_for(&self, time: Duration) {
        self.refile(|(_, (protected_until, _))| *protected_until = Instant::now() + time);
    }

    /// Counts the connection against the caller behind a relay.
    pub(crate) fn attribute_to(&self, source: IpAddr) {
        self.refile(|entry| entry.0 = source);
    }

    fn refile(&self, change: impl FnOnce(&mut (IpAddr, Key))) {
        let mut entry = self.entry.lock();
        let mut table = self.pending.table.lock();
        if let Some(eviction) = table.remove(entry.0, entry.1) {
            change(&mut entry);
            table.insert(entry.0, entry.1, eviction);
            self.pending.vacated.notify_one();
        }
    }

    /// Frees the slot, because the connection has been admitted.
    pub(crate) fn admitted(&self) {
        self.pending.table.lock().stall_left = (LONGEST_STALL, Instant::now());
        self.leave();
    }

    fn leave(&self) {
        let (source, key) = *self.entry.lock();
        if self.pending.table.lock().remove(source, key).is_some() {
            self.pending.vacated.notify_one();
        }
    }
}

impl Drop for PendingSlot {
    fn drop(&mut self) {
        self.leave();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const GRACE: Duration = Duration::from_millis(250);
    const LONG: Duration = Duration::from_hours(1);

    async fn admit(pending: &Arc<PendingConnections>, host: u8) -> Option<PendingSlot> {
        pending.admit(IpAddr::from([10, 0, 0, host])).await
    }

    fn is_evicted(slot: &PendingSlot) -> bool {
        slot.evicted().now_or_never().is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn at_the_limit_only_the_busiest_address_oldest_connection_is_closed() {
        let pending = PendingConnections::new(3, GRACE);
        let authenticated = admit(&pending, 2).await.unwrap();
        authenticated.admitted();
        let [slow, oldest, younger] = [1, 2, 2].map(|host| admit(&pending, host).now_or_never().flatten().unwrap());
        assert!(admit(&pending, 2).now_or_never().is_none());
        let _newcomer = admit(&pending, 2).await.unwrap();
        assert_eq!([&authenticated, &slow, &oldest, &younger].map(is_evicted), [false, false, true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn handshakes_under_way_are_waited_for_however_many_addresses_they_come_from() {
        let pending = PendingConnections::new(4, GRACE);
        let slots = [1, 2, 3, 4].map(|host| admit(&pending, host).now_or_never().flatten().unwrap());
        slots.iter().for_each(|slot| slot.protect_for(LONG));
        assert!(tokio::time::timeout(LONG / 2, admit(&pending, 5)).await.is_err());
        assert!(!slots.iter().any(is_evicted));
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_that_takes_every_slot_holds_up_the_others_for_a_second_at_most() {
        let pending = PendingConnections::new(4, GRACE);
        let began = Instant::now();
        let slots = [1; 4].map(|host| admit(&pending, host).now_or_never().flatten().unwrap());
        slots.iter().for_each(|slot| slot.protect_for(LONG));
        for _ in 0..1000 {
            assert!(admit(&pending, 1).await.is_none());
        }
        assert!(!slots.iter().any(is_evicted));
        assert!(admit(&pending, 2).await.is_some() && began.elapsed() <= LONGEST_STALL);
    }
}
