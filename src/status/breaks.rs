//! The breaks of one node's tunnel, as they are stored and shown. It does no I/O.

use std::time::{Duration, SystemTime};

use derive_more::Display;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How many of a node's breaks are kept, besides their count.
const KEPT: usize = 5;
/// A link flaps if it has had this many breaks within that time.
const FLAPPING: (usize, Duration) = (3, Duration::from_mins(30));

/// One time that a tunnel was lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Break {
    pub at: MicroTime,
    /// `None` while it lasts.
    pub seconds: Option<u64>,
    pub cause: BreakCause,
}

/// Why a tunnel was lost. It holds none of the edge's own words, so its size is fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BreakCause {
    #[display("the connection was closed or reset")]
    Closed,
    #[display("the link fell silent")]
    Silent,
    #[display("the link broke without a word, and the edge dialled again")]
    Redialled,
    #[display("the edge broke the protocol")]
    Protocol,
    #[display("the gateway ended it, and its log says why")]
    #[serde(other)]
    Ended,
}

/// A node's breaks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct History {
    pub count: u64,
    /// The oldest first.
    pub last: Vec<Break>,
}

/// What one gateway has seen of a node, and not stored yet.
#[derive(Clone, Debug, Default)]
pub(crate) struct News {
    breaks: History,
    /// When its last tunnels opened, which ends breaks that other gateways have seen.
    openings: Vec<SystemTime>,
}

impl Break {
    /// Returns how long ago it began.
    pub(crate) fn age(&self) -> Duration {
        SystemTime::from(self.at.0).elapsed().unwrap_or_default()
    }
}

impl News {
    /// Notes a break.
    pub(crate) fn lost(&mut self, at: SystemTime, cause: BreakCause) {
        let micros = Timestamp::try_from(at).unwrap_or_default().as_microsecond();
        let at = MicroTime(Timestamp::from_microsecond(micros).unwrap_or_default());
        self.breaks.add(&History { count: 1, last: vec![Break { at, seconds: None, cause }] }, &[]);
    }

    /// Notes that a tunnel has opened.
    pub(crate) fn opened(&mut self, at: SystemTime) {
        self.breaks.add(&History::default(), &[at]);
        self.openings.retain(|known| *known != at);
        self.openings.push(at);
        self.openings.drain(..self.openings.len().saturating_sub(KEPT));
    }

    /// Adds what was seen later.
    pub(crate) fn extend(&mut self, later: &Self) {
        self.breaks.add(&later.breaks, &[]);
        later.openings.iter().for_each(|at| self.opened(*at));
    }
}

impl History {
    /// Takes in a gateway's news. Kept breaks that it has already do not count again.
    pub(crate) fn apply(&mut self, news: &News) {
        self.add(&news.breaks, &news.openings);
    }

    fn add(&mut self, other: &Self, openings: &[SystemTime]) {
        let repeated = other.last.iter().filter(|it| self.last.iter().any(|known| known.at == it.at)).count();
        self.count = self.count.saturating_add(other.count).saturating_sub(repeated as u64);
        self.last = joined(&self.last, &other.last);
        for open in self.last.iter_mut().filter(|it| it.seconds.is_none()) {
            let lengths = openings.iter().filter_map(|at| at.duration_since(open.at.0.into()).ok());
            open.seconds = lengths.min().map(|length| (length + Duration::from_millis(500)).as_secs());
        }
    }
}

/// Returns the last breaks of both lists, each once, and with its length if either has that.
pub(super) fn joined(one: &[Break], another: &[Break]) -> Vec<Break> {
    let mut all = [one, another].concat();
    all.sort_by_key(|it| (it.at.0, it.seconds.unwrap_or(u64::MAX)));
    all.dedup_by_key(|it| it.at.0);
    all.split_off(all.len().saturating_sub(KEPT))
}

/// Says whether these breaks make a link that flaps.
pub(super) fn are_frequent(breaks: &[Break]) -> bool {
    breaks.iter().filter(|it| it.age() < FLAPPING.1).count() >= FLAPPING.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    #[test]
    fn two_gateways_news_add_up_in_either_order_and_a_repeated_write_adds_nothing() {
        let (mut first, mut second) = (News::default(), News::default());
        for start in [10, 20, 30, 40] {
            first.opened(at(start - 8));
            first.lost(at(start), BreakCause::Closed);
        }
        second.opened(at(47));
        second.lost(at(50), BreakCause::Silent);
        second.opened(at(80));
        second.lost(at(90), BreakCause::Silent);
        let mut history = History::default();
        for news in [&second, &first, &second] {
            history.apply(news);
        }
        let lengths: Vec<_> = history.last.iter().map(|it| it.seconds).collect();
        assert_eq!((history.count, lengths), (6, vec![Some(2), Some(2), Some(7), Some(30), None]));
    }
}
