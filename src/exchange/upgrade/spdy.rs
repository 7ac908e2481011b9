//! Exec, attach and port-forward over SPDY.
//!
//! A client opens a command's streams one by one, and waits for each reply. On a slow link that
//! can outlast the 30 s that the runtime allows. So the gateway replies at once, in its place.
//!
//! An exec then takes two round trips to the edge in place of up to seven, and stdin is held until the runtime has
//! replied too. A command that is cut before it has opened all its streams has no place for a reason, so kubectl prints
//! `Stream reset` and exits 1.

use bytes::BytesMut;

use super::{BadFrame, Cargo, Dialect, OutcomeFormat, Progress, Step};
use crate::wire::spdy::{Decoder, FIN, Frame, GOAWAY, Opener, PING, RST_STREAM, SYN_REPLY, SYN_STREAM, stream_of};
use crate::wire::spdy_headers::HeaderReader;

/// The runtime echoes only odd ids, and clients keep theirs below 2^31.
const OUR_PINGS: u32 = 1 << 31 | 1;
/// A command has an error stream, stdin, stdout, stderr and resize.
const COMMAND_STREAMS: usize = 5;

#[derive(Default)]
pub(super) struct Spdy {
    from_caller: Decoder,
    from_edge: Decoder,
    opener: Opener,
    outcome: Option<OutcomeFormat>,
    progress: Progress,
    /// A command's streams in the order opened. Kubernetes clients open the error stream first.
    streams: Vec<u32>,
    /// Those that the runtime has not accepted yet.
    unanswered: Vec<u32>,
    /// The runtime may drop data until it has accepted every stream, so the caller's first data frame waits
    /// here.
    held: Option<Frame>,
    finished: bool,
    /// Only for a port-forward.
    headers: Option<HeaderReader>,
    ports: Vec<u16>,
}

impl Spdy {
    pub(super) fn new(outcome: Option<OutcomeFormat>, cargo: Cargo) -> Self {
        let headers = (cargo == Cargo::ForwardedPorts).then(HeaderReader::default);
        Self { outcome, progress: Progress::at_start(outcome), headers, ..Self::default() }
    }

    fn rules_out_an_outcome(&self, frame: &Frame) -> bool {
        let error_stream = self.streams.first().copied();
        match frame {
            Frame::Control { kind: RST_STREAM, body, .. } => stream_of(body) == error_stream,
            Frame::Control { kind, .. } => *kind == GOAWAY,
            Frame::Data { stream, flags, body } => Some(*stream) == error_stream && flags & FIN != 0 && body.is_empty(),
        }
    }
}

impl Dialect for Spdy {
    fn step_from_caller(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Step, BadFrame> {
        let frame = match self.held.take() {
            None => self.from_caller.decode(input)?,
            held => held,
        };
        let Some(frame) = frame else { return Ok(Step::NeedMore) };
        if let Some((reader, block)) = self.headers.as_mut().zip(frame.header_block()).filter(|_| !self.finished) {
            self.ports.extend(reader.values(block, "port")?.iter().filter_map(|port| port.parse::<u16>().ok()));
        }
        match &frame {
            Frame::Data { .. } if self.is_opening() => {
                self.held = Some(frame);
                return Ok(Step::NeedMore);
            }
            Frame::Control { kind: PING, body, .. } => {
                let mut answer = BytesMut::new();
                frame.encode(&mut answer);
                return Ok(Step::Ping(body.last().is_some_and(|low| low % 2 == 1).then_some(answer)));
            }
            Frame::Control { kind: SYN_STREAM, body, .. }
                if self.outcome.is_some()
                    && self.streams.len() < COMMAND_STREAMS
                    && let Some(stream) = stream_of(body) =>
            {
                self.streams.push(stream);
                let mut answer = BytesMut::new();
                if self.finished {
                    Frame::refusal(stream).encode(&mut answer);
                    return Ok(Step::Refused(answer));
                }
                self.unanswered.push(stream);
                self.opener.reply(stream).encode(&mut answer);
                frame.encode(output);
                return Ok(Step::Opened(answer));
            }
            _ => {}
        }
        frame.encode(output);
        Ok(Step::Moved)
    }

    fn step_from_edge(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Step, BadFrame> {
        let Some(frame) = self.from_edge.decode(input)? else { return Ok(Step::NeedMore) };
        if self.progress == Progress::OutcomeDue && self.rules_out_an_outcome(&frame) {
            return Ok(Step::EndedEarly);
        }
        match &frame {
            Frame::Control { kind: PING, body, .. } => {
                let id = body.first_chunk().map(|id| u32::from_be_bytes(*id)).filter(|id| id & OUR_PINGS == OUR_PINGS);
                return Ok(id.map_or(Step::Ping(None), |id| Step::Acknowledged((id ^ OUR_PINGS) >> 1)));
            }
            Frame::Control { kind: kind @ (SYN_REPLY | RST_STREAM), body, .. } if self.outcome.is_some() => {
                self.unanswered.retain(|stream| Some(*stream) != stream_of(body));
                if *kind == SYN_REPLY {
                    return Ok(Step::Accepted);
                }
            }
            Frame::Data { stream, body, .. } if self.streams.first() == Some(stream) && !body.is_empty() => {
                self.progress = Progress::OutcomeSeen;
            }
            _ => {}
        }
        frame.encode(output);
        Ok(match frame {
            // Where there is stdin, it has this place, and carries nothing back.
            Frame::Data { stream, body, .. } if self.streams.get(1) == Some(&stream) => Step::Stdout(body),
            _ => Step::Moved,
        })
    }

    fn between_frames_to_edge(&self) -> bool {
        true
    }

    fn between_frames_to_caller(&self) -> bool {
        true
    }

    fn ping_edge(&self, number: u32, output: &mut BytesMut) {
        Frame::ping(OUR_PINGS | number << 1).encode(output);
    }

    /// It reads as the answer to a ping that the caller never sent.
    fn probe_caller(&self, output: &mut BytesMut) {
        Frame::ping(OUR_PINGS).encode(output);
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    fn is_opening(&self) -> bool {
        !self.unanswered.is_empty()
    }

    fn holds_input(&self) -> bool {
        self.is_opening() && self.held.is_some()
    }

    fn take_ports(&mut self) -> Vec<u16> {
        std::mem::take(&mut self.ports)
    }

    fn finish(&mut self, failure: Option<&str>, output: &mut BytesMut) {
        let mut outcome = failure.zip(self.outcome).map(|(message, format)| format.failure(message));
        for &stream in &self.streams {
            let body = outcome.take().unwrap_or_default().as_str().into();
            Frame::Data { stream, flags: FIN, body }.encode(output);
        }
        self.unanswered.clear();
        self.finished = true;
    }

    fn awaits_close(&self) -> bool {
        false
    }

    /// A SPDY client ends by closing its socket.
    fn caller_closed(&self) -> bool {
        false
    }
}
