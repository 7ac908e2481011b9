//! The costs per handshake and per message, without sockets.

#![allow(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use edgegate::internals::tunnel::{Kind, Message};
use edgegate::internals::websocket::{Decoder, Frame, Side};
use edgegate::internals::{
    Directory, HTTP_1, NamePolicy, Node, Serving, Spec, Subject, TestCa, choose, provider, server_config,
};
use rustls::{ClientConfig, ClientConnection, ConnectionCommon, RootCertStore, ServerConnection};

const DAY: Duration = Duration::from_hours(24);

fn fleet(nodes: u32) -> Directory {
    let directory = Directory::new(NamePolicy::default());
    for index in 0..nodes {
        let address = std::net::Ipv4Addr::from(0x0a00_0001 + index).to_string();
        directory.upsert(Node::new(format!("edge-{index}").parse().unwrap(), [address.as_str()]));
    }
    directory.mark_complete();
    directory
}

fn certificates(criterion: &mut Criterion) {
    let authority = TestCa::new("ca").unwrap().authority().unwrap();
    for (name, subject, nodes) in
        [("node", Subject::Node("edge-0".parse().unwrap()), 1), ("fleet of 8000", Subject::Fleet, 8000)]
    {
        let spec = Spec::allowed(&subject, &fleet(nodes)).unwrap();
        let mint = || Serving::new(authority.sign(&spec, DAY).unwrap(), SystemTime::now()).unwrap();
        criterion.bench_function(&format!("mint/{name}"), |bencher| bencher.iter(mint));
    }
    for nodes in [1000, 10_000] {
        let directory = fleet(nodes);
        let destination = "10.0.1.1:10351".parse().ok();
        let choice =
            || Spec::allowed(&choose(None, black_box(destination), &directory, None).subject, &directory).unwrap();
        criterion.bench_function(&format!("choose/among {nodes}"), |bencher| bencher.iter(choice));
    }
}

fn transfer<From, To>(from: &mut ConnectionCommon<From>, to: &mut ConnectionCommon<To>) {
    let mut wire = Vec::new();
    while from.wants_write() {
        from.write_tls(&mut wire).unwrap();
    }
    let mut unread = &wire[..];
    while !unread.is_empty() {
        to.read_tls(&mut unread).unwrap();
        to.process_new_packets().unwrap();
    }
}

/// Both ends, with a client certificate.
fn handshake(criterion: &mut Criterion) {
    let ca = TestCa::new("ca").unwrap();
    let spec = Spec::allowed(&Subject::Node("edge-0".parse().unwrap()), &fleet(1)).unwrap();
    let key = Serving::new(ca.authority().unwrap().sign(&spec, DAY).unwrap(), SystemTime::now()).unwrap().key;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ca.identity.parse().unwrap().0);
    let (chain, client_key) = ca.client("caller").unwrap().parse().unwrap();
    let client = ClientConfig::builder_with_provider(provider().clone()).with_safe_default_protocol_versions().unwrap();
    let client = Arc::new(client.with_root_certificates(roots).with_client_auth_cert(chain, client_key).unwrap());
    criterion.bench_function("handshake/both ends", |bencher| {
        bencher.iter(|| {
            let mut client = ClientConnection::new(client.clone(), "edge-0".try_into().unwrap()).unwrap();
            let mut server = ServerConnection::new(server_config(key.clone(), &[HTTP_1]).unwrap()).unwrap();
            while server.is_handshaking() {
                transfer(&mut client, &mut server);
                transfer(&mut server, &mut client);
            }
        });
    });
}

fn codecs(criterion: &mut Criterion) {
    const MESSAGES: u64 = 256;
    let message = Message { id: 300, kind: Kind::Data, payload: vec![7; 256].into() };
    let encode = || {
        let mut wire = BytesMut::new();
        (0..MESSAGES).for_each(|_| message.encode(&mut wire, Side::Client));
        wire
    };
    let decode = |mut wire: BytesMut| {
        let mut decoder = Decoder::new(Side::Client, 1 << 20);
        while let Some(Frame::Data(bytes)) = decoder.decode(&mut wire).unwrap() {
            black_box(Message::decode(bytes.freeze()).unwrap());
        }
    };
    let mut group = criterion.benchmark_group("256-byte messages");
    group.throughput(Throughput::Elements(MESSAGES));
    group.bench_function("encode", |bencher| bencher.iter(encode));
    group.bench_function("decode", |bencher| bencher.iter_batched(encode, decode, BatchSize::SmallInput));
}

criterion_group!(benches, certificates, handshake, codecs);
criterion_main!(benches);
