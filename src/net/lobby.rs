//! A bounded place for connections that have not authenticated yet.
//!
//! Refusing every newcomer to a full lobby would let anyone lock the API server out with idle
//! connections. Evicting at will would let a burst of honest handshakes evict each other. So each
//! connection has a time before which it is safe, and that time grows once it has sent something.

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

/// How long an address that holds most of the lobby may hold up the accept queue, while nobody
/// authenticates. Its further connections are then refused, so that those behind them get in.
const LONGEST_STALL: Duration = Duration::from_secs(1);

pub struct Lobby {
    capacity: usize,
    grace: Duration,
    guests: Mutex<Guests>,
    vacated: Notify,
}

/// When a guest can first be evicted, and its number.
type Key = (Instant, u64);

struct Guests {
    arrivals: u64,
    count: usize,
    by_source: HashMap<IpAddr, BTreeMap<Key, CancellationToken>>,
    /// What was left of `LONGEST_STALL`, and when. It refills while nobody waits.
    stall_left: (Duration, Instant),
}

struct Full {
    evictable_at: Instant,
    is_own_doing: bool,
}

impl Guests {
    /// Evicts for a newcomer from `newcomer`, or says when that will be possible.
    fn make_room(&mut self, newcomer: IpAddr, now: Instant) -> Result<(), Full> {
        let first_of_each = || {
            let sources = self.by_source.iter();
            sources.filter_map(|(source, seats)| Some((Reverse(seats.len()), *seats.first_key_value()?.0, *source)))
        };
        let majority = first_of_each().find(|(Reverse(seats), ..)| *seats > self.count.div_ceil(2));
        let unsafe_guest = first_of_each().filter(|(_, (safe_until, _), _)| *safe_until <= now).min();
        let Some((_, key, source)) = majority.filter(|(.., source)| *source != newcomer).or(unsafe_guest) else {
            let evictable_at = first_of_each().map(|(_, (safe_until, _), _)| safe_until).min().unwrap_or(now);
            return Err(Full { evictable_at, is_own_doing: majority.is_some() });
        };
        self.remove(source, key).inspect(CancellationToken::cancel);
        Ok(())
    }

    fn insert(&mut self, source: IpAddr, key: Key, eviction: CancellationToken) {
        self.by_source.entry(source).or_default().insert(key, eviction);
        self.count += 1;
    }

    fn remove(&mut self, source: IpAddr, key: Key) -> Option<CancellationToken> {
        let seats = self.by_source.get_mut(&source)?;
        let eviction = seats.remove(&key)?;
        if seats.is_empty() {
            self.by_source.remove(&source);
        }
        self.count -= 1;
        Some(eviction)
    }
}

impl Lobby {
    /// A newcomer is safe for `grace`. Each lobby takes at most an eighth of the descriptors.
    pub fn new(capacity: usize, grace: Duration) -> Arc<Self> {
        let capacity = usize::try_from(raise_descriptor_limit() / 8).unwrap_or(usize::MAX).clamp(1, capacity);
        let guests =
            Guests { arrivals: 0, count: 0, by_source: HashMap::new(), stall_left: (LONGEST_STALL, Instant::now()) };
        Arc::new(Self { capacity, grace, guests: Mutex::new(guests), vacated: Notify::new() })
    }

    /// `None` if the connection is refused.
    pub async fn seat(self: &Arc<Self>, source: IpAddr) -> Option<Seat> {
        let (left, since) = self.guests.lock().stall_left;
        let give_up_at = Instant::now() + (left + since.elapsed()).min(LONGEST_STALL);
        let seat = loop {
            let retry_at = match self.try_seat(source) {
                Ok(seat) => break Some(seat),
                Err(full) if !full.is_own_doing => full.evictable_at,
                // Timers are too coarse for a shorter wait.
                Err(_) if Instant::now() + Duration::from_millis(10) > give_up_at => break None,
                Err(full) => full.evictable_at.min(give_up_at),
            };
            timeout_at(retry_at, self.vacated.notified()).await.ok();
        };
        let (stall_left, now) = (&mut self.guests.lock().stall_left, Instant::now());
        if stall_left.1 == since {
            *stall_left = (give_up_at.saturating_duration_since(now), now);
        }
        seat
    }

