//! Noticing that an edge's clock has gone back, from the `Date` of its answers.

use std::time::{Duration, SystemTime};

use http::header::DATE;
use tokio::time::Instant;

use crate::wire::http::Head;

/// A log is read again from this much before its place, so a smaller step loses nothing.
const HARMLESS_STEP: Duration = Duration::from_secs(3);

/// The last time that an edge gave, and when that arrived.
pub(super) struct EdgeClock(Option<(SystemTime, Instant)>);

impl EdgeClock {
    pub(super) fn of(head: &Head) -> Self {
        let date = head.headers.get(DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        Self(date.map(|date| (date, Instant::now())))
    }

    /// Says whether the clock has gone back between this reading and a later one, for which it was `asked` then.
    /// Days of drift look the same as a step, and count as one, since a needless cut loses nothing.
    pub(super) fn is_ahead_of(&self, later: &Self, asked: Instant) -> bool {
        self.0.zip(later.0).is_some_and(|((date, seen), (later_date, _))| {
            (date + (asked - seen)).duration_since(later_date).is_ok_and(|behind| behind > HARMLESS_STEP)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_back_is_seen_however_long_ago_the_last_reading_was() {
        let start = Instant::now();
        let seconds = Duration::from_secs;
        let at = |ours, edges| EdgeClock(Some((SystemTime::UNIX_EPOCH + seconds(edges), start + seconds(ours))));
        for (ours, edges, has_gone_back) in
            [(10, 9009, false), (20, 9500, false), (30, 9020, true), (86_400, 95_380, true)]
        {
            assert_eq!(at(0, 9000).is_ahead_of(&at(ours, edges), start + seconds(ours)), has_gone_back, "{ours}");
        }
    }
}
