//! Taking turns at the API server, so that one source or user cannot fill a queue there.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

/// A party whose reviews keep failing gets one in this time.
const FAILURE_COST: Duration = Duration::from_millis(200);
const FREE_FAILURES: u32 = 20;
const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// A queue for each party. It remembers only parties that wait or have just failed, so the limits on those bound its size.
pub(crate) struct Turns<Party> {
    at_once: usize,
    accounts: Mutex<(HashMap<Party, Arc<Account>>, Instant)>,
}

struct Account {
    turns: Arc<Semaphore>,
    paid_until: Mutex<Instant>,
}

/// One party's turn, which ends when this is dropped.
pub(crate) struct Turn {
    account: Arc<Account>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl<Party: Eq + Hash> Turns<Party> {
    /// Gives each party `at_once` turns at a time.
    pub(crate) fn new(at_once: usize) -> Self {
        Self { at_once, accounts: Mutex::new((HashMap::new(), Instant::now())) }
    }

    /// Waits for one of the party's turns.
    pub(crate) async fn wait(&self, party: Party) -> Turn {
        let account = self.account(party);
        let permit = account.turns.clone().acquire_owned().await.ok();
        let due = account.paid_until.lock().checked_sub(FAILURE_COST * FREE_FAILURES);
        if let Some(due) = due.filter(|due| *due > Instant::now()) {
            sleep_until(due).await;
        }
        Turn { account, _permit: permit }
    }

    /// Counts the party's turns, both those under way and those that are waited for.
    pub(crate) fn queued(&self, party: &Party) -> usize {
        self.accounts.lock().0.get(party).map_or(0, |account| Arc::strong_count(account) - 1)
    }

    fn account(&self, party: Party) -> Arc<Account> {
        let (accounts, next_sweep) = &mut *self.accounts.lock();
        let now = Instant::now();
        if now >= *next_sweep {
            accounts.retain(|_, account| Arc::strong_count(account) > 1 || *account.paid_until.lock() > now);
            *next_sweep = now + SWEEP_EVERY;
        }
        let new = || Arc::new(Account { turns: Arc::new(Semaphore::new(self.at_once)), paid_until: Mutex::new(now) });
        accounts.entry(party).or_insert_with(new).clone()
    }
}

impl Turn {
    /// Counts the review as failed. Call it before the review, so that a caller gains nothing by leaving early.
    pub(super) fn charge(&self) {
        let mut paid_until = self.account.paid_until.lock();
        *paid_until = (*paid_until).max(Instant::now()) + FAILURE_COST;
    }

    pub(super) fn refund(&self) {
        let mut paid_until = self.account.paid_until.lock();
        *paid_until = paid_until.checked_sub(FAILURE_COST).unwrap_or(*paid_until);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_party_that_keeps_failing_is_slowed_and_it_is_forgotten_later() {
        let turns = Turns::new(1);
        for (party, fails, seconds) in [("flooder", true, 15), ("scraper", false, 0)] {
            let began = Instant::now();
            for _ in 0..100 {
                let turn = turns.wait(party).await;
                turn.charge();
                if !fails {
                    turn.refund();
                }
            }
            assert_eq!(began.elapsed().as_secs(), seconds);
        }
        tokio::time::advance(SWEEP_EVERY).await;
        turns.wait("another").await;
        assert_eq!(turns.accounts.lock().0.len(), 1);
    }
}
