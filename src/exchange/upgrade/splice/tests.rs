use http::HeaderMap;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::exchange::upgrade::Cargo;
use crate::testing::{cuts, seeded, split};
use crate::wire::websocket::{self, Opcode, Side};
use crate::wire::{Protocol, spdy};

const ERROR_STREAM: u32 = 1;

#[derive(Debug, PartialEq)]
enum Item {
    Data(Vec<u8>),
    Ping(Vec<u8>),
    Outcome(String),
}

/// An end of the stream, speaking either protocol.
struct Peer {
    protocol: Protocol,
    side: Side,
    input: BytesMut,
    spdy: spdy::Decoder,
    websocket: websocket::Decoder,
}

impl Peer {
    fn new(protocol: Protocol, side: Side) -> Self {
        Self {
            protocol,
            side,
            input: BytesMut::new(),
            spdy: spdy::Decoder::default(),
            websocket: websocket::Decoder::new(
                if side == Side::Client { Side::Server } else { Side::Client },
                32 << 20,
            ),
        }
    }

    fn encode(&self, item: &Item) -> BytesMut {
        let mut wire = BytesMut::new();
        match (self.protocol, item) {
            (Protocol::Spdy, Item::Data(data)) => {
                spdy::Frame::Data { stream: 3, flags: 0, body: data[..].into() }.encode(&mut wire)
            }
            (Protocol::Spdy, Item::Ping(id)) => {
                spdy::Frame::Control { kind: spdy::PING, flags: 0, body: id[..].into() }.encode(&mut wire)
            }
            (Protocol::Spdy, Item::Outcome(text)) => {
                spdy::Frame::Data { stream: ERROR_STREAM, flags: 0, body: text.as_str().into() }.encode(&mut wire)
            }
            (Protocol::WebSocket, Item::Data(data)) => {
                websocket::encode(&mut wire, Opcode::Binary, self.side, &[&[1], data])
            }
            (Protocol::WebSocket, Item::Ping(id)) => websocket::encode(
                &mut wire,
                if self.side == Side::Client { Opcode::Ping } else { Opcode::Pong },
                self.side,
                &[id],
            ),
            (Protocol::WebSocket, Item::Outcome(text)) => {
                websocket::encode(&mut wire, Opcode::Binary, self.side, &[&[3], text.as_bytes()])
            }
        }
        wire
    }

    fn decode(&mut self, bytes: &[u8]) -> Vec<Item> {
        self.input.extend_from_slice(bytes);
        let outcome = |text: &[u8]| (!text.is_empty()).then(|| Item::Outcome(String::from_utf8(text.into()).unwrap()));
        let next = || match self.protocol {
            Protocol::Spdy => self.spdy.decode(&mut self.input).unwrap().map(|frame| match frame {
                spdy::Frame::Data { stream: ERROR_STREAM, body, .. } => outcome(&body),
                spdy::Frame::Data { body, .. } => Some(Item::Data(body.into())),
                spdy::Frame::Control { kind, body, .. } => (kind == spdy::PING).then(|| Item::Ping(body.into())),
            }),
            Protocol::WebSocket => self.websocket.decode(&mut self.input).unwrap().map(|frame| match frame {
                websocket::Frame::Data(data) if data[0] == 3 => outcome(&data[1..]),
                websocket::Frame::Data(data) => Some(Item::Data(data[1..].into())),
                websocket::Frame::Ping(id) | websocket::Frame::Pong(id) => Some(Item::Ping(id.into())),
                websocket::Frame::Close => None,
            }),
        };
        std::iter::from_fn(next).flatten().collect()
    }
}

/// A command whose caller has opened its error stream.
fn splice(protocol: Protocol) -> Splice {
    let accepted: HeaderMap = ["x-stream-protocol-version", "sec-websocket-protocol"]
        .map(|name| (name.parse().unwrap(), "v4.channel.k8s.io".parse().unwrap()))
        .into_iter()
        .collect();
    let mut splice = Splice::new(protocol.dialect(&accepted, Cargo::Command), BytesMut::new());
    if protocol == Protocol::Spdy {
        splice.from_caller = control(spdy::SYN_STREAM, &[ERROR_STREAM]);
        splice.next_for_edge().unwrap();
        splice.take_from_edge(control(spdy::SYN_REPLY, &[ERROR_STREAM]).freeze(), &mut BytesMut::new()).unwrap();
    }
    splice
}

fn control(kind: u16, words: &[u32]) -> BytesMut {
    let mut wire = BytesMut::new();
    spdy::Frame::Control { kind, flags: 0, body: words.iter().flat_map(|word| word.to_be_bytes()).collect() }
        .encode(&mut wire);
    wire
}

