//! WebSocket frames and tunnel messages: where the input is split changes nothing.

#![no_main]

use bytes::BytesMut;
use edgegate::internals::tunnel::Message;
use edgegate::internals::websocket::{Decoder, Frame, Side};

fn decode(wire: &[u8], piece: usize, sender: Side) -> (Vec<Frame>, bool) {
    let mut decoder = Decoder::new(sender, 2048);
    let mut input = BytesMut::new();
    let mut frames = Vec::new();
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
    let (piece, is_client, wire) = input;
    let sender = if is_client { Side::Client } else { Side::Server };
    let whole = decode(wire, usize::MAX, sender);
    assert_eq!(whole, decode(wire, usize::from(piece) + 1, sender));
    for frame in whole.0 {
        if let Frame::Data(bytes) = frame
            && let Ok(message) = Message::decode(bytes.freeze())
        {
            let mut wire = BytesMut::new();
            message.encode(&mut wire, sender);
            let [Frame::Data(bytes)] = &decode(&wire, usize::MAX, sender).0[..] else { panic!("no message") };
            assert_eq!(Message::decode(bytes.clone().freeze()), Ok(message));
        }
    }
});
