//! Both directions of an upgraded stream, as a state machine without I/O.
//!
//! The edge queues 128 messages a stream, and one more blocks its whole tunnel. It acknowledges
//! nothing, but the runtime behind it answers pings, and an answer proves that every earlier
//! message has left the queue. Those pings ride at the end of data messages: any byte sent after a
//! command has ended resets its socket and discards the output that still waits there.
//!
//! The gateway answers the caller's own pings for that reason. Kubernetes clients take a missing exit status for
//! success, so a command that is cut gets a failure status with the reason. Whatever would end it without one is held
//! back, such as the resets that a runtime sends when it times a stream out.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::{BadFrame, Dialect, PIECE, Progress, Step};
use crate::tunnel::Flow;

/// No frame starts with this many messages unacknowledged. One that has started may finish.
const WINDOW: u64 = 64;
const PING_EVERY: u64 = 16;
const EDGE_QUEUE: u64 = 128;
const _: () = assert!(WINDOW + super::websocket::MAX_PIECES as u64 + 2 < EDGE_QUEUE);
/// Clients wait for one answer before they ping again.
const MAX_UNSENT_ANSWERS: usize = 4096;

/// A command with no stdin, whose caller runs it again after a drop, provided that it is told of no failure.
pub(crate) trait Retrying: Send + Sync {
    fn saw_stdout(&self, bytes: &[u8]);
    /// Notes a drop, unless the caller could take a stream that ends here for a whole one. It says which.
    fn accepts_drop(&self) -> bool;
}

/// The state of one upgraded stream.
pub struct Splice {
    dialect: Box<dyn Dialect>,
    pub from_caller: BytesMut,
    from_edge: BytesMut,
    credit: Credit,
    answers: BytesMut,
    caller_pinged: bool,
    has_ended_early: bool,
    pub(crate) retrying: Option<Arc<dyn Retrying>>,
}

impl Splice {
    /// Starts a stream. `from_edge` is what arrived behind the 101.
    pub fn new(dialect: Box<dyn Dialect>, from_edge: BytesMut) -> Self {
        Self {
            dialect,
            from_caller: BytesMut::new(),
            from_edge,
            credit: Credit::default(),
            answers: BytesMut::new(),
            caller_pinged: false,
            has_ended_early: false,
            retrying: None,
        }
    }

    /// Says whether the caller has to wait for the edge to catch up.
    pub fn is_out_of_credit(&self) -> bool {
        let is_window_full = self.dialect.between_frames_to_edge() && self.credit.unacknowledged() >= WINDOW;
        (is_window_full || self.dialect.holds_input()) && !self.has_outcome()
    }

    /// Says the same as `is_out_of_credit`, for the stream to note.
    pub fn input_flow(&self) -> Flow {
        if self.is_out_of_credit() { Flow::Blocked } else { Flow::Free }
    }

    /// Says whether the caller has opened a stream that the edge has not confirmed yet.
    pub fn is_opening(&self) -> bool {
        self.dialect.is_opening()
    }

    /// Returns the next tunnel message from `from_caller`, if there is one and credit allows it.
    pub fn next_for_edge(&mut self) -> Result<Option<Bytes>, BadFrame> {
        let mut message = BytesMut::new();
        while message.len() < PIECE && !self.is_out_of_credit() {
            match self.dialect.step_from_caller(&mut self.from_caller, &mut message)? {
                Step::NeedMore => break,
                Step::Moved if self.has_outcome() => message.clear(),
                Step::Moved if self.credit.is_ping_due() && self.dialect.between_frames_to_edge() => {
                    self.dialect.ping_edge(self.credit.ping(), &mut message);
                }
                Step::Ping(Some(answer)) if self.answers.len() < MAX_UNSENT_ANSWERS => {
                    self.answers.extend_from_slice(&answer);
                    self.caller_pinged = true;
                }
                Step::Opened(answer) => self.answers.extend_from_slice(&answer),
                _ => {}
            }
        }
        Ok(self.spend(message))
    }

    /// Returns the ports that a port-forward's frames have asked for since the last call.
    pub fn take_ports(&mut self) -> Vec<u16> {
        self.dialect.take_ports()
    }

    /// Returns a ping for the runtime's idle timer. It stands in for the caller's pings, which the gateway answers
    /// itself.
    pub fn keepalive(&mut self) -> Option<Bytes> {
        let mut message = BytesMut::new();
        if std::mem::take(&mut self.caller_pinged)
            && self.dialect.between_frames_to_edge()
            && !self.is_out_of_credit()
            && !self.has_outcome()
        {
            self.dialect.ping_edge(self.credit.ping(), &mut message);
        }
        self.spend(message)
    }

    fn spend(&mut self, message: BytesMut) -> Option<Bytes> {
        self.credit.sent += u64::from(!message.is_empty());
        (!message.is_empty()).then(|| message.freeze())
    }

