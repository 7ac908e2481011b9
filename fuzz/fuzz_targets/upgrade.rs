//! SPDY and WebSocket from both ends: with no answer from the edge, its queue never fills.

#![no_main]

use bytes::{Bytes, BytesMut};
use edgegate::internals::{Cargo, PortForward, Protocol, Splice};

type Steps<'a> = Vec<(bool, &'a [u8])>;

libfuzzer_sys::fuzz_target!(|input: (bool, u8, Steps<'_>)| {
    let (spdy, version, steps) = input;
    let mut forward = PortForward::default();
    let mut frames = BytesMut::new();
    for (_, bytes) in &steps {
        frames.extend_from_slice(bytes);
        let before = (forward.ending(), forward.output.len());
        if forward.decode(&mut frames).is_err() {
            break;
        }
        assert!(before.0.is_none() || before == (forward.ending(), forward.output.len()));
    }

    let versions = ["", "v4.channel.k8s.io", "v4.base64.channel.k8s.io"];
    let version = http::HeaderValue::from_static(versions[usize::from(version) % versions.len()]);
    let names = ["x-stream-protocol-version", "sec-websocket-protocol"].map(http::HeaderName::from_static);
    let accepted = names.into_iter().map(|name| (name, version.clone())).collect();
    let protocol = if spdy { Protocol::Spdy } else { Protocol::WebSocket };
    let mut splice = Splice::new(protocol.dialect(&accepted, Cargo::Command), BytesMut::new());
    let mut to_caller = BytesMut::new();
    let mut unanswered = 0;
    for (from_caller, bytes) in steps {
        if from_caller {
            splice.from_caller.extend_from_slice(bytes);
        } else if splice.take_from_edge(Bytes::copy_from_slice(bytes), &mut to_caller).is_ok() {
            unanswered = 0;
        } else {
            break;
        }
        while let Some(next) = splice.next_for_edge().transpose() {
            let Ok(message) = next else { return };
            unanswered += 1;
            assert!(unanswered < 128 && message.len() < 1 << 20);
        }
    }
    let had_outcome = splice.has_outcome();
    assert_eq!(splice.finish(Some("cut".into()), &mut to_caller).is_none(), had_outcome);
    let before = to_caller.len();
    splice.discard_from_caller(&mut to_caller).ok();
    assert!(to_caller.len() - before < 100);
});
