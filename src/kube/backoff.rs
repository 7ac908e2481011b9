//! Growing pauses between attempts that never give up.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Pauses that start at `first` and are multiplied by `factor`, up to `longest`.
#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    pub first: Duration,
    pub factor: f32,
    pub longest: Duration,
}

impl Backoff {
    /// Returns the pause that follows this many earlier ones.
    pub(crate) fn pause(self, earlier: usize) -> Duration {
        let pauses = ExponentialBuilder::new().with_min_delay(self.first).with_factor(self.factor);
        pauses.with_max_delay(self.longest).with_max_times(64).build().nth(earlier).unwrap_or(self.longest)
    }
}