fn protocol() -> impl Strategy<Value = Protocol> {
    prop_oneof![Just(Protocol::Spdy), Just(Protocol::WebSocket)]
}

fn data(sizes: impl Strategy<Value = usize>) -> impl Strategy<Value = Vec<Vec<u8>>> {
    vec((sizes, any::<u8>()).prop_map(|(size, byte)| vec![byte; size]), 1..40)
}

fn joined(items: &[Item]) -> Vec<u8> {
    items
        .iter()
        .filter_map(|item| if let Item::Data(data) = item { Some(&data[..]) } else { None })
        .collect::<Vec<_>>()
        .concat()
}

proptest! {
    #![proptest_config(seeded())]

    /// The edge here reads nothing until the gateway stalls, which is the worst that it can do.
    #[test]
    fn an_upload_arrives_whole_and_never_fills_the_edges_queue(
        protocol in protocol(),
        frames in data(prop_oneof![20 => 1..200usize, 10 => 16_000..70_000usize, 1 => 600_000..2_000_000usize]),
        cuts in cuts(),
    ) {
        let caller = Peer::new(protocol, Side::Client);
        let mut edge = Peer::new(protocol, Side::Server);
        let mut splice = splice(protocol);
        let callers_ping = || Item::Ping(vec![0, 0, 0, 1]);
        let wire = frames.iter().flat_map(|data| [Item::Data(data.clone()), callers_ping()]).map(|item| caller.encode(&item));
        let wire = wire.collect::<Vec<_>>().concat();
        let mut queue = Vec::<Bytes>::new();
        let mut arrived = Vec::new();
        let mut to_caller = BytesMut::new();
        for piece in split(&wire, &cuts) {
            splice.from_caller.extend_from_slice(piece);
            loop {
                queue.extend(std::iter::from_fn(|| splice.next_for_edge().unwrap()));
                prop_assert!(queue.len() < 120 && queue.iter().all(|message| message.len() < 1 << 20));
                if !splice.is_out_of_credit() {
                    break;
                }
                let items = edge.decode(&std::mem::take(&mut queue).concat());
                let last_ping = items.iter().rfind(|item| matches!(item, Item::Ping(_))).expect("no ping would bring credit back");
                splice.take_from_edge(edge.encode(last_ping).freeze(), &mut to_caller).unwrap();
                arrived.extend(items);
            }
        }
        arrived.extend(edge.decode(&queue.concat()));
        prop_assert!(joined(&arrived) == frames.concat() && !arrived.contains(&callers_ping()));
        splice.take_answers(&mut to_caller);
        prop_assert_eq!(Peer::new(protocol, Side::Client).decode(&to_caller), frames.iter().map(|_| callers_ping()).collect::<Vec<_>>());
    }

    #[test]
    fn output_that_stops_anywhere_before_its_outcome_is_a_failure(
        protocol in protocol(), frames in data(prop_oneof![9 => 1..40_000usize, 1 => 60_000..150_000usize]), cuts in cuts(), stop: Option<prop::sample::Index>,
    ) {
        let mut caller = Peer::new(protocol, Side::Client);
        let edge = Peer::new(protocol, Side::Server);
        let mut splice = splice(protocol);
        let items = frames.iter().cloned().map(Item::Data).chain([Item::Outcome("Success".into())]);
        let wire = items.map(|item| edge.encode(&item)).collect::<Vec<_>>().concat();
        let mut to_caller = BytesMut::new();
        for piece in split(&wire[..stop.map_or(wire.len(), |stop| stop.index(wire.len()))], &cuts) {
            splice.take_from_edge(Bytes::copy_from_slice(piece), &mut to_caller).unwrap();
        }
        prop_assert_eq!(splice.finish(None, &mut to_caller).is_some(), stop.is_some());
        let arrived = caller.decode(&to_caller);
        match (stop, arrived.last()) {
            (None, last) => prop_assert!(joined(&arrived) == frames.concat() && last == Some(&Item::Outcome("Success".into()))),
            (Some(_), Some(Item::Outcome(text))) => prop_assert!(text.contains("Failure") && frames.concat().starts_with(&joined(&arrived))),
            (Some(_), _) => prop_assert!(protocol == Protocol::WebSocket && !caller.input.is_empty(), "it must stop in mid-frame"),
        }
    }
}

