//! WebSocket frames (RFC 6455).
//!
//! The edge puts raw bytes in text frames, which the usual crates reject as invalid UTF-8.

use base64::prelude::*;
use bytes::{Buf, BufMut, BytesMut};

const MAX_CONTROL_PAYLOAD: u64 = 125;

/// The kind of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Continuation = 0,
    Text = 1,
    Binary = 2,
    Close = 8,
    Ping = 9,
    Pong = 10,
}

impl Opcode {
    /// Says whether this is a ping, a pong or a close.
    pub fn is_control(self) -> bool {
        matches!(self, Self::Close | Self::Ping | Self::Pong)
    }
}

/// Why a WebSocket frame cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame has a reserved bit or opcode")]
    Reserved,
    #[error("a control frame is fragmented or too long")]
    BadControl,
    #[error("a frame is masked the wrong way")]
    Masking,
    #[error("fragments are out of order")]
    Fragments,
    #[error("a message is longer than {0} bytes")]
    TooLong(usize),
}

/// The end of a connection that sends a frame. Only a client masks its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

/// The header of one frame.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub last: bool,
    pub opcode: Opcode,
    pub mask: Option<[u8; 4]>,
    pub size: usize,
    pub payload_size: u64,
}

impl Header {
    /// Reads a header, or returns `None` until all of it is there.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, FrameError> {
        let [first, second, ref rest @ ..] = *bytes else { return Ok(None) };
        let opcode = match first & 0x7f {
            0 => Opcode::Continuation,
            1 => Opcode::Text,
            2 => Opcode::Binary,
            8 => Opcode::Close,
            9 => Opcode::Ping,
            10 => Opcode::Pong,
            _ => return Err(FrameError::Reserved),
        };
        let mut rest = rest;
        let payload_size = match second & 0x7f {
            126 => rest.try_get_u16().map(u64::from),
            127 => rest.try_get_u64(),
            short => Ok(u64::from(short)),
        };
        let mask = (second & 0x80 != 0).then(|| rest.try_get_u32().map(u32::to_be_bytes)).transpose();
        let (Ok(payload_size), Ok(mask)) = (payload_size, mask) else { return Ok(None) };
        let last = first & 0x80 != 0;
        if opcode.is_control() && (!last || payload_size > MAX_CONTROL_PAYLOAD) {
            return Err(FrameError::BadControl);
        }
        Ok(Some(Self { last, opcode, mask, size: bytes.len() - rest.len(), payload_size }))
    }

    /// Returns the side that sends such a frame.
    pub fn sender(&self) -> Side {
        if self.mask.is_some() { Side::Client } else { Side::Server }
    }

    /// Returns the size of header and payload together, if the payload is at most `limit` bytes.
    pub fn frame_size(&self, limit: usize) -> Option<usize> {
        usize::try_from(self.payload_size).ok().filter(|size| *size <= limit)?.checked_add(self.size)
    }

    /// Takes this frame, which must be all there, off `input` and returns its plain payload.
    pub fn take_payload(&self, input: &mut BytesMut, frame_size: usize) -> BytesMut {
        let mut payload = input.split_to(frame_size);
        payload.advance(self.size);
        if let Some(mask) = self.mask {
            apply_mask(&mut payload, mask);
        }
        payload
    }
}

/// Appends one frame, whose payload is the given parts joined.
pub fn encode(out: &mut BytesMut, opcode: Opcode, sender: Side, payload: &[&[u8]]) {
    let masked = sender == Side::Client;
    let size: usize = payload.iter().map(|part| part.len()).sum();
    let mask_bit = u8::from(masked) << 7;
    out.reserve(size + 14);
    out.put_u8(0x80 | opcode as u8);
    match (u8::try_from(size), u16::try_from(size)) {
        (Ok(size @ ..126), _) => out.put_u8(mask_bit | size),
        (_, Ok(size)) => {
            out.put_u8(mask_bit + 126);
            out.put_u16(size);
        }
        _ => {
            out.put_u8(mask_bit + 127);
            out.put_u64(size as u64);
        }
    }
    let mask = masked.then(|| fastrand::u32(..).to_be_bytes());
    out.extend(mask.into_iter().flatten());
    let start = out.len();
    payload.iter().for_each(|part| out.put_slice(part));
    if let (Some(mask), Some(written)) = (mask, out.get_mut(start..)) {
        apply_mask(written, mask);
    }
}

fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) {
    let (words, tail) = bytes.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    tail.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

/// Returns the `Sec-WebSocket-Accept` that answers a client's key.
pub fn accept_key(client_key: &[u8]) -> String {
    use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
    BASE64_STANDARD
        .encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[client_key, b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat()))
}

/// A whole message, or a control frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole text or binary message.
    Data(BytesMut),
    Ping(BytesMut),
    Pong(BytesMut),
    Close,
}

/// Puts frames together into messages.
pub struct Decoder {
    sender: Side,
    max_message: usize,
    fragments: Option<BytesMut>,
}

impl Decoder {
    /// Makes a decoder for what `sender` sends.
    pub fn new(sender: Side, max_message: usize) -> Self {
        Self { sender, max_message, fragments: None }
    }

    /// Takes the next message or control frame from `input`, or returns `None` until all of it is there.
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, FrameError> {
        while let Some(header) = Header::parse(input)? {
            if header.sender() != self.sender {
                return Err(FrameError::Masking);
            }
            let gathered = self.fragments.as_ref().filter(|_| !header.opcode.is_control()).map_or(0, BytesMut::len);
            let size = header.frame_size(self.max_message - gathered).ok_or(FrameError::TooLong(self.max_message))?;
            if input.len() < size {
                break;
            }
            let payload = header.take_payload(input, size);
            match (header.opcode, &mut self.fragments) {
                (Opcode::Ping, _) => return Ok(Some(Frame::Ping(payload))),
                (Opcode::Pong, _) => return Ok(Some(Frame::Pong(payload))),
                (Opcode::Close, _) => return Ok(Some(Frame::Close)),
                (Opcode::Text | Opcode::Binary, None) => self.fragments = Some(payload),
                (Opcode::Continuation, Some(fragments)) => fragments.extend_from_slice(&payload),
                _ => return Err(FrameError::Fragments),
            }
            if header.last {
                return Ok(self.fragments.take().map(Frame::Data));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{cuts, seeded, split};

    fn decode_all(sender: Side, pieces: Vec<&[u8]>) -> Result<Vec<Frame>, FrameError> {
        let mut decoder = Decoder::new(sender, 70_000);
        let mut input = BytesMut::new();
        let mut frames = Vec::new();
        for piece in pieces {
            input.extend_from_slice(piece);
            while let Some(frame) = decoder.decode(&mut input)? {
                frames.push(frame);
            }
        }
        Ok(frames)
    }

    #[test]
    fn the_examples_of_rfc_6455_decode() {
        let hello = || BytesMut::from("Hello");
        assert_eq!(
            decode_all(Side::Client, vec![b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58"]),
            Ok(vec![Frame::Data(hello())])
        );
        assert_eq!(
            decode_all(Side::Server, vec![b"\x01\x03Hel\x89\x05Hello\x80\x02lo"]),
            Ok(vec![Frame::Ping(hello()), Frame::Data(hello())])
        );
        assert_eq!(accept_key(b"dGhlIHNhbXBsZSBub25jZQ=="), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    }

    #[test]
    fn each_violation_is_an_error() {
        for (bytes, error) in [
            (&b"\xc1\x00"[..], FrameError::Reserved),
            (b"\x83\x00", FrameError::Reserved),
            (b"\x09\x00", FrameError::BadControl),
            (b"\x89\x7e\x00\x7e", FrameError::BadControl),
            (b"\x81\x80\0\0\0\0", FrameError::Masking),
            (b"\x80\x00", FrameError::Fragments),
            (b"\x01\x00\x81\x00", FrameError::Fragments),
            (b"\x82\x7f\xff\xff\xff\xff\xff\xff\xff\xff", FrameError::TooLong(70_000)),
            (b"\x02\x01a\x80\x7f\0\0\0\0\0\x01\x11\x70", FrameError::TooLong(70_000)),
        ] {
            assert_eq!(decode_all(Side::Server, vec![bytes]), Err(error), "{bytes:x?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn messages_survive_any_split(
            sizes in vec(prop_oneof![0..300usize, 65_530..65_540usize], 0..6), sender in prop::sample::select(&[Side::Client, Side::Server][..]), cuts in cuts(),
        ) {
            let payloads: Vec<BytesMut> = sizes.iter().map(|size| (0..251u8).cycle().take(*size).collect()).collect();
            let mut wire = BytesMut::new();
            payloads.iter().for_each(|payload| encode(&mut wire, Opcode::Text, sender, &[payload]));
            prop_assert_eq!(decode_all(sender, split(&wire, &cuts)), Ok(payloads.into_iter().map(Frame::Data).collect()));
        }
    }
}
