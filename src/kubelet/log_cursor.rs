//! How far a followed log has got, so that it can go on from there after its tunnel has dropped.
//!
//! edged starts each line with its time, and can send the log again from a given second. Times are not unique, and
//! those of stdout and stderr are not quite in order. So the place is the last line's time, with the length and the
//! checksum of all the text at that time. Only a log that shows the same text again is continued.

use std::collections::VecDeque;

use bytes::BytesMut;
use flate2::Crc;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

/// As in `2026-01-02T03:04:05.123456789+08:00 `.
pub(super) const LONGEST_STAMP: usize = 36;
/// How much earlier a line's time may be than that of a line before it.
const DISORDER: SignedDuration = SignedDuration::from_secs(3);
/// A time can come back after this many others.
const REMEMBERED: usize = 16;

/// The log that edged sends again does not show the place where the first one stopped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("its last line is not in the node's log any more, which may have been rotated, or the container restarted")]
pub(super) struct PlaceLost;

/// The text that has come with one time.
struct Mark {
    time: Timestamp,
    length: usize,
    checksum: Crc,
}

impl Mark {
    fn at(time: Timestamp) -> Self {
        Self { time, length: 0, checksum: Crc::new() }
    }

    fn add(&mut self, text: &[u8]) {
        self.length += text.len();
        self.checksum.update(text);
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Line {
    #[default]
    Starting,
    Stamped(Timestamp),
    /// Such as edged's own error message.
    Bare,
}

/// Turns edged's lines with times into those that the caller asked for, each once.
#[derive(Default)]
pub(super) struct LogCursor {
    pub keeps_times: bool,
    /// The log starts at a line count, so there may be unseen lines with the first line's time.
    pub is_tail: bool,
    line: Line,
    /// The start of the current line, until its text begins.
    stamp: Vec<u8>,
    first_time: Option<Timestamp>,
    /// The last one is the place.
    marks: VecDeque<Mark>,
    /// While looking for the place, what has been seen again with its time.
    replayed: Option<Mark>,
    has_rewound: bool,
}

impl LogCursor {
    /// Takes bytes from edged, and adds those that are due to the caller to `output`.
    pub(super) fn take(&mut self, mut bytes: &[u8], output: &mut BytesMut) -> Result<(), PlaceLost> {
        while let [first, rest @ ..] = bytes {
            if self.line != Line::Starting {
                let end = bytes.iter().position(|byte| *byte == b'\n').map_or(bytes.len(), |end| end + 1);
                let (text, rest) = bytes.split_at(end);
                self.take_text(text, output)?;
                bytes = rest;
                continue;
            }
            bytes = rest;
            self.stamp.push(*first);
            if let Some(time) = self.stamp.strip_suffix(b" ").and_then(|it| str::from_utf8(it).ok()?.parse().ok()) {
                self.line = Line::Stamped(time);
            } else if matches!(first, b' ' | b'\n') || self.stamp.len() >= LONGEST_STAMP {
                self.take_bare(output)?;
            }
        }
        Ok(())
    }

    /// Call this when edged has ended the log.
    pub(super) fn finish(&mut self, output: &mut BytesMut) -> Result<(), PlaceLost> {
        if self.line == Line::Starting && !self.stamp.is_empty() {
            self.take_bare(output)?;
        }
        if self.is_searching() { Err(PlaceLost) } else { Ok(()) }
    }

    /// Prepares for the log to come again, and returns the time that it must start from. `None` with no place.
    pub(super) fn rewind(&mut self) -> Option<Timestamp> {
        let time = self.marks.back()?.time;
        self.line = Line::Starting;
        self.stamp.clear();
        self.replayed = Some(Mark::at(time));
        self.has_rewound = true;
        time.checked_sub(DISORDER).ok()
    }

    pub(super) fn is_searching(&self) -> bool {
        self.replayed.is_some()
    }

    fn take_bare(&mut self, output: &mut BytesMut) -> Result<(), PlaceLost> {
        self.line = Line::Bare;
        let text = std::mem::take(&mut self.stamp);
        self.take_text(&text, output)
    }

    /// `text` is one line or a part of one.
    fn take_text(&mut self, mut text: &[u8], output: &mut BytesMut) -> Result<(), PlaceLost> {
        let time = if let Line::Stamped(time) = self.line { Some(time) } else { None };
        if text.ends_with(b"\n") {
            self.line = Line::Starting;
        }
        if self.is_searching() {
            self.stamp.clear();
            text = self.skip_replayed(time, text)?;
        }
        // With a tail, a line like those already sent may be one of them or a new one.
        if self.is_tail && self.has_rewound && !self.stamp.is_empty() && time == self.first_time {
            return Err(PlaceLost);
        }
        if !text.is_empty() {
            output.extend_from_slice(if self.keeps_times { &self.stamp } else { &[] });
            output.extend_from_slice(text);
            self.note(time, text);
        }
        self.stamp.clear();
        Ok(())
    }

    /// Returns the part of `text` that is past the place.
    fn skip_replayed<'a>(&mut self, time: Option<Timestamp>, text: &'a [u8]) -> Result<&'a [u8], PlaceLost> {
        let (Some(replayed), Some(place), Some(time)) = (&mut self.replayed, self.marks.back(), time) else {
            return Ok(&[]);
        };
        if time != place.time {
            return if time.duration_since(place.time) > DISORDER { Err(PlaceLost) } else { Ok(&[]) };
        }
        let (old, new) = text.split_at(text.len().min(place.length - replayed.length));
        replayed.add(old);
        if replayed.length == place.length {
            if replayed.checksum.sum() != place.checksum.sum() {
                return Err(PlaceLost);
            }
            self.replayed = None;
        }
        Ok(new)
    }

