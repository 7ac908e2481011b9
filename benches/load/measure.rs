//! Latencies, and another process's CPU and memory.

use std::fs;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

pub(crate) fn round(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

pub(crate) fn progress(what: &'static str, total: usize) -> ProgressBar {
    eprintln!("{what}");
    ProgressBar::new(total as u64).with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} {elapsed}").unwrap())
}

#[derive(Default)]
pub(crate) struct Latencies {
    pub samples: Vec<Duration>,
    pub errors: u64,
}

impl Latencies {
    /// Runs `operation` on a fixed schedule. Each is timed from when it was due, so a stall counts
    /// against every operation that it held up: this corrects for coordinated omission.
    pub(crate) async fn on_schedule(
        period: Duration,
        go_on: impl Fn() -> bool,
        mut operation: impl AsyncFnMut() -> anyhow::Result<()>,
    ) -> Self {
        let mut latencies = Self::default();
        let mut due = Instant::now() + period.mul_f64(fastrand::f64());
        loop {
            sleep_until(due).await;
            if !go_on() {
                return latencies;
            }
            match tokio::time::timeout(Duration::from_secs(30), operation()).await {
                Ok(Ok(())) => latencies.samples.push(due.elapsed()),
                _ => latencies.errors += 1,
            }
            due += period;
        }
    }

    pub(crate) fn merge(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |mut merged, one| {
            merged.samples.extend(one.samples);
            merged.errors += one.errors;
            merged
        })
    }

    pub(crate) fn report(mut self) -> Value {
        self.samples.sort_unstable();
        let at = |permille: usize| {
            self.samples.get(self.samples.len() * permille / 1000).map(|sample| round(sample.as_secs_f64() * 1e3))
        };
        let curve: Vec<_> = (0..100).map(|percent| json!([percent, at(percent * 10)])).collect();
        json!({ "count": self.samples.len(), "errors": self.errors, "p50Ms": at(500), "p99Ms": at(990), "percentileCurve": curve })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Process(pub u32);

impl Process {
    pub(crate) fn memory_kib(self) -> u64 {
        self.status("VmRSS:")
    }

    pub(crate) fn peak_memory_kib(self) -> u64 {
        self.status("VmHWM:")
    }

    /// Of the threads that are alive, in nanoseconds rather than ticks.
    pub(crate) fn cpu(self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0)).unwrap().flatten();
        let ran = threads.filter_map(|thread| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(ran.sum())
    }

    fn status(self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse().ok()).unwrap()
    }
}
