//! Log output, and keeping peers from flooding or forging it.

use std::io::Write;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::output::Output;
use crate::config::{Log, LogFormat, LogLevel};

const BACKLOG_BYTES: usize = 4 << 20;

pub(super) static DROPPED_LINES: LazyLock<Counter> = LazyLock::new(Counter::default);
static STDERR: OnceLock<Arc<Output>> = OnceLock::new();

/// Starts the process's log.
pub(crate) fn init_logging(settings: Log) {
    let Ok(output) = Output::spawn(std::io::stderr(), BACKLOG_BYTES, DROPPED_LINES.clone(), drop) else { return };
    let output = STDERR.get_or_init(|| Arc::new(output)).clone();
    let level = match settings.level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(output).with_target(false);
    let lines = match settings.format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    // Libraries stay silent at every level: the API client would log bodies, tokens included.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    tracing_subscriber::registry().with(lines).with(ours).try_init().ok();
}

/// Writes the process's last message after any lines that are still queued.
pub(crate) fn end_logging(last_words: &str) {
    match STDERR.get() {
        Some(output) => {
            output.push(last_words.into());
            output.flush();
        }
        None => drop(std::io::stderr().write_all(last_words.as_bytes())),
    }
}

/// Returns a peer's text, made safe for one log line or terminal.
pub(crate) fn printable(text: &str) -> String {
    const MOST: usize = 1024;
    let mut line = String::new();
    for character in text.chars().take(MOST) {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}

/// Writes a time as RFC 3339 does.
pub(crate) fn timestamp(time: SystemTime) -> String {
    let time = time.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Writes a time of the gateway's own clock, with its milliseconds.
pub(super) fn precise_timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// Writes a duration in its largest unit only, as kubectl prints ages.
pub(crate) fn rounded(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Prints a line. A reader that has gone, as `head` does, is no reason to panic.
pub(crate) fn say(text: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{text}").ok();
}

/// A rate limit for warnings. It lets a burst through, and then one a second.
#[derive(Default)]
pub(crate) struct Throttle {
    paid_until: Mutex<Option<Instant>>,
}

impl Throttle {
    /// Says whether one more warning may be logged now.
    pub(crate) fn allow(&self) -> bool {
        const COST: Duration = Duration::from_secs(1);
        const BURST: u32 = 30;
        let now = Instant::now();
        let mut paid_until = self.paid_until.lock();
        let start = paid_until.map_or(now, |until| until.max(now));
        let allowed = start < now + COST * BURST;
        if allowed {
            *paid_until = Some(start + COST);
        }
        allowed
    }
}

/// Logs a warning that peers can cause, if the `Throttle` in the first argument allows it.
macro_rules! warn_throttled {
    ($throttle:expr, $($line:tt)+) => {
        if $throttle.allow() {
            tracing::warn!($($line)+)
        }
    };
}
pub(crate) use warn_throttled;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_cannot_start_a_line_or_drive_a_terminal() {
        assert_eq!(printable("a \"b\"\n\u{1b}[2J\u{202e}"), r#"a "b"\n\u{1b}[2J\u{202e}"#);
    }
}
