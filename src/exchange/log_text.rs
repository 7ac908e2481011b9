//! The line that tells a log's reader that it was cut, in the format of the log's own lines.
//!
//! The API server hides a broken connection from `kubectl logs`, so the text has to say it too.

use bytes::Bytes;
use k8s_openapi::jiff::Timestamp;

use super::{flag, parameter};

/// As in `2026-01-02T03:04:05.123456789+08:00 `.
pub(crate) const LONGEST_STAMP: usize = 36;

/// Writes lines in the format of one container log.
#[derive(Clone, Default)]
pub(crate) struct LogText {
    has_timestamps: bool,
    bytes_left: usize,
    is_mid_line: bool,
    /// The first bytes of the current line, and the time of the last line that has shown one.
    line_start: Vec<u8>,
    last_time: Timestamp,
}

impl LogText {
    /// Reads the format from the request's query.
    pub(crate) fn asked_for(query: &str) -> Self {
        let limit = parameter(query, "limitBytes").and_then(|limit| limit.parse().ok());
        Self { has_timestamps: flag(query, "timestamps"), bytes_left: limit.unwrap_or(usize::MAX), ..Self::default() }
    }

    pub(super) fn note(&mut self, sent: &[u8]) {
        self.bytes_left = self.bytes_left.saturating_sub(sent.len());
        self.is_mid_line = sent.last().map_or(self.is_mid_line, |last| *last != b'\n');
        if self.has_timestamps {
            sent.split_inclusive(|byte| *byte == b'\n').for_each(|piece| self.note_time(piece));
        }
    }

    fn note_time(&mut self, piece: &[u8]) {
        self.line_start.extend(piece.iter().take(LONGEST_STAMP - self.line_start.len()));
        let stamp = self.line_start.iter().position(|byte| *byte == b' ').and_then(|end| self.line_start.get(..end));
        self.last_time = stamp.and_then(|stamp| str::from_utf8(stamp).ok()?.parse().ok()).unwrap_or(self.last_time);
        if piece.ends_with(b"\n") {
            self.line_start.clear();
        }
    }

    /// The line has the time of the last one, or else 1970. A client may go on from that time, and with our own clock's
    /// it would skip lines.
    pub(super) fn cut_line(&self, reason: &str) -> Bytes {
        let line_break = if self.is_mid_line { "\n" } else { "" };
        let time = if self.has_timestamps { format!("{:.9} ", self.last_time) } else { String::new() };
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
            (
                "timestamps=true",
                "2001-01-01T00:00:01.000000000Z a\n2001-01-01T08:00:02.500000000+08:00 b\n2001-01-01T00:0",
                "\n2001-01-01T00:00:02.500000000Z edgegate: this log is cut short: why\n",
            ),
            ("limitBytes=10", "a\n", "edgegate"),
        ] {
            let mut text = LogText::asked_for(query);
            sent.as_bytes().chunks(7).for_each(|piece| text.note(piece));
            assert_eq!(text.cut_line("why"), expected);
        }
    }
}
