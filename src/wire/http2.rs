//! The framing of HTTP/2, as far as is needed to watch a connection that h2 serves.

use bytes::{Buf, BufMut};

pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub(crate) const HEAD_SIZE: usize = 9;

pub(crate) const DATA: u8 = 0;
pub(crate) const HEADERS: u8 = 1;
pub(crate) const RST_STREAM: u8 = 3;
pub(crate) const SETTINGS: u8 = 4;
pub(crate) const PING: u8 = 6;
pub(crate) const WINDOW_UPDATE: u8 = 8;

pub(crate) const ACK: u8 = 1;
pub(crate) const END_STREAM: u8 = 1;
pub(crate) const END_HEADERS: u8 = 4;

/// One frame. Its payload is cut short if it is longer than the scanner keeps.
pub(crate) struct Frame<'a> {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub length: usize,
    pub payload: &'a [u8],
}

/// Appends one frame to `wire`.
pub(crate) fn encode(wire: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    wire.put_uint(payload.len() as u64, 3);
    wire.put_slice(&[kind, flags]);
    wire.put_u32(stream);
    wire.put_slice(payload);
}

/// Finds the frames in bytes that pass by in any pieces, and keeps up to `KEPT` bytes of each payload.
#[derive(Default)]
pub(crate) struct Scanner<const KEPT: usize> {
    kept: Vec<u8>,
    /// How much of the current frame has passed.
    seen: usize,
}

impl<const KEPT: usize> Scanner<KEPT> {
    /// Gives `found` each frame that ends within `bytes`.
    pub(crate) fn scan(&mut self, mut bytes: &[u8], mut found: impl FnMut(&Frame<'_>)) {
        while !bytes.is_empty() {
            let size = HEAD_SIZE + self.frame().map_or(0, |frame| frame.length);
            let (piece, rest) = bytes.split_at(bytes.len().min(size - self.seen));
            self.kept.extend_from_slice(piece.get(..HEAD_SIZE + KEPT - self.kept.len()).unwrap_or(piece));
            self.seen += piece.len();
            bytes = rest;
            if let Some(frame) = self.frame().filter(|frame| self.seen == HEAD_SIZE + frame.length) {
                found(&frame);
                *self = Self::default();
            }
        }
    }

    /// Says whether the last byte ended a frame.
    pub(crate) fn is_between_frames(&self) -> bool {
        self.seen == 0
    }

    fn frame(&self) -> Option<Frame<'_>> {
        let (mut head, payload) = self.kept.split_at_checked(HEAD_SIZE)?;
        let length = head.get_uint(3).try_into().ok()?;
        Some(Frame { length, kind: head.get_u8(), flags: head.get_u8(), stream: head.get_u32() << 1 >> 1, payload })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn frames_are_found_however_the_bytes_are_split(payloads in vec(vec(any::<u8>(), 0..20), 0..6), piece in 1..40usize) {
            let mut wire = Vec::new();
            payloads.iter().for_each(|payload| encode(&mut wire, PING, ACK, 7, payload));
            let mut scanner = Scanner::<8>::default();
            let mut found = Vec::new();
            for bytes in wire.chunks(piece) {
                scanner.scan(bytes, |it| found.push((it.kind, it.flags, it.stream, it.length, it.payload.to_vec())));
            }
            let expected: Vec<_> = payloads.iter().map(|it| (PING, ACK, 7, it.len(), it[..it.len().min(8)].to_vec())).collect();
            prop_assert_eq!(found, expected);
            prop_assert!(scanner.is_between_frames());
        }
    }
}
