//! A bounded place for connections that have not authenticated yet.
//!
//! A full lobby evicts its oldest guest. Refusing newcomers instead would let anyone lock the
//! API server out by holding idle connections.

use std::collections::BTreeMap;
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
    seated: BTreeMap<u64, (Instant, CancellationToken)>,
}

impl Lobby {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, guests: Mutex::default(), vacated: Notify::new() })
    }

    pub async fn seat(self: &Arc<Self>) -> Seat {
        loop {
            match self.try_seat() {
                Ok(seat) => return seat,
                Err(evictable_at) => timeout_at(evictable_at, self.vacated.notified()).await.ok(),
            };
        }
    }

    fn try_seat(self: &Arc<Self>) -> Result<Seat, Instant> {
        let now = Instant::now();
        let mut guests = self.guests.lock();
        if guests.seated.len() >= self.capacity
            && let Some(oldest) = guests.seated.first_entry()
        {
            let evictable_at = oldest.get().0 + GRACE;
            if now < evictable_at {
                return Err(evictable_at);
            }
            oldest.remove().1.cancel();
        }
        guests.arrivals += 1;
        let (number, eviction) = (guests.arrivals, CancellationToken::new());
        guests.seated.insert(number, (now, eviction.clone()));
        Ok(Seat { lobby: self.clone(), number, eviction })
    }
}

pub struct Seat {
    lobby: Arc<Lobby>,
    number: u64,
    eviction: CancellationToken,
}

impl Seat {
    /// Never resolves once the guest has left.
    pub async fn evicted(&self) {
        self.eviction.cancelled().await;
    }

    pub fn leave(&self) {
        if self.lobby.guests.lock().seated.remove(&self.number).is_some() {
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
    async fn a_full_lobby_evicts_its_oldest_guest_and_nobody_who_left() {
        let lobby = Lobby::new(2);
        let authenticated = lobby.seat().await;
        authenticated.leave();
        let (oldest, younger) = (lobby.seat().await, lobby.seat().await);
        assert!(lobby.seat().now_or_never().is_none());
        let _newcomer = lobby.seat().await;
        let evicted = [&authenticated, &oldest, &younger].map(|seat| seat.evicted().now_or_never().is_some());
        assert_eq!(evicted, [false, true, false]);
    }
}
