//! edged's HTTP response: where the input is split changes nothing.

#![no_main]

use bytes::BytesMut;
use edgegate::internals::{BodyDecoder, Head};

fn decode(wire: &[u8], piece: usize) -> Option<(Vec<u8>, Option<BodyDecoder>)> {
    let mut input = BytesMut::new();
    let mut decoder = None;
    let mut body = Vec::new();
    for bytes in wire.chunks(piece) {
        input.extend_from_slice(bytes);
        if decoder.is_none() {
            decoder = Head::parse(&mut input).ok()?.as_ref().map(BodyDecoder::of).transpose().ok()?;
        }
        if let Some(decoder) = &mut decoder {
            body.extend(decoder.decode(&mut input).ok()?);
        }
    }
    Some((body, decoder))
}

libfuzzer_sys::fuzz_target!(|input: (u8, u8, &[u8])| {
    let (piece, start, rest) = input;
    let starts = ["", "HTTP/1.1 200 OK\r\nContent-Length:", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"];
    let wire = [starts[usize::from(start) % starts.len()].as_bytes(), rest].concat();
    assert_eq!(decode(&wire, usize::MAX), decode(&wire, usize::from(piece) + 1));
});
