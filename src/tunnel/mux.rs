//! The streams of one tunnel, as a state machine without I/O.
//!
//! A message that reaches a stream while the edge closes it can panic edgecore, and one that
//! arrives before the stream is registered is dropped. So on each stream:
//!
//! - the id is never used again;
//! - nothing follows the request until the edge has sent data, except a late remove where it may never send any;
//! - at most one remove is sent, and nothing after it;
//! - nothing is sent after the edge's remove;
//! - a stream whose caller left gets time to end from the edge's side.
//!
//! A stream keeps its slot until the edge has ended it, because until then it costs the edge a connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::wire::tunnel::{Kind, Message};

/// How long to wait before removing an abandoned stream. A short response ends by itself in this time.
const LINGER: Duration = Duration::from_secs(1);
/// How long the edge then has to confirm the remove. One whose stdin is blocked, or whose dial failed, never does.
const CONFIRMATION: Duration = Duration::from_secs(30);
/// The same where no confirmation is expected.
const UNLIKELY_CONFIRMATION: Duration = Duration::from_secs(1);
/// Streams kept without a caller, mostly ones that the edge never answered.
const MAX_ABANDONED: usize = 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it answered on stream {0}, which was never opened")]
pub(super) struct NeverOpened(u64);

pub(super) struct Mux<Sink, Slot> {
    next_id: u64,
    streams: BTreeMap<u64, Entry<Sink, Slot>>,
    attached: usize,
    /// Streams with something to send, each once. They take turns, a message at a time.
    turns: VecDeque<u64>,
    /// When each abandoned stream is next due: first for its remove, and then to give up its slot.
    deadlines: BTreeSet<(Instant, u64)>,
}

struct Entry<Sink, Slot> {
    phase: Phase,
    /// `None` once the caller has left.
    sink: Option<Sink>,
    /// `None` once the edge has taken too long to end the stream.
    slot: Option<Slot>,
    outbox: VecDeque<Bytes>,
    remove_due: bool,
    expected: Expected,
    has_lingered: bool,
    has_turn: bool,
}

/// What the edge will do with a stream.
#[derive(PartialEq, Eq)]
enum Expected {
    Answer,
    AnswerOrSilence,
    /// It has stopped reading the stream's messages, so it will not confirm a remove either.
    Nothing,
}

enum Phase {
    Unsent(Bytes),
    Unanswered,
    Answered,
    /// Our remove is sent, and the edge's is due.
    Removed,
}

impl<Sink, Slot> Default for Mux<Sink, Slot> {
    fn default() -> Self {
        Self { next_id: 1, streams: BTreeMap::new(), attached: 0, turns: VecDeque::new(), deadlines: BTreeSet::new() }
    }
}

impl<Sink, Slot> Mux<Sink, Slot> {
    pub(super) fn next_id(&self) -> u64 {
        self.next_id
    }

