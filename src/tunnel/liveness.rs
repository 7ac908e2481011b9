//! Whether the edge at the other end of a tunnel is still alive.
//!
//! The edge's own pings prove nothing, because they go on while its reader is stuck. So the
//! gateway pings it, and counts only answers and stream data as signs of life.

use std::time::Duration;

use tokio::time::Instant;

const PINGS_PER_SILENCE: u32 = 5;

pub(super) struct Liveness {
    /// How long the edge may be silent.
    pub silence: Duration,
    last_heard: Instant,
    next_ping: Instant,
    ping_sent: Option<Instant>,
}

impl Liveness {
    pub(super) fn new(silence: Duration) -> Self {
        Self { silence, last_heard: Instant::now(), next_ping: Instant::now(), ping_sent: None }
    }

    pub(super) fn heard(&mut self, now: Instant) {
        self.last_heard = now;
    }

    pub(super) fn is_dead(&self, now: Instant) -> bool {
        now >= self.last_heard + self.silence
    }

    /// Says yes once in each interval.
    pub(super) fn take_due_ping(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_ping;
        if is_due {
            self.next_ping = now + self.silence / PINGS_PER_SILENCE;
        }
        is_due
    }

    pub(super) fn sent_ping(&mut self) {
        self.ping_sent = Some(Instant::now());
    }

    /// The round-trip time, if a ping was waiting for this pong.
    pub(super) fn got_pong(&mut self) -> Option<Duration> {
        self.ping_sent.take().map(|sent| sent.elapsed())
    }

    pub(super) fn next_deadline(&self) -> Instant {
        self.next_ping.min(self.last_heard + self.silence)
    }
}
