//! No stranger, tenant or stuck output takes the gateway away from everyone else.

use std::net::SocketAddr;
use std::time::Duration;

use edgegate::internals::{Dialler, Outcome, Protocol};
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::fixture::{A, Fleet, LOGS, assert_contains, setup};
use crate::support::http2::Http2;
use crate::support::{Gateway, eventually, plain_get};

#[tokio::test]
async fn every_listener_serves_while_idle_strangers_keep_arriving() {
    let limits = json!({ "unauthenticatedConnections": 100, "handshake": "1h", "requestHead": "1h" });
    let fleet = Fleet::with(json!({ "limits": limits })).await;
    edgegate::internals::raise_descriptor_limit();
    let mut shell = fleet.exec(Protocol::Spdy, &["head", "-c", "2"]).await;
    let listeners = [fleet.kubelet, fleet.tunnel, fleet.health, fleet.admin];
    let crowd = [[fleet.kubelet, fleet.tunnel].repeat(300), [fleet.health, fleet.admin].repeat(2500)].concat();
    let mut crowd = join_all(crowd.into_iter().map(TcpStream::connect)).await;

    // The flood is bounded, and service must come before it is over.
    let flood = async {
        for _ in 0..1000 {
            crowd.extend(join_all(listeners.map(TcpStream::connect)).await);
            sleep(Duration::from_millis(10)).await;
        }
    };
    // These callers share the strangers' address, so one may be refused at once among them, and tries again.
    let service = async {
        for (listener, path) in [(fleet.health, "/healthz"), (fleet.admin, "/metrics")] {
            eventually(path, async || plain_get(listener, path).await.contains("200 OK").then_some(())).await;
        }
        let connection = eventually("a connection", async || fleet.caller().connect(A).await.ok()).await;
        let exec = connection.exec(Protocol::Spdy, "web", &["echo", "alive"]).await.unwrap();
        assert_eq!(exec.finish().await.unwrap(), Outcome { stdout: b"alive\n".into(), exit: Ok(0) });
        fleet.gateway.edge("edge-b").await;
    };
    tokio::select! { () = flood => panic!("there was no service during the flood"), () = service => {} }
    assert!(fleet.descriptors() < 1400, "the crowd holds {} descriptors", fleet.descriptors());
    shell.input.write(b"hi").await.unwrap();
    assert_eq!(shell.finish().await.unwrap().stdout, b"hi");
}

/// One connection to the gateway, whose answers each arrive after `delay`.
async fn slow_link(gateway: SocketAddr, delay: Duration) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let (mut from_edge, mut to_edge) = listener.accept().await?.0.into_split();
        let (mut from_gateway, mut to_gateway) = TcpStream::connect(gateway).await?.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_edge, &mut to_gateway).await });
        let mut bytes = vec![0; 1 << 16];
        while let size @ 1.. = from_gateway.read(&mut bytes).await? {
            sleep(delay).await;
            to_edge.write_all(&bytes[..size]).await?;
        }
        std::io::Result::Ok(())
    });
    address
}

#[tokio::test]
async fn handshakes_on_links_with_a_long_round_trip_finish_when_every_slot_is_taken() {
    let fleet = Fleet::with(json!({ "limits": { "unauthenticatedConnections": 1 } })).await;
    let dial = async |name: &str| {
        let link = slow_link(fleet.tunnel, Duration::from_millis(1500)).await;
        let identity = fleet.setup.edge_ca.client(&format!("system:node:{name}")).unwrap();
        Dialler::new(link, name, &identity).unwrap().dial().await
    };
    tokio::try_join!(dial("edge-b"), dial("edge-c")).unwrap();
}

#[tokio::test]
async fn one_namespaces_log_followers_leave_room_for_every_other_request() {
    let fleet = Fleet::new().await;
    let followers = Http2::connect(&fleet.caller(), "edge-a").await.unwrap();
    let mut open = Vec::new();
    for _ in 0..158 {
        open.push(followers.send(&format!("{LOGS}?follow=true"), &[]).await.unwrap());
    }
    assert!(open.iter().all(|response| response.status() == 200));
    assert_contains(
        &fleet.get(LOGS).await.text,
        &["158 of them for logs in the namespace default", "limits.streamsPerNode"],
    );
    fleet.assert_exec_works().await;
    for path in ["/metrics", "/containerLogs/other/web/main"] {
        assert_eq!(fleet.get(path).await.status, 200);
    }
}

#[tokio::test]
async fn a_full_pipe_for_the_logs_stops_neither_service_nor_sigterm() {
    // `head` passes on the line with the ports, and nothing reads the pipe after it.
    let setup = setup(&json!({ "log": { "level": "info" }, "audit": { "file": null, "execArguments": true } }));
    let shell = format!(
        "mkfifo {pipe} && {{ head -n 1 <{pipe} >&2 & }} && exec 2<>{pipe} >&2",
        pipe = setup.path("pipe").display()
    );
    let mut fleet = Fleet::around(Gateway::start_after(setup, &shell).await).await;
    // Long lines fill the backlog with few requests.
    let argument = "x".repeat(60_000);
    let filling = async {
        while fleet.metric("audit_dropped_total").await == 0 {
            let exec = fleet.exec(Protocol::Spdy, &["echo", &argument]).await;
            assert_eq!(exec.finish().await.unwrap().exit, Ok(0));
        }
    };
    tokio::time::timeout(Duration::from_mins(2), filling).await.unwrap();
    // A new tunnel adds a line to the ordinary log, which shares the full pipe.
    let other = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().start(crate::support::kubelet::serve);
    other.connected().await.unwrap();
    fleet.assert_exec_works().await;
    assert_contains(&plain_get(fleet.health, "/healthz").await, &["200 OK"]);
    fleet.signal(Signal::TERM);
    assert!(fleet.gateway.exited().await.success());
}
