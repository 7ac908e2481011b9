//! WebSocket frames and tunnel messages: where the input is split changes nothing.

#![no_main]

use bytes::BytesMut;
use edgegate::internals::tunnel::Message;
use edgegate::internals::websocket::{Decoder, Frame};

fn decode(wire: &[u8], piece: usize, masked: bool) -> (Vec<Frame>, bool) {
    let (mut decoder, mut input, mut frames) = (Decoder::new(masked, 2048), BytesMut::new(), Vec::new());
    for bytes in wire.chunks(piece) {
        input.extend_from_slice(bytes);
        while let Some(decoded) = decoder.decode(&mut input).transpose() {
            let Ok(frame) = decoded else { return (frames, false) };
            frames.push(frame);
        }
    }
    (frames, true)
}

libfuzzer_sys::fuzz_target!(|input: (u8, bool, &[u8])| {
    let (piece, masked, wire) = input;
    let whole = decode(wire, usize::MAX, masked);
    assert_eq!(whole, decode(wire, usize::from(piece) + 1, masked));
    for frame in whole.0 {
        if let Frame::Data(bytes) = frame
            && let Ok(message) = Message::decode(bytes.freeze())
        {
            let mut wire = BytesMut::new();
            message.encode(&mut wire, masked);
            let [Frame::Data(bytes)] = &decode(&wire, usize::MAX, masked).0[..] else { panic!("no message") };
            assert_eq!(Message::decode(bytes.clone().freeze()), Ok(message));
        }
    }
});