    fn note(&mut self, time: Option<Timestamp>, text: &[u8]) {
        let Some(time) = time else { return self.marks.clear() };
        self.first_time.get_or_insert(time);
        let known = self.marks.iter().rposition(|mark| mark.time == time);
        let mut mark = known.and_then(|index| self.marks.remove(index)).unwrap_or_else(|| Mark::at(time));
        mark.add(text);
        if self.marks.len() == REMEMBERED {
            self.marks.pop_front();
        }
        self.marks.push_back(mark);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{cuts, seeded, split};

    fn line(millis: i64, text: &str) -> String {
        format!("{:.9} {text}\n", Timestamp::from_millisecond(1_800_000_000_000 + millis).unwrap())
    }

    /// Plays `first`, a drop, and then `again` to its end.
    fn across_a_drop(mut cursor: LogCursor, first: &[String], again: &[String]) -> Result<String, PlaceLost> {
        let mut output = BytesMut::new();
        cursor.take(first.concat().as_bytes(), &mut output)?;
        cursor.rewind().ok_or(PlaceLost)?;
        cursor.take(again.concat().as_bytes(), &mut output)?;
        cursor.finish(&mut output).map(|()| String::from_utf8_lossy(&output).into())
    }

    #[test]
    fn a_log_goes_on_only_where_its_last_text_is_seen_again() {
        let tail = || LogCursor { is_tail: true, ..LogCursor::default() };
        let whole = LogCursor::default;
        let [a, b, c] = [line(0, "a"), line(1, "b"), line(2, "c")];
        for (case, cursor, first, again, expected) in [
            ("a tail", tail(), vec![b.clone()], vec![a.clone(), b.clone(), c.clone()], Ok("b\nc\n")),
            ("the end of a long line first", whole(), vec![a.clone()], vec!["rest\n".into(), a.clone()], Ok("a\n")),
            ("edged's own words", whole(), vec![a.clone()], vec![a.clone(), "failed".into()], Ok("a\nfailed")),
            ("a rotation", whole(), vec![a.clone()], vec![b.clone(), c.clone()], Err(PlaceLost)),
            ("an empty new file", whole(), vec![a.clone()], vec![], Err(PlaceLost)),
            ("other text at that time", whole(), vec![a.clone()], vec![line(0, "x"), b], Err(PlaceLost)),
            ("no line yet", whole(), vec![], vec![a.clone()], Err(PlaceLost)),
            ("a tail among twins", tail(), vec![a.clone()], vec![a.clone(), a.clone(), c], Err(PlaceLost)),
        ] {
            assert_eq!(across_a_drop(cursor, &first, &again), expected.map(String::from), "{case}");
        }
    }

    #[test]
    fn a_much_later_line_ends_the_search_at_once() {
        let mut cursor = LogCursor::default();
        cursor.take(line(0, "old container").as_bytes(), &mut BytesMut::new()).unwrap();
        cursor.rewind();
        assert_eq!(cursor.take(line(4000, "new container").as_bytes(), &mut BytesMut::new()), Err(PlaceLost));
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Times repeat and go back a little, and lines repeat or look like times themselves.
        #[test]
        fn every_byte_arrives_once_wherever_the_drops_fall(
            lines in vec((0..3i64, 0..3i64, "(|x|x y|2027-01-15T08:00:00.000000000Z z)"), 1..40),
            drops in vec(any::<prop::sample::Index>(), 0..6), keeps_times: bool, cuts in cuts(),
        ) {
            let mut clock = 0;
            let lines: Vec<_> = lines.into_iter().map(|(step, back, text)| {
                clock += step;
                ((clock - back) * 700, text)
            }).collect();
            let log_since = |since: Option<Timestamp>| -> String {
                let stamped = lines.iter().map(|(millis, text)| line(*millis, text));
                stamped.filter(|line| since.is_none_or(|since| line[..30].parse::<Timestamp>().unwrap() >= since)).collect()
            };
            let mut cursor = LogCursor { keeps_times, ..LogCursor::default() };
            let mut output = BytesMut::new();
            let mut log = log_since(None);
            cursor.take(&log.as_bytes()[..32], &mut output).unwrap();
            for drop in drops.iter().map(Some).chain([None]) {
                log = log_since(cursor.rewind());
                for piece in split(&log.as_bytes()[..drop.map_or(log.len(), |it| it.index(log.len()))], &cuts) {
                    cursor.take(piece, &mut output).unwrap();
                }
            }
            cursor.finish(&mut output).unwrap();
            let plain = || lines.iter().flat_map(|(_, text)| [text, "\n"]).collect();
            prop_assert_eq!(String::from_utf8_lossy(&output), if keeps_times { log_since(None) } else { plain() });
        }
    }
}