#[test]
fn nothing_goes_to_the_edge_after_the_outcome_and_a_keepalive_needs_a_callers_ping() {
    for protocol in [Protocol::Spdy, Protocol::WebSocket] {
        let caller = Peer::new(protocol, Side::Client);
        let edge = Peer::new(protocol, Side::Server);
        let mut splice = splice(protocol);
        let ping = caller.encode(&Item::Ping(vec![0, 0, 0, 1]));
        assert_eq!(splice.keepalive(), None);
        splice.from_caller.extend_from_slice(&ping);
        assert_eq!(splice.next_for_edge(), Ok(None));
        assert!(splice.keepalive().is_some());

        splice.take_from_edge(edge.encode(&Item::Outcome("Success".into())).freeze(), &mut BytesMut::new()).unwrap();
        splice.from_caller.extend_from_slice(&[ping, caller.encode(&Item::Data(vec![1; 100]))].concat());
        assert_eq!((splice.next_for_edge(), splice.keepalive()), (Ok(None), None));
    }
}

#[test]
fn a_commands_streams_open_without_the_edge_and_its_stdin_waits_for_the_edge() {
    let mut splice = splice(Protocol::Spdy);
    let mut to_caller = BytesMut::new();
    let opening = control(spdy::SYN_STREAM, &[3]);
    let stdin = Peer::new(Protocol::Spdy, Side::Client).encode(&Item::Data(vec![7]));
    splice.from_caller.extend([&opening[..], &stdin].concat());
    assert_eq!((splice.next_for_edge(), splice.next_for_edge()), (Ok(Some(opening.freeze())), Ok(None)));
    splice.take_answers(&mut to_caller);
    assert!(to_caller.starts_with(b"\x80\x03\0\x02") && splice.is_out_of_credit());

    to_caller.clear();
    splice.take_from_edge(control(spdy::SYN_REPLY, &[3]).freeze(), &mut to_caller).unwrap();
    assert_eq!((to_caller.len(), splice.next_for_edge()), (0, Ok(Some(stdin.freeze()))));
}

#[test]
fn a_spdy_stream_that_is_opened_after_the_end_is_refused() {
    let mut splice = splice(Protocol::Spdy);
    let mut to_caller = BytesMut::new();
    splice.from_caller = control(spdy::SYN_STREAM, &[3]);
    splice.next_for_edge().unwrap();
    splice.finish(Some("cut".into()), &mut to_caller);

    to_caller.clear();
    splice.from_caller = (2..100).flat_map(|index| control(spdy::SYN_STREAM, &[2 * index + 1])).collect();
    splice.discard_from_caller(&mut to_caller).unwrap();
    assert_eq!(to_caller, [5, 7, 9].map(|stream| control(spdy::RST_STREAM, &[stream, 3])).concat(), "five at most");
}

#[test]
fn a_websocket_port_forward_is_complete_only_after_the_edges_close() {
    for (from_edge, is_cut) in [(&b"\x82\x01a\x88\x00"[..], false), (b"\x82\x01a", true), (b"\x82\x02a", true)] {
        let mut splice =
            Splice::new(Protocol::WebSocket.dialect(&HeaderMap::new(), Cargo::ForwardedPorts), BytesMut::new());
        splice.take_from_edge(Bytes::from_static(from_edge), &mut BytesMut::new()).unwrap();
        assert_eq!(splice.finish(None, &mut BytesMut::new()).is_some(), is_cut);
    }
}

#[test]
fn a_command_that_never_started_is_a_failure_even_where_silence_means_success() {
    let mut splice = Splice::new(Protocol::Spdy.dialect(&HeaderMap::new(), Cargo::Command), BytesMut::new());
    splice.from_caller = control(spdy::SYN_STREAM, &[ERROR_STREAM]);
    splice.next_for_edge().unwrap();
    assert!(splice.finish(None, &mut BytesMut::new()).is_some());
}

/// A runtime's idle timer ends a command in these ways, and a client that saw them would exit 0.
#[test]
fn an_end_without_a_status_never_reaches_the_caller_and_becomes_a_failure() {
    let mut empty_fin = BytesMut::new();
    spdy::Frame::Data { stream: ERROR_STREAM, flags: spdy::FIN, body: BytesMut::new() }.encode(&mut empty_fin);
    for (protocol, ending) in [
        (Protocol::Spdy, control(spdy::RST_STREAM, &[ERROR_STREAM, 5])),
        (Protocol::Spdy, control(spdy::GOAWAY, &[0, 0])),
        (Protocol::Spdy, empty_fin),
        (Protocol::WebSocket, b"\x88\x02\x03\xe8"[..].into()),
    ] {
        let mut splice = splice(protocol);
        let mut to_caller = BytesMut::new();
        splice.take_from_edge(ending.freeze(), &mut to_caller).unwrap();
        assert!(to_caller.is_empty() && splice.has_ended_early());
        splice.finish(None, &mut to_caller);
        let arrived = Peer::new(protocol, Side::Client).decode(&to_caller);
        assert!(matches!(&arrived[..], [Item::Outcome(text)] if text.contains("Failure")), "{arrived:?}");
    }
}
