//! WebSocket framing, with the channels that Kubernetes puts inside.
//!
//! Frames pass unchanged: the runtime takes each fragment for a whole message, so a long frame
//! cannot be split. It spans several tunnel messages instead.

use base64::prelude::*;
use bytes::{Buf, BytesMut};

use super::{BadFrame, Dialect, OutcomeFormat, PIECE, Progress, Step};
use crate::wire::websocket::{FrameError, Header, Opcode, Side, encode};

/// The runtime's own limit.
const MAX_FRAME: usize = 32 << 20;
/// With `MAX_FRAME`, this keeps a tunnel message under the 1 MiB at which the edge cuts it.
pub(super) const MAX_PIECES: usize = 33;
/// More than the runtime ever sends in one frame, so a cut leaves room to say why.
const WHOLE_FOR_CALLER: usize = 64 << 10;
const OUTCOME_CHANNEL: u8 = 3;
const CLOSE_NORMAL: u16 = 1000;
const CLOSE_ERROR: u16 = 1011;

#[derive(Default)]
struct Direction {
    /// Bytes of the current frame that have not moved yet, and how many move at a time.
    left: usize,
    piece: usize,
    mid_message: bool,
    closed: bool,
}

enum Next {
    Step(Step),
    Control(Opcode, BytesMut),
}

impl Direction {
    fn step(&mut self, input: &mut BytesMut, output: &mut BytesMut, sender: Side) -> Result<Next, FrameError> {
        if self.left == 0 {
            let Some(header) = Header::parse(input)? else { return Ok(Next::Step(Step::NeedMore)) };
            if header.sender() != sender {
                return Err(FrameError::Masking);
            }
            let size = header.frame_size(MAX_FRAME).ok_or(FrameError::TooLong(MAX_FRAME))?;
            let piece = size.div_ceil(MAX_PIECES).max(if sender == Side::Client { PIECE } else { WHOLE_FOR_CALLER });
            if input.len() < size.min(piece) {
                return Ok(Next::Step(Step::NeedMore));
            }
            match header.opcode {
                Opcode::Ping | Opcode::Pong => {
                    return Ok(Next::Control(header.opcode, header.take_payload(input, size)));
                }
                Opcode::Close => self.closed = true,
                Opcode::Text | Opcode::Binary | Opcode::Continuation => self.mid_message = !header.last,
            }
            self.left = size;
            self.piece = piece;
        }
        let Some(piece) = input.get(..self.left.min(self.piece)) else { return Ok(Next::Step(Step::NeedMore)) };
        let size = piece.len();
        output.extend_from_slice(piece);
        input.advance(size);
        self.left -= size;
        Ok(Next::Step(Step::Moved))
    }
}

#[derive(Default)]
pub(super) struct WebSocket {
    from_caller: Direction,
    from_edge: Direction,
    outcome: Option<OutcomeFormat>,
    base64: bool,
    progress: Progress,
}

impl WebSocket {
    pub(super) fn new(outcome: Option<OutcomeFormat>, version: &str) -> Self {
        Self { outcome, base64: version.contains("base64."), progress: Progress::at_start(outcome), ..Self::default() }
    }

    fn outcome_channel(&self) -> u8 {
        if self.base64 { b'0' + OUTCOME_CHANNEL } else { OUTCOME_CHANNEL }
    }

    /// A message of one byte only says that the channel is ready.
    fn begins_outcome(&self, input: &[u8]) -> bool {
        self.outcome.is_some()
            && self.from_edge.left == 0
            && Header::parse(input).ok().flatten().is_some_and(|header| {
                matches!(header.opcode, Opcode::Text | Opcode::Binary)
                    && header.payload_size > 1
                    && input.get(header.size) == Some(&self.outcome_channel())
            })
    }
}

impl Dialect for WebSocket {
    fn step_from_caller(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Step, BadFrame> {
        Ok(match self.from_caller.step(input, output, Side::Client)? {
            Next::Step(step) => step,
            Next::Control(opcode, payload) => {
                let mut answer = BytesMut::new();
                encode(&mut answer, Opcode::Pong, Side::Server, &[&payload]);
                Step::Ping((opcode == Opcode::Ping).then_some(answer))
            }
        })
    }

    fn step_from_edge(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Step, BadFrame> {
        let begins_close =
            self.from_edge.left == 0 && Header::parse(input)?.is_some_and(|it| it.opcode == Opcode::Close);
        if begins_close && self.progress == Progress::OutcomeDue {
            return Ok(Step::EndedEarly);
        }
        let is_outcome = self.begins_outcome(input);
        let step = match self.from_edge.step(input, output, Side::Server)? {
            Next::Step(step) => step,
            Next::Control(Opcode::Pong, payload) if let Ok(number) = payload[..].try_into() => {
                Step::Acknowledged(u32::from_be_bytes(number))
            }
            Next::Control(..) => Step::Ping(None),
        };
        if is_outcome && step == Step::Moved {
            self.progress = Progress::OutcomeSeen;
        }
        Ok(step)
    }

    fn between_frames_to_edge(&self) -> bool {
        self.from_caller.left == 0
    }

    fn between_frames_to_caller(&self) -> bool {
        self.from_edge.left == 0 && !self.from_edge.closed
    }

    fn ping_edge(&self, number: u32, output: &mut BytesMut) {
        encode(output, Opcode::Ping, Side::Client, &[&number.to_be_bytes()]);
    }

    fn probe_caller(&self, output: &mut BytesMut) {
        encode(output, Opcode::Pong, Side::Server, &[]);
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    /// In mid-frame nothing can be added, and the client sees the truncation for itself.
    fn finish(&mut self, failure: Option<&str>, output: &mut BytesMut) {
        if !self.between_frames_to_caller() {
            return;
        }
        if let Some((message, format)) = failure.zip(self.outcome).filter(|_| !self.from_edge.mid_message) {
            let outcome = format.failure(message);
            match self.base64 {
                true => encode(
                    output,
                    Opcode::Text,
                    Side::Server,
                    &[&[self.outcome_channel()], BASE64_STANDARD.encode(outcome).as_bytes()],
                ),
                false => encode(output, Opcode::Binary, Side::Server, &[&[self.outcome_channel()], outcome.as_bytes()]),
            }
        }
        let code = if failure.is_some() { CLOSE_ERROR } else { CLOSE_NORMAL };
        encode(output, Opcode::Close, Side::Server, &[&code.to_be_bytes()]);
        self.from_edge.closed = true;
    }

    fn awaits_close(&self) -> bool {
        !self.from_edge.closed
    }

    fn caller_closed(&self) -> bool {
        self.from_caller.closed
    }
}
