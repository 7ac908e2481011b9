//! A bounded place for connections that have not authenticated yet.
//!
//! A full lobby evicts the oldest guest of the address with the most seats. Refusing newcomers
//! instead would let anyone lock the API server out by holding idle connections.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

/// No guest is evicted sooner, or a burst of honest handshakes would evict each other.
const GRACE: Duration = Duration::from_secs(1);

pub struct Lobby {
    capacity: usize,
    guests: Mutex<Guests>,
    vacated: Notify,
}

#[derive(Default)]
struct Guests {
    arrivals: u64,
    count: usize,
    by_source: HashMap<IpAddr, BTreeMap<u64, (Instant, CancellationToken)>>,
}

impl Guests {
    fn next_to_go(&self) -> Option<(IpAddr, u64, Instant)> {
        let oldest_of_each = self.by_source.iter().filter_map(|(source, seats)| {
            let (number, (since, _)) = seats.first_key_value()?;
            Some((Reverse(seats.len()), *number, *source, *since))
        });
        oldest_of_each.min().map(|(_, number, source, since)| (source, number, since))
    }

    fn remove(&mut self, source: IpAddr, number: u64) -> Option<CancellationToken> {
        let seats = self.by_source.get_mut(&source)?;
        let (_, eviction) = seats.remove(&number)?;
        if seats.is_empty() {
            self.by_source.remove(&source);
        }
        self.count -= 1;
        Some(eviction)
    }
}

impl Lobby {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, guests: Mutex::default(), vacated: Notify::new() })
    }

    pub async fn seat(self: &Arc<Self>, source: IpAddr) -> Seat {
        loop {
            match self.try_seat(source) {
                Ok(seat) => return seat,
                Err(evictable_at) => timeout_at(evictable_at, self.vacated.notified()).await.ok(),
            };
        }
    }

    fn try_seat(self: &Arc<Self>, source: IpAddr) -> Result<Seat, Instant> {
        let now = Instant::now();
        let mut guests = self.guests.lock();
        if guests.count >= self.capacity
            && let Some((crowding, number, since)) = guests.next_to_go()
        {
            if now < since + GRACE {
                return Err(since + GRACE);
            }
            guests.remove(crowding, number).inspect(CancellationToken::cancel);
        }
        guests.arrivals += 1;
        guests.count += 1;
        let (number, eviction) = (guests.arrivals, CancellationToken::new());
        guests.by_source.entry(source).or_default().insert(number, (now, eviction.clone()));
        Ok(Seat { lobby: self.clone(), source, number, eviction })
    }
}

pub struct Seat {
    lobby: Arc<Lobby>,
    source: IpAddr,
    number: u64,
    eviction: CancellationToken,
}

impl Seat {
    /// Never resolves once the guest has left.
    pub async fn evicted(&self) {
        self.eviction.cancelled().await;
    }

    pub fn leave(&self) {
        if self.lobby.guests.lock().remove(self.source, self.number).is_some() {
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

    #[tokio::test(start_paused = true)]
    async fn a_full_lobby_evicts_the_crowds_oldest_guest_and_nobody_else() {
        let (lobby, edge, crowd) = (Lobby::new(3), IpAddr::from([10, 0, 0, 1]), IpAddr::from([10, 0, 0, 2]));
        let authenticated = lobby.seat(crowd).await;
        authenticated.leave();
        let (slow, oldest, younger) = (lobby.seat(edge).await, lobby.seat(crowd).await, lobby.seat(crowd).await);
        assert!(lobby.seat(crowd).now_or_never().is_none());
        let _newcomer = lobby.seat(crowd).await;
        let evicted = [&authenticated, &slow, &oldest, &younger].map(|seat| seat.evicted().now_or_never().is_some());
        assert_eq!(evicted, [false, false, true, false]);
    }
}
