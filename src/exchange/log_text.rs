//! The line that tells a log's reader that it was cut, in the format of the log's own lines.
//!
//! The API server hides a broken connection from `kubectl logs`, so the text has to say it too.

use std::time::SystemTime;

use bytes::Bytes;

use super::{flag, parameter};

/// Writes lines in the format of one container log.
#[derive(Clone, Copy)]
pub(crate) struct LogText {
    has_timestamps: bool,
    bytes_left: usize,
    is_mid_line: bool,
}

impl LogText {
    /// Reads the format from the request's query.
    pub(crate) fn asked_for(query: &str) -> Self {
        let limit = parameter(query, "limitBytes").and_then(|limit| limit.parse().ok());
        Self { has_timestamps: flag(query, "timestamps"), bytes_left: limit.unwrap_or(usize::MAX), is_mid_line: false }
    }

    pub(super) fn note(&mut self, sent: &[u8]) {
        self.bytes_left = self.bytes_left.saturating_sub(sent.len());
        self.is_mid_line = sent.last().map_or(self.is_mid_line, |last| *last != b'\n');
    }

    pub(super) fn cut_line(self, reason: &str, now: SystemTime) -> Bytes {
        let line_break = if self.is_mid_line { "\n" } else { "" };
        let time =
            if self.has_timestamps { format!("{} ", humantime::format_rfc3339_nanos(now)) } else { String::new() };
        let mut line = Bytes::from(format!("{line_break}{time}edgegate: this log is cut short: {reason}\n"));
        line.truncate(self.bytes_left);
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_keeps_to_what_was_asked_for() {
        for (query, sent, expected) in [
            ("", "a\n", "edgegate: this log is cut short: why\n"),
            ("timestamps=false", "a", "\nedgegate: this log is cut short: why\n"),
            ("timestamps=true", "", "1970-01-01T00:00:00.000000000Z edgegate: this log is cut short: why\n"),
            ("limitBytes=10", "a\n", "edgegate"),
        ] {
            let mut text = LogText::asked_for(query);
            text.note(sent.as_bytes());
            assert_eq!(text.cut_line("why", SystemTime::UNIX_EPOCH), expected);
        }
    }
}