    fn try_seat(self: &Arc<Self>, source: IpAddr) -> Result<Seat, Full> {
        let (mut guests, now) = (self.guests.lock(), Instant::now());
        if guests.count >= self.capacity {
            guests.make_room(source, now)?;
        }
        guests.arrivals += 1;
        let (key, eviction) = ((now + self.grace, guests.arrivals), CancellationToken::new());
        guests.insert(source, key, eviction.clone());
        Ok(Seat { lobby: self.clone(), source, key: Mutex::new(key), eviction })
    }
}

pub struct Seat {
    lobby: Arc<Lobby>,
    source: IpAddr,
    key: Mutex<Key>,
    eviction: CancellationToken,
}

impl Seat {
    /// Never resolves once the guest has left.
    pub async fn evicted(&self) {
        self.eviction.cancelled().await;
    }

    /// From now on, and in place of the time that it had.
    pub fn keep_safe_for(&self, time: Duration) {
        let (mut key, mut guests) = (self.key.lock(), self.lobby.guests.lock());
        if let Some(eviction) = guests.remove(self.source, *key) {
            key.0 = Instant::now() + time;
            guests.insert(self.source, *key, eviction);
            self.lobby.vacated.notify_one();
        }
    }

    pub fn leave_authenticated(&self) {
        self.lobby.guests.lock().stall_left = (LONGEST_STALL, Instant::now());
        self.leave();
    }

    fn leave(&self) {
        let key = *self.key.lock();
        if self.lobby.guests.lock().remove(self.source, key).is_some() {
            self.lobby.vacated.notify_one();
        }
    }
}

impl Drop for Seat {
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

    async fn seat(lobby: &Arc<Lobby>, host: u8) -> Option<Seat> {
        lobby.seat(IpAddr::from([10, 0, 0, host])).await
    }

    fn is_evicted(seat: &Seat) -> bool {
        seat.evicted().now_or_never().is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_lobby_evicts_the_crowds_oldest_guest_and_nobody_else() {
        let lobby = Lobby::new(3, GRACE);
        let authenticated = seat(&lobby, 2).await.unwrap();
        authenticated.leave_authenticated();
        let [slow, oldest, younger] = [1, 2, 2].map(|host| seat(&lobby, host).now_or_never().flatten().unwrap());
        assert!(seat(&lobby, 2).now_or_never().is_none());
        let _newcomer = seat(&lobby, 2).await.unwrap();
        assert_eq!([&authenticated, &slow, &oldest, &younger].map(is_evicted), [false, false, true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn handshakes_under_way_are_waited_for_however_many_addresses_they_come_from() {
        let lobby = Lobby::new(4, GRACE);
        let seats = [1, 2, 3, 4].map(|host| seat(&lobby, host).now_or_never().flatten().unwrap());
        seats.iter().for_each(|seat| seat.keep_safe_for(LONG));
        assert!(tokio::time::timeout(LONG / 2, seat(&lobby, 5)).await.is_err());
        assert!(!seats.iter().any(is_evicted));
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_that_fills_the_lobby_holds_up_the_others_for_a_second_at_most() {
        let (lobby, began) = (Lobby::new(4, GRACE), Instant::now());
        let seats = [1; 4].map(|host| seat(&lobby, host).now_or_never().flatten().unwrap());
        seats.iter().for_each(|seat| seat.keep_safe_for(LONG));
        for _ in 0..1000 {
            assert!(seat(&lobby, 1).await.is_none());
        }
        assert!(!seats.iter().any(is_evicted));
        assert!(seat(&lobby, 2).await.is_some() && began.elapsed() <= LONGEST_STALL);
    }
}