    /// Opens the stream `next_id()`.
    pub(super) fn open(&mut self, request: Bytes, sink: Sink, slot: Slot) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        self.attached += 1;
        let entry = Entry {
            phase: Phase::Unsent(request),
            sink: Some(sink),
            slot: Some(slot),
            outbox: VecDeque::new(),
            remove_due: false,
            expected: Expected::Answer,
            has_lingered: false,
            has_turn: false,
        };
        self.streams.insert(id, entry);
        self.offer_turn(id);
        id
    }

    /// Lets the stream be removed although it has no answer. edged always answers, but another server may not.
    pub(super) fn allow_silence(&mut self, id: u64) {
        self.streams.entry(id).and_modify(|entry| entry.expected = Expected::AnswerOrSilence);
    }

    pub(super) fn mark_stuck(&mut self, id: u64) {
        self.streams.entry(id).and_modify(|entry| entry.expected = Expected::Nothing);
    }

    /// Sends the remove while the caller stays, to see whether the edge confirms it.
    pub(super) fn remove_now(&mut self, id: u64) {
        self.streams.entry(id).and_modify(|entry| entry.remove_due = true);
        self.offer_turn(id);
    }

    /// Data for a stream that has ended is dropped.
    pub(super) fn send(&mut self, id: u64, data: Bytes) {
        if let Some(entry) = self.streams.get_mut(&id).filter(|entry| entry.sink.is_some()) {
            entry.outbox.push_back(data);
            self.offer_turn(id);
        }
    }

    /// The caller has left. What it already sent is still delivered.
    pub(super) fn abandon(&mut self, id: u64, now: Instant) {
        let Some(entry) = self.streams.get_mut(&id).filter(|entry| entry.sink.is_some()) else { return };
        entry.sink = None;
        self.attached -= 1;
        if matches!(entry.phase, Phase::Unsent(_)) {
            self.streams.remove(&id);
            self.turns.retain(|turn| *turn != id);
            return;
        }
        self.deadlines.insert((now + LINGER, id));
        if self.streams.len() - self.attached > MAX_ABANDONED {
            self.forget_oldest_abandoned();
        }
    }

    /// Those that hold a slot, or would keep running on the edge, are forgotten last.
    fn forget_oldest_abandoned(&mut self) {
        let abandoned = self.streams.iter().filter(|(_, entry)| entry.sink.is_none());
        let worth = |entry: &Entry<Sink, Slot>| (entry.slot.is_some(), matches!(entry.phase, Phase::Answered));
        if let Some((&id, _)) = abandoned.min_by_key(|(id, entry)| (worth(entry), **id)) {
            self.streams.remove(&id);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, id)) = self.deadlines.pop_first()
        {
            let Some(entry) = self.streams.get_mut(&id) else { continue };
            if !std::mem::replace(&mut entry.has_lingered, true) {
                let is_unlikely = match entry.expected {
                    Expected::Answer => false,
                    Expected::AnswerOrSilence => !matches!(entry.phase, Phase::Answered),
                    Expected::Nothing => true,
                };
                self.deadlines.insert((now + if is_unlikely { UNLIKELY_CONFIRMATION } else { CONFIRMATION }, id));
                entry.remove_due = true;
                self.offer_turn(id);
            } else if matches!(entry.phase, Phase::Removed) {
                self.streams.remove(&id);
            } else {
                entry.slot = None;
            }
        }
        if self.deadlines.is_empty() {
            // Most tunnels are idle, and an emptied set keeps one allocation.
            self.deadlines = BTreeSet::new();
        }
    }

    /// Abandons every stream, with no lingering, and returns the sinks that were still attached.
    pub(super) fn abandon_all(&mut self) -> Vec<Sink> {
        let sinks = self.streams.values_mut().filter_map(|entry| entry.sink.take()).collect();
        self.attached = 0;
        self.streams.retain(|_, entry| matches!(entry.phase, Phase::Answered));
        for entry in self.streams.values_mut() {
            entry.outbox.clear();
            entry.remove_due = true;
            entry.has_turn = true;
        }
        self.turns = self.streams.keys().copied().collect();
        sinks
    }

    /// Where the edge's data on `id` goes, if anyone still wants it.
    pub(super) fn data_from_edge(&mut self, id: u64) -> Result<Option<&Sink>, NeverOpened> {
        self.check_opened(id)?;
        if let Some(entry) = self.streams.get_mut(&id).filter(|entry| matches!(entry.phase, Phase::Unanswered)) {
            entry.phase = Phase::Answered;
            self.offer_turn(id);
        }
        Ok(self.streams.get(&id).and_then(|entry| entry.sink.as_ref()))
    }

    pub(super) fn remove_from_edge(&mut self, id: u64) -> Result<Option<Sink>, NeverOpened> {
        self.check_opened(id)?;
        let sink = self.streams.remove(&id).and_then(|entry| entry.sink);
        self.attached -= usize::from(sink.is_some());
        if self.streams.is_empty() {
            // This frees the collections, and the deadlines of streams that are gone.
            *self = Self { next_id: self.next_id, ..Self::default() };
        }
        Ok(sink)
    }

    fn check_opened(&self, id: u64) -> Result<(), NeverOpened> {
        let unsent = self.streams.get(&id).is_some_and(|entry| matches!(entry.phase, Phase::Unsent(_)));
        match (1..self.next_id).contains(&id) && !unsent {
            true => Ok(()),
            false => Err(NeverOpened(id)),
        }
    }

    /// Call this only when the message can be written at once. A message that waited elsewhere could follow the
    /// edge's remove, which is unsafe.
    pub(super) fn next_message(&mut self) -> Option<Message> {
        while let Some(id) = self.turns.pop_front() {
            let Some(entry) = self.streams.get_mut(&id) else { continue };
            entry.has_turn = false;
            let (kind, payload) = if let Phase::Unsent(request) = &mut entry.phase {
                let request = std::mem::take(request);
                entry.phase = Phase::Unanswered;
                (Kind::Open, request)
            } else if let Some(data) = entry.outbox.pop_front() {
                (Kind::Data, data)
            } else if entry.slot.is_some() {
                entry.phase = Phase::Removed;
                (Kind::Remove, Bytes::new())
            } else {
                self.streams.remove(&id);
                (Kind::Remove, Bytes::new())
            };
            self.offer_turn(id);
            return Some(Message { id, kind, payload });
        }
        None
    }

    /// Streams that both ends still use.
    pub(super) fn attached(&self) -> usize {
        self.attached
    }

    pub(super) fn sinks(&self) -> impl Iterator<Item = (u64, &Sink)> {
        self.streams.iter().filter_map(|(id, entry)| Some((*id, entry.sink.as_ref()?)))
    }

    fn offer_turn(&mut self, id: u64) {
        let Some(entry) = self.streams.get_mut(&id) else { return };
        let has_message = match entry.phase {
            Phase::Unsent(_) => true,
            Phase::Unanswered => entry.remove_due && entry.expected == Expected::AnswerOrSilence,
            Phase::Removed => false,
            Phase::Answered => entry.remove_due || !entry.outbox.is_empty(),
        };
        if has_message && !entry.has_turn {
            entry.has_turn = true;
            self.turns.push_back(id);
        }
    }
}

#[cfg(test)]
mod tests;
