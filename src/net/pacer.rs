//! Keeps a storm of handshakes from filling the runtime's queue.
//!
//! Tasks run in the order in which they woke, so each step of an exec would wait behind a
//! thousand handshakes. Paced work waits in a queue of its own, and only a few steps of it stand
//! in the runtime's at a time. Waiting for a peer takes no turn.

use std::pin::pin;
use std::task::Poll;

use tokio::sync::Semaphore;

pub struct Pacer {
    turns: Semaphore,
}

impl Default for Pacer {
    fn default() -> Self {
        Self { turns: Semaphore::new(2 * tokio::runtime::Handle::current().metrics().num_workers()) }
    }
}

impl Pacer {
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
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
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use tokio::task::JoinSet;

    use super::*;

    #[tokio::test]
    async fn other_work_overtakes_a_storm_and_silent_peers_hold_no_turn() {
        let (pacer, done) = (Arc::new(Pacer::default()), Arc::new(AtomicUsize::new(0)));
        let (mut silent, mut storm) = (JoinSet::new(), JoinSet::new());
        for _ in 0..1000 {
            let (pacer, waiting, done) = (pacer.clone(), pacer.clone(), done.clone());
            silent.spawn(async move { waiting.run(std::future::pending::<()>()).await });
            storm.spawn(async move { pacer.run(async { done.fetch_add(1, Relaxed) }).await });
        }
        let seen = done.clone();
        assert!(tokio::spawn(async move { seen.load(Relaxed) }).await.unwrap() < 100);
        assert_eq!(storm.join_all().await.len(), 1000);
    }
}