    /// Takes bytes from the edge, and adds the frames that the caller should get to `to_caller`.
    pub fn take_from_edge(&mut self, bytes: Bytes, to_caller: &mut BytesMut) -> Result<(), BadFrame> {
        self.from_edge.unsplit(bytes.into());
        to_caller.reserve(self.from_edge.len());
        while !self.has_ended_early {
            self.take_answers(to_caller);
            match self.dialect.step_from_edge(&mut self.from_edge, to_caller)? {
                Step::NeedMore => break,
                Step::Acknowledged(number) => self.credit.acknowledge(number),
                Step::Stdout(bytes) => self.retrying.iter().for_each(|it| it.saw_stdout(&bytes)),
                Step::EndedEarly => self.has_ended_early = true,
                _ => {}
            }
        }
        if self.from_edge.is_empty() {
            self.from_edge = BytesMut::new();
        }
        Ok(())
    }

    /// Adds the gateway's own frames, such as answers to pings, to `to_caller`.
    pub fn take_answers(&mut self, to_caller: &mut BytesMut) {
        if !self.answers.is_empty() && self.dialect.between_frames_to_caller() {
            to_caller.extend_from_slice(&std::mem::take(&mut self.answers));
        }
    }

    /// Queues a ping that shows whether the caller is still there.
    pub fn probe_caller(&mut self) {
        if self.answers.is_empty() {
            self.dialect.probe_caller(&mut self.answers);
        }
    }

    /// Ends the stream after the edge's side has ended. It writes the last frames for the caller, and returns the
    /// reason if the stream is incomplete.
    pub fn finish(&mut self, cut: Option<String>, to_caller: &mut BytesMut) -> Option<String> {
        let failure = match self.dialect.progress() {
            Progress::OutcomeSeen => None,
            Progress::NoOutcomeDue
                if self.from_edge.is_empty() && !self.is_opening() && !self.dialect.awaits_close() =>
            {
                cut
            }
            Progress::NoOutcomeDue => cut.or_else(|| Some("the node ended the stream abruptly".into())),
            Progress::OutcomeDue => {
                cut.or_else(|| Some("the node ended the stream before the command's exit status arrived".into()))
            }
        };
        let message = failure.as_ref().map(|failure| format!("edgegate: the stream was cut: {failure}"));
        self.take_answers(to_caller);
        self.dialect.finish(message.as_deref(), to_caller);
        failure
    }

    /// After a drop, ends the stream with neither a failure nor an exit status if its caller will try again, and says
    /// whether it did.
    pub(super) fn leave_to_caller(&mut self, to_caller: &mut BytesMut) -> bool {
        let tries_again = !self.has_outcome() && self.retrying.as_ref().is_some_and(|it| it.accepts_drop());
        if tries_again {
            self.take_answers(to_caller);
            self.dialect.finish(None, to_caller);
        }
        tries_again
    }

    /// Reads and discards what the caller sends after the stream has ended.
    pub fn discard_from_caller(&mut self, to_caller: &mut BytesMut) -> Result<(), BadFrame> {
        loop {
            match self.dialect.step_from_caller(&mut self.from_caller, &mut BytesMut::new())? {
                Step::NeedMore => return Ok(()),
                Step::Refused(answer) => to_caller.extend_from_slice(&answer),
                _ => {}
            }
        }
    }

    /// Says whether the edge has ended the exchange without an outcome, although its stream may still be open.
    pub fn has_ended_early(&self) -> bool {
        self.has_ended_early
    }

    /// Says whether the edge has sent the command's outcome.
    pub fn has_outcome(&self) -> bool {
        self.dialect.progress() == Progress::OutcomeSeen
    }

    /// Says whether the caller has ended the exchange.
    pub fn caller_closed(&self) -> bool {
        self.dialect.caller_closed()
    }
}

#[derive(Default)]
struct Credit {
    sent: u64,
    acknowledged: u64,
    pinged_at: u64,
    /// The messages that end in an unanswered ping, oldest first.
    pings: VecDeque<u64>,
}

impl Credit {
    fn unacknowledged(&self) -> u64 {
        self.sent - self.acknowledged
    }

    fn is_ping_due(&self) -> bool {
        self.sent + 1 - self.pinged_at >= PING_EVERY
    }

    /// Numbers a ping in the message that is being built.
    fn ping(&mut self) -> u32 {
        self.pinged_at = self.sent + 1;
        self.pings.push_back(self.pinged_at);
        Self::number(self.pinged_at)
    }

    /// The runtime spreads pings over five queues, so a later answer stands for earlier ones too.
    fn acknowledge(&mut self, number: u32) {
        if let Some(position) = self.pings.iter().position(|message| Self::number(*message) == number) {
            self.acknowledged = self.pings.drain(..=position).next_back().unwrap_or(self.acknowledged);
        }
    }

    fn number(message: u64) -> u32 {
        (message % (1 << 30)) as u32
    }
}

#[cfg(test)]
mod tests;
