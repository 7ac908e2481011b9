//! SPDY/3 framing. Header blocks stay compressed and unread.
//!
//! A client opens a command's streams one by one, and waits for each reply. On a slow link that
//! can outlast the 30 s that the runtime allows. So the gateway replies at once, in its place.

use bytes::{Buf, BufMut, BytesMut};

use super::{BadFrame, Dialect, OutcomeFormat, PIECE, Progress, Step};

pub const SYN_STREAM: u16 = 1;
pub const SYN_REPLY: u16 = 2;
pub const RST_STREAM: u16 = 3;
pub const PING: u16 = 6;
pub const FIN: u8 = 1;

const HEADER: usize = 8;
const CONTROL_VERSION_3: u32 = 0x8003 << 16;
const REFUSED_STREAM: u32 = 3;
const MAX_CONTROL: usize = 64 << 10;
/// The runtime echoes only odd ids, and clients keep theirs below 2^31.
const OUR_PINGS: u32 = 1 << 31 | 1;
/// A command has an error stream, stdin, stdout, stderr and resize.
const COMMAND_STREAMS: usize = 5;
/// All header blocks in one direction form one zlib stream, which starts with these bytes.
const ZLIB_START: &[u8] = b"\x78\x01";
/// A stored zlib block that holds a count of no headers, and a flush marker.
const NO_HEADERS: &[u8] = b"\0\x04\0\xfb\xff\0\0\0\0\0\0\0\xff\xff";

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Control { kind: u16, flags: u8, body: BytesMut },
    Data { stream: u32, flags: u8, body: BytesMut },
}

impl Frame {
    pub fn encode(&self, output: &mut BytesMut) {
        let (first, flags, body) = match self {
            Self::Control { kind, flags, body } => (CONTROL_VERSION_3 | u32::from(*kind), flags, body),
            Self::Data { stream, flags, body } => (*stream, flags, body),
        };
        output.reserve(HEADER + body.len());
        output.put_u32(first);
        output.put_u8(*flags);
        output.put_uint(body.len() as u64, 3);
        output.put_slice(body);
    }

    pub fn ping(id: u32) -> Self {
        Self::Control { kind: PING, flags: 0, body: id.to_be_bytes()[..].into() }
    }

    fn reply(stream: u32, is_first: bool) -> Self {
        let body = [&stream.to_be_bytes()[..], if is_first { ZLIB_START } else { &[] }, NO_HEADERS].concat();
        Self::Control { kind: SYN_REPLY, flags: 0, body: body[..].into() }
    }

    fn refusal(stream: u32) -> Self {
        let body = [stream, REFUSED_STREAM].map(u32::to_be_bytes).as_flattened().into();
        Self::Control { kind: RST_STREAM, flags: 0, body }
    }
}

/// Yields long data frames as several short ones, so that its output is always between frames.
#[derive(Default)]
pub struct Decoder {
    /// The stream, flags and remaining length of a data frame that has begun.
    unfinished: Option<(u32, u8, usize)>,
}

impl Decoder {
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, BadFrame> {
        let (stream, flags, left) = match (self.unfinished, input.first_chunk::<HEADER>()) {
            (Some(unfinished), _) => unfinished,
            (None, None) => return Ok(None),
            (None, Some(&[a, b, c, d, flags, high, middle, low])) => {
                let first = u32::from_be_bytes([a, b, c, d]);
                let length = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
                if first >> 31 == 1 {
                    return control(input, first, flags, length);
                }
                input.advance(HEADER);
                *self.unfinished.insert((first, flags, length))
            }
        };
        let size = left.min(PIECE);
        if input.len() < size {
            return Ok(None);
        }
        self.unfinished = (size < left).then_some((stream, flags, left - size));
        Ok(Some(Frame::Data { stream, flags: if size < left { 0 } else { flags }, body: input.split_to(size) }))
    }
}

fn control(input: &mut BytesMut, first: u32, flags: u8, length: usize) -> Result<Option<Frame>, BadFrame> {
    let kind = u16::try_from(first ^ CONTROL_VERSION_3).map_err(|_| BadFrame::Spdy("the version is not 3"))?;
    if length > MAX_CONTROL || (kind == PING && length != 4) {
        return Err(BadFrame::Spdy("a control frame has the wrong length"));
    }
    if input.len() < HEADER + length {
        return Ok(None);
    }
    input.advance(HEADER);
    Ok(Some(Frame::Control { kind, flags, body: input.split_to(length) }))
}

fn stream_of(control_body: &[u8]) -> Option<u32> {
    control_body.first_chunk().map(|id| u32::from_be_bytes(*id) & (u32::MAX >> 1))
}

pub(super) struct Spdy {
    from_caller: Decoder,
    from_edge: Decoder,
    outcome: Option<OutcomeFormat>,
    progress: Progress,
    /// A command's streams in the order opened. Kubernetes clients open the error stream first.
    streams: Vec<u32>,
    /// Those that the runtime has not accepted yet.
    unanswered: Vec<u32>,
    /// The runtime may drop data until it has, so the caller's first data waits here.
    held: Option<Frame>,
    finished: bool,
}

impl Spdy {
    pub fn new(outcome: Option<OutcomeFormat>) -> Self {
        Self {
            from_caller: Decoder::default(),
            from_edge: Decoder::default(),
            outcome,
            progress: Progress::at_start(outcome),
            streams: Vec::new(),
            unanswered: Vec::new(),
            held: None,
            finished: false,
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
                Frame::reply(stream, self.streams.len() == 1).encode(&mut answer);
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
        Ok(Step::Moved)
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
