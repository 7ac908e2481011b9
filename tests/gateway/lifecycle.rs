//! Stopping, restarting and running short.

use edgegate::internals::{Notice, Protocol, ProxyHeader, Received, RelayId};
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::fixture::{A, B, Fleet, LOGS, PROTOCOLS, assert_contains, setup};
use crate::support::http2::{Http2, read_to_end};
use crate::support::{Gateway, eventually, plain_get};

#[tokio::test]
async fn sigterm_lets_open_streams_finish_and_then_exits_zero() {
    let mut fleet = Fleet::with(json!({ "limits": { "drain": "1h" } })).await;
    let _idle = fleet.gateway.edge("edge-b").await;
    let mut shell = fleet.exec(Protocol::Spdy, &["head", "-c", "2"]).await;
    fleet.signal(Signal::TERM);

    fleet.logs(&["tunnel lost", "edge-b", "shutting down"]).await;
    assert!(fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().dial().await.is_err());
    // The node cannot move while its tunnel is here, so it is still served here.
    fleet.assert_exec_works().await;
    assert_contains(&plain_get(fleet.health, "/readyz").await, &["503", "shutting down"]);
    shell.input.write(b"hi").await.unwrap();
    assert_eq!(shell.finish().await.unwrap().stdout, b"hi");
    assert!(fleet.gateway.exited().await.success());
}

#[tokio::test]
async fn a_drain_does_not_wait_for_a_followed_log() {
    let mut fleet = Fleet::with(json!({ "limits": { "drain": "1h" } })).await;
    let connection = Http2::connect(&fleet.caller(), "edge-a").await.unwrap();
    let followed = connection.send(&format!("{LOGS}?follow=true"), &[]).await.unwrap();
    fleet.signal(Signal::TERM);
    assert!(fleet.gateway.exited().await.success());
    assert_contains(&read_to_end(followed.into_body()).await.0, &["cut short", "shutting down"]);
}

