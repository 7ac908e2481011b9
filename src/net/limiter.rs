//! Keeps a storm of handshakes from filling the runtime's queue.
//!
//! Tasks run in the order in which they woke, so each step of an exec would wait behind a thousand handshakes.
//! At most two handshakes for each worker thread run at once, so that streams are not starved. A handshake that
//! waits for its peer does not count.

use std::pin::pin;
use std::task::Poll;

use tokio::sync::Semaphore;

/// Lets only a few handshakes compute at once.
pub(crate) struct HandshakeLimiter {
    turns: Semaphore,
}

impl Default for HandshakeLimiter {
    fn default() -> Self {
        Self { turns: Semaphore::new(2 * tokio::runtime::Handle::current().metrics().num_workers()) }
    }
}

impl HandshakeLimiter {
    /// Runs a handshake in its turn.
    pub(crate) async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            let turn = self.turns.acquire().await;
            tokio::task::yield_now().await;
            if let Poll::Ready(output) = futures::poll!(work.as_mut()) {
                return output;
            }
            drop(turn);
            futures::pending!();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use tokio::task::JoinSet;

    use super::*;

    #[tokio::test]
    async fn other_work_overtakes_a_storm_and_silent_peers_hold_no_turn() {
        let limiter = Arc::new(HandshakeLimiter::default());
        let done = Arc::new(AtomicUsize::new(0));
        let mut silent = JoinSet::new();
        let mut storm = JoinSet::new();
        for _ in 0..1000 {
            let (limiter, waiting, done) = (limiter.clone(), limiter.clone(), done.clone());
            silent.spawn(async move { waiting.run(std::future::pending::<()>()).await });
            storm.spawn(async move { limiter.run(async { done.fetch_add(1, Relaxed) }).await });
        }
        let seen = done.clone();
        assert!(tokio::spawn(async move { seen.load(Relaxed) }).await.unwrap() < 100);
        assert_eq!(storm.join_all().await.len(), 1000);
    }
}
