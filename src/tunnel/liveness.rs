//! Whether the edge at the other end of a tunnel is still alive.
//!
//! An edge pays for its bytes, so the gateway pings only when it has a reason to. The edge's own pings show that
//! the link is up, but they go on while its reader is stuck. So once the gateway has sent something, only a pong
//! or stream data will do.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::Instant;

const PINGS_PER_SILENCE: u32 = 5;
/// With the default silence this is 7.5 s, which an edge that pings every 5 s never reaches.
const QUIET_SHARE_BEFORE_A_PING: f32 = 0.3;
/// Deadlines are rounded up to such a step, so that the timers of a whole fleet share few wake-ups.
const STEPS_PER_SILENCE: u32 = 100;

pub(super) struct Liveness {
    /// How long the edge may be silent.
    pub silence: Duration,
    pub last_heard: Instant,
    /// When the gateway sent the first thing that nothing has followed but the edge's own pings.
    pub awaiting_since: Option<Instant>,
    /// When it sent the first such ping. Other messages, such as stdin, need no answer.
    pub pinged_in_vain_since: Option<Instant>,
    last_ping_due: Instant,
    ping_sent: Option<Instant>,
}

impl Liveness {
    pub(super) fn new(silence: Duration, now: Instant) -> Self {
        Self {
            silence,
            last_heard: now,
            awaiting_since: None,
            pinged_in_vain_since: None,
            last_ping_due: now,
            ping_sent: None,
        }
    }

    pub(super) fn heard_ping(&mut self, now: Instant) {
        self.last_heard = now;
    }

    pub(super) fn heard_answer(&mut self, now: Instant) {
        self.last_heard = now;
        (self.awaiting_since, self.pinged_in_vain_since) = (None, None);
    }

    pub(super) fn sent_message(&mut self, now: Instant) {
        self.awaiting_since.get_or_insert(now);
    }

    /// A ping counts from here, since on a dead link it may never get its turn to be written.
    pub(super) fn wants_ping(&mut self, now: Instant) {
        self.pinged_in_vain_since.get_or_insert(now);
    }

    pub(super) fn sent_ping(&mut self, now: Instant) {
        self.sent_message(now);
        self.wants_ping(now);
        self.ping_sent = Some(now);
    }

    /// The round-trip time, if a ping was waiting for this pong.
    pub(super) fn got_pong(&mut self) -> Option<Duration> {
        self.ping_sent.take().map(|sent| sent.elapsed())
    }

    pub(super) fn is_dead(&self, now: Instant) -> bool {
        now >= self.dead_at()
    }

    /// Says yes once in each interval.
    pub(super) fn take_due_ping(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_ping();
        if is_due {
            self.last_ping_due = now;
        }
        is_due
    }

    pub(super) fn next_deadline(&self) -> Instant {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        let due = self.next_ping().min(self.dead_at());
        let step = self.silence / STEPS_PER_SILENCE;
        due + step.saturating_sub(Duration::from_nanos_u128(due.duration_since(*ORIGIN).as_nanos() % step.as_nanos()))
    }

    fn dead_at(&self) -> Instant {
        self.awaiting_since.map_or(self.last_heard, |since| since.min(self.last_heard)) + self.silence
    }

    fn next_ping(&self) -> Instant {
        match self.awaiting_since {
            Some(since) => since.max(self.last_ping_due) + self.silence / PINGS_PER_SILENCE,
            None => self.last_heard.max(self.last_ping_due) + self.silence.mul_f32(QUIET_SHARE_BEFORE_A_PING),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays two minutes, and returns the gateway's pings and the second in which it gave the edge up.
    fn play(pings_until: u64, answers_until: u64, request_at: Option<u64>) -> (u32, Option<u64>) {
        let start = Instant::now();
        let mut liveness = Liveness::new(Duration::from_secs(25), start);
        let mut pings = 0;
        for second in 0..120 {
            let now = start + Duration::from_secs(second);
            if second % 5 == 0 && second <= pings_until {
                liveness.heard_ping(now);
            }
            if request_at == Some(second) {
                liveness.sent_message(now);
            }
            if liveness.is_dead(now) {
                return (pings, Some(second));
            }
            if liveness.take_due_ping(now) {
                pings += 1;
                liveness.sent_ping(now);
                if second < answers_until {
                    liveness.heard_answer(now);
                }
            }
            assert!(liveness.next_deadline() > now);
        }
        (pings, None)
    }

    #[test]
    fn an_idle_edge_that_pings_is_never_pinged() {
        assert_eq!(play(120, 120, None), (0, None));
    }

    #[test]
    fn an_edge_that_has_stopped_pinging_is_pinged_and_kept() {
        assert_eq!(play(0, 120, None), (14, None));
    }

    #[test]
    fn a_dead_link_is_found_within_the_silence() {
        assert_eq!(play(30, 0, None).1, Some(55));
    }

    #[test]
    fn a_stuck_reader_is_found_once_it_is_needed() {
        assert_eq!(play(120, 0, Some(42)), (4, Some(67)));
        assert_eq!(play(120, 120, Some(42)), (1, None));
    }
}
