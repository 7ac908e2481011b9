//! SPDY/3 frames. Header blocks stay compressed.

use bytes::{Buf, BufMut, BytesMut};

pub(crate) const SYN_STREAM: u16 = 1;
pub(crate) const SYN_REPLY: u16 = 2;
pub(crate) const RST_STREAM: u16 = 3;
pub(crate) const PING: u16 = 6;
pub(crate) const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;
pub const FIN: u8 = 1;

const HEADER: usize = 8;
const CONTROL_VERSION_3: u32 = 0x8003 << 16;
const REFUSED_STREAM: u32 = 3;
const MAX_CONTROL: usize = 64 << 10;
/// Longer frames are passed on in pieces of this size, so that other streams get turns between them.
pub(crate) const PIECE: usize = 16 << 10;
const ZLIB_START: &[u8] = b"\x78\x01";

/// Why a SPDY frame cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SpdyError(pub(super) &'static str);

/// One SPDY frame.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Control { kind: u16, flags: u8, body: BytesMut },
    Data { stream: u32, flags: u8, body: BytesMut },
}

impl Frame {
    /// Appends the frame to `output`.
    pub(crate) fn encode(&self, output: &mut BytesMut) {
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

    /// Returns the frame's compressed headers, if it is of a kind that has some.
    pub(crate) fn header_block(&self) -> Option<&[u8]> {
        match self {
            Self::Control { kind: SYN_STREAM, body, .. } => Some(body.get(10..).unwrap_or_default()),
            Self::Control { kind: SYN_REPLY | HEADERS, body, .. } => Some(body.get(4..).unwrap_or_default()),
            _ => None,
        }
    }

    /// Returns a ping.
    pub(crate) fn ping(id: u32) -> Self {
        Self::Control { kind: PING, flags: 0, body: id.to_be_bytes()[..].into() }
    }

    /// Returns the frame that refuses a stream.
    pub(crate) fn refusal(stream: u32) -> Self {
        let body = [stream, REFUSED_STREAM].map(u32::to_be_bytes).as_flattened().into();
        Self::Control { kind: RST_STREAM, flags: 0, body }
    }
}

/// Makes the frames with headers for one direction, whose header blocks form one zlib stream.
#[derive(Default)]
pub(crate) struct Opener {
    has_begun: bool,
}

impl Opener {
    /// Makes the frame that opens `stream`.
    pub(crate) fn open(&mut self, stream: u32, headers: &[(&str, &str)]) -> Frame {
        let body = [&stream.to_be_bytes()[..], &[0; 6], &self.header_block(headers)].concat();
        Frame::Control { kind: SYN_STREAM, flags: 0, body: body[..].into() }
    }

    /// Makes the frame that accepts `stream`.
    pub(crate) fn reply(&mut self, stream: u32) -> Frame {
        let body = [&stream.to_be_bytes()[..], &self.header_block(&[])].concat();
        Frame::Control { kind: SYN_REPLY, flags: 0, body: body[..].into() }
    }

    /// Our own few headers, in stored zlib blocks, which need no dictionary.
    fn header_block(&mut self, headers: &[(&str, &str)]) -> Vec<u8> {
        let mut plain = Vec::new();
        plain.put_uint(headers.len() as u64, 4);
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            plain.put_uint(text.len() as u64, 4);
            plain.put_slice(text.as_bytes());
        }
        let mut block = if std::mem::replace(&mut self.has_begun, true) { Vec::new() } else { ZLIB_START.to_vec() };
        // The empty block is zlib's flush marker.
        for stored in [&plain[..], &[]] {
            block.put_u8(0);
            block.put_uint_le(stored.len() as u64, 2);
            block.put_uint_le(!stored.len() as u64, 2);
            block.put_slice(stored);
        }
        block
    }
}

/// Yields long data frames as several short ones, so that its output is always between frames.
#[derive(Default)]
pub(crate) struct Decoder {
    /// The stream, flags and remaining length of a data frame that has begun.
    unfinished: Option<(u32, u8, usize)>,
}

impl Decoder {
    /// Takes the next frame from `input`, or returns `None` until there is one.
    pub(crate) fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, SpdyError> {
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

fn control(input: &mut BytesMut, first: u32, flags: u8, length: usize) -> Result<Option<Frame>, SpdyError> {
    let kind = u16::try_from(first ^ CONTROL_VERSION_3).map_err(|_| SpdyError("the version is not 3"))?;
    if length > MAX_CONTROL || (kind == PING && length != 4) {
        return Err(SpdyError("a control frame has the wrong length"));
    }
    if input.len() < HEADER + length {
        return Ok(None);
    }
    input.advance(HEADER);
    Ok(Some(Frame::Control { kind, flags, body: input.split_to(length) }))
}

/// Returns the stream that a control frame is about.
pub(crate) fn stream_of(control_body: &[u8]) -> Option<u32> {
    control_body.first_chunk().map(|id| u32::from_be_bytes(*id) & (u32::MAX >> 1))
}