#[tokio::test]
async fn a_stream_that_outlasts_the_drain_is_cut_visibly() {
    let mut fleet = Fleet::with(json!({ "limits": { "drain": "2s" } })).await;
    let shell = fleet.exec(Protocol::Spdy, &["cat"]).await;
    fleet.signal(Signal::TERM);
    assert_contains(&shell.finish().await.unwrap().exit.unwrap_err(), &["shutting down"]);
    assert!(fleet.gateway.exited().await.success());
    assert_contains(&fleet.read("audit.log"), &[r#""ending":"cut""#]);
}

#[tokio::test]
async fn the_cut_does_not_wait_behind_a_slow_readers_backlog() {
    let fleet = Fleet::with(json!({ "limits": { "drain": "6s" } })).await;
    let behind = fleet.exec(Protocol::Spdy, &["seq", "2000000"]).await;
    let shell = fleet.exec(Protocol::Spdy, &["cat"]).await;
    fleet.metric_becomes("spool_bytes ", |bytes| bytes > 0).await;
    fleet.streams_at_edge_fall_to(1).await;
    fleet.signal(Signal::TERM);
    shell.finish().await.unwrap();
    assert_contains(&behind.finish().await.unwrap().exit.unwrap_err(), &["shutting down"]);
}

#[tokio::test]
async fn a_relay_that_drains_loses_its_pooled_connections_and_no_request() {
    let fleet = Fleet::with(json!({ "limits": { "idle": "1h" } })).await;
    let relay = ProxyHeader { relay: Some(RelayId(1)), is_from_own_host: true, ..ProxyHeader::default() };
    let caller = fleet.caller().behind(&relay).unwrap();
    let pooled = Http2::connect(&caller, "edge-a").await.unwrap();
    pooled.get(LOGS, &[]).await.unwrap();
    let unused = caller.connect(A).await.unwrap();

    let notice = ProxyHeader { notice: Some(Notice::Draining), ..relay }.encode().unwrap();
    TcpStream::connect(fleet.kubelet).await.unwrap().write_all(&notice).await.unwrap();
    eventually("the idle connection to end", async || pooled.connection.is_finished().then_some(())).await;
    let exec = unused.exec(Protocol::Spdy, "web", &["echo", "hi"]).await.unwrap();
    assert_eq!(exec.finish().await.unwrap().exit, Ok(0));
}

#[tokio::test]
async fn a_drain_keeps_a_tunnel_for_a_new_connection_and_passes_on_those_for_a_node_that_has_left() {
    let fleet = Fleet::with(json!({ "limits": { "drain": "1h" } })).await;
    let _idle = fleet.gateway.edge("edge-b").await;
    let captured = |node: &str| {
        let relay = ProxyHeader { relay: Some(RelayId(1)), is_from_own_host: true, ..ProxyHeader::default() };
        fleet.caller().behind(&ProxyHeader { node: node.parse().ok(), ..relay }).unwrap()
    };
    let unused = captured("edge-a").connect(A).await.unwrap();
    fleet.signal(Signal::TERM);
    fleet.logs(&["tunnel lost", "edge-b"]).await;
    let passed_on = captured("edge-b").handshake(B).await.unwrap_err();
    assert_contains(&passed_on.to_string(), &["InvalidContentType"]);
    let exec = unused.exec(Protocol::Spdy, "web", &["echo", "hi"]).await.unwrap();
    assert_eq!(exec.finish().await.unwrap().exit, Ok(0));
}

#[tokio::test]
async fn a_relay_that_stops_has_its_own_streams_cut_with_the_reason() {
    let fleet = Fleet::new().await;
    let of_relay = |id| ProxyHeader { relay: Some(RelayId(id)), is_from_own_host: true, ..ProxyHeader::default() };
    let through = |id| fleet.caller().behind(&of_relay(id)).unwrap();
    let exec =
        async |id, protocol| through(id).connect(A).await.unwrap().exec(protocol, "web", &["cat"]).await.unwrap();
    let shells = join_all(PROTOCOLS.map(|protocol| exec(1, protocol))).await;
    let mut of_successor = exec(2, Protocol::Spdy).await;
    let pooled = Http2::connect(&through(1), "edge-a").await.unwrap();
    let followed = pooled.send(&format!("{LOGS}?follow=true&timestamps=true"), &[]).await.unwrap();

    let farewell = ProxyHeader { notice: Some(Notice::Leaving), ..of_relay(1) }.encode().unwrap();
    TcpStream::connect(fleet.kubelet).await.unwrap().write_all(&farewell).await.unwrap();
    for shell in shells {
        assert_contains(&shell.finish().await.unwrap().exit.unwrap_err(), &["the relay that carries it is stopping"]);
    }
    fleet.audited(&[r#""route":"exec""#, r#""ending":"cut""#, "relay"]).await;
    let text = read_to_end(followed.into_body()).await.0;
    let (time, notice) = text.lines().last().unwrap().split_once(' ').unwrap();
    assert!(humantime::parse_rfc3339(time).is_ok() && notice.contains("relay") && !text.contains("\n\n"), "{text}");
    eventually("the idle connection to end", async || pooled.connection.is_finished().then_some(())).await;
    of_successor.input.close().await.unwrap();
    assert_eq!(of_successor.finish().await.unwrap().exit, Ok(0));
}

#[tokio::test]
async fn after_sigkill_and_a_restart_edges_return_by_themselves() {
    let Fleet { gateway, edge } = Fleet::new().await;
    let fleet = Fleet { gateway: gateway.restart().await, edge };
    fleet.metric_becomes("tunnels ", |tunnels| tunnels == 1).await;
    fleet.assert_exec_works().await;
}

#[tokio::test]
async fn when_descriptors_run_out_open_streams_go_on_and_service_returns() {
    let fleet = Fleet::around(Gateway::start_after(setup(&json!({})), "ulimit -n 48").await).await;
    let mut shell = fleet.exec(Protocol::Spdy, &["cat"]).await;
    let caller = fleet.caller();
    let hogs = join_all((0..60).map(async |_| {
        let _held = caller.connect(A).await.unwrap().exec(Protocol::Spdy, "web", &["cat"]).await;
        std::future::pending::<()>().await;
    }));
    let while_exhausted = async {
        fleet.logs(&["cannot accept", "limit on open files"]).await;
        shell.input.write(b"hi").await.unwrap();
        assert_eq!(shell.output.next().await.unwrap(), Received::Stdout("hi".into()));
    };
    tokio::select! { _ = hogs => unreachable!(), () = while_exhausted => {} }
    eventually("a new request to succeed", async || caller.get(A, "/healthz").await.ok()).await;
}

#[tokio::test]
async fn the_wildcard_address_serves_ipv4_too() {
    let fleet = Fleet::with(json!({ "listen": { "health": "[::]:0" } })).await;
    TcpStream::connect(("127.0.0.1", fleet.health.port())).await.unwrap();
}
