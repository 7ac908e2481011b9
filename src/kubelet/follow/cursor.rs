//! How far a followed log has got, so that it can go on from there after its tunnel has dropped.
//!
//! edged starts each line with its time, and can send the log again from a given second or line. Times are not unique, and
//! those of stdout and stderr are not quite in order. So the place is the last line's time, with the length and the
//! checksum of all the text at that time. Only a log that shows the same text again is continued.

use std::collections::VecDeque;

use bytes::BytesMut;
use flate2::Crc;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::exchange::LONGEST_STAMP;

/// How much earlier a line's time may be than that of a line before it.
const DISORDER: SignedDuration = SignedDuration::from_secs(3);
/// A time can come back after this many others.
const REMEMBERED: usize = 16;

/// The log that edged sends again does not show the place where the first one stopped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum PlaceLost {
    #[error("its last line is not in the node's log any more, which may have been rotated, or the container restarted")]
    Missing,
    #[error("it began among lines that share one time, so new ones cannot be told from those before its start")]
    AmongTwins,
}

/// Where the place is looked for.
#[derive(Clone, Copy)]
pub(super) enum Search {
    ToTheEnd,
    /// A tail that begins at the place's time may lack lines with that time, unless all of them have been passed on.
    Tail {
        lines: usize,
        may_begin_at_place: bool,
    },
}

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
    /// `None` until the first drop.
    search: Option<Search>,
    /// The lines with other times that the search has passed.
    passed: usize,
    /// Once times have jumped back, a late one no longer shows that the place has been passed.
    has_jumped_back: bool,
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
        if self.is_searching() { Err(PlaceLost::Missing) } else { Ok(()) }
    }

    /// Prepares for the log to come again, and returns the time that it must start from. `None` with no place.
    pub(super) fn rewind(&mut self, search: Search) -> Option<Timestamp> {
        let time = self.marks.back()?.time;
        self.line = Line::Starting;
        self.stamp.clear();
        self.replayed = Some(Mark::at(time));
        (self.search, self.passed) = (Some(search), 0);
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
        if self.is_tail && self.search.is_some() && !self.stamp.is_empty() && time == self.first_time {
            return Err(PlaceLost::AmongTwins);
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
            self.passed += usize::from(text.ends_with(b"\n"));
            let is_past = time.duration_since(place.time) > DISORDER && !self.has_jumped_back;
            let is_exhausted = matches!(self.search, Some(Search::Tail { lines, .. }) if self.passed >= lines);
            return if is_past || is_exhausted { Err(PlaceLost::Missing) } else { Ok(&[]) };
        }
        if self.passed == 0 && matches!(self.search, Some(Search::Tail { may_begin_at_place: false, .. })) {
            return Err(PlaceLost::Missing);
        }
        let (old, new) = text.split_at(text.len().min(place.length - replayed.length));
        replayed.add(old);
        if replayed.length == place.length {
            if replayed.checksum.sum() != place.checksum.sum() {
                return Err(PlaceLost::Missing);
            }
            self.replayed = None;
        }
        Ok(new)
    }

    fn note(&mut self, time: Option<Timestamp>, text: &[u8]) {
        let Some(time) = time else { return self.marks.clear() };
        self.first_time.get_or_insert(time);
        self.has_jumped_back |= self.marks.back().is_some_and(|last| last.time.duration_since(time) > DISORDER);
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
        cursor.rewind(Search::ToTheEnd).ok_or(PlaceLost::Missing)?;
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
            ("a rotation", whole(), vec![a.clone()], vec![b.clone(), c.clone()], Err(PlaceLost::Missing)),
            ("an empty new file", whole(), vec![a.clone()], vec![], Err(PlaceLost::Missing)),
            ("other text at that time", whole(), vec![a.clone()], vec![line(0, "x"), b], Err(PlaceLost::Missing)),
            ("no line yet", whole(), vec![], vec![a.clone()], Err(PlaceLost::Missing)),
            ("a tail among twins", tail(), vec![a.clone()], vec![a.clone(), a.clone(), c], Err(PlaceLost::AmongTwins)),
        ] {
            assert_eq!(across_a_drop(cursor, &first, &again), expected.map(String::from), "{case}");
        }
    }

    #[test]
    fn a_much_later_line_ends_the_search_at_once() {
        let mut cursor = LogCursor::default();
        cursor.take(line(0, "old container").as_bytes(), &mut BytesMut::new()).unwrap();
        cursor.rewind(Search::ToTheEnd);
        assert_eq!(cursor.take(line(4000, "new container").as_bytes(), &mut BytesMut::new()), Err(PlaceLost::Missing));
    }

    #[test]
    fn a_tail_is_searched_whatever_its_times_and_only_as_far_as_it_goes() {
        let [a, back, b] = [line(0, "a"), line(-60_000, "back"), line(9000, "b")];
        let before = line(-1, "before");
        for (first, again, expected) in [
            (vec![&a], vec![&before, &a, &back, &b], Ok("a\nback\nb\n")),
            (vec![&a, &back], vec![&a, &back, &b], Ok("a\nback\nb\n")),
            (vec![&a], vec![&back, &back, &back, &back], Err(PlaceLost::Missing)),
            (vec![&a], vec![&a, &a, &a, &a], Err(PlaceLost::Missing)),
        ] {
            let (mut cursor, mut output) = (LogCursor::default(), BytesMut::new());
            first.iter().for_each(|line| cursor.take(line.as_bytes(), &mut output).unwrap());
            cursor.rewind(Search::Tail { lines: 4, may_begin_at_place: false });
            let taken = again.iter().try_for_each(|line| cursor.take(line.as_bytes(), &mut output));
            assert_eq!(taken.map(|()| str::from_utf8(&output).unwrap()), expected, "{again:?}");
        }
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
                log = log_since(cursor.rewind(Search::ToTheEnd));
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
