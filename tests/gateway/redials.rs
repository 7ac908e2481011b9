//! Dropped links, clones, and what an idle tunnel costs.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::BytesMut;
use edgegate::internals::websocket::{Decoder, Frame, Opcode, Side, encode};
use edgegate::internals::{Protocol, Setup};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::fixture::{B, Fleet, LOGS, WatchedEdge, assert_contains, edge_node, join_cluster};
use crate::support::api_server::ApiServer;
use crate::support::cable::{Cable, Line};
use crate::support::{Gateway, eventually, kubelet, plain_get};

pub(crate) fn of_release(name: &str, address: &str, release: &str) -> Value {
    let mut node = edge_node(name, address);
    node["status"]["nodeInfo"] = json!({ "kubeletVersion": format!("v1.32.6-kubeedge-v{release}.1") });
    node
}

/// edge-a has KubeEdge 1.23, and a link that starts as `line`.
pub(crate) async fn behind_a_cable(line: Line, limits: Value) -> (ApiServer, Fleet, Cable) {
    let mut setup = Setup::new(&[]).unwrap();
    let api = join_cluster(&mut setup).await;
    api.put("nodes", of_release("edge-a", "192.168.1.100", "1.23"));
    setup.settings["limits"] = limits;
    let gateway = Gateway::start(setup).await;
    let cable = Cable::to(gateway.tunnel).await;
    cable.set(line);
    let mut dialler = gateway.setup.dialler(cable.address, "edge-a").unwrap();
    dialler.redial = Duration::from_millis(50);
    let edge = WatchedEdge(dialler.start(kubelet::serve));
    if line != Line::Down {
        edge.0.connected().await.unwrap();
    }
    (api, Fleet { gateway, edge }, cable)
}

pub(crate) fn patient() -> Value {
    json!({ "redialWait": "1m" })
}

async fn up_soon(cable: &Cable) {
    sleep(Duration::from_millis(500)).await;
    cable.set(Line::Up);
}

pub(crate) fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| number.to_string() + "\n").collect()
}

#[tokio::test]
async fn requests_wait_for_an_edge_after_a_start_and_after_a_drop() {
    let (_api, fleet, cable) = behind_a_cable(Line::Down, patient()).await;
    for _ in 0..2 {
        let (page, (), ()) = tokio::join!(fleet.get(LOGS), fleet.assert_exec_works(), up_soon(&cable));
        assert_eq!(page.text, "hello from edge-a\n");
        cable.set(Line::Down);
        fleet.metric_becomes("tunnels ", |tunnels| tunnels == 0).await;
    }
    assert_eq!(fleet.requests_at_edge(), 4);
}

#[tokio::test]
async fn the_wait_ends_with_its_limit_or_with_a_refusal_of_the_edge() {
    let (_api, fleet, _cable) = behind_a_cable(Line::Down, json!({ "redialWait": "1s" })).await;
    assert_contains(&fleet.get(LOGS).await.text, &["has no tunnel"]);

    let (_api, fleet, _cable) = behind_a_cable(Line::Down, json!({ "redialWait": "1h" })).await;
    let misnamed = fleet.setup.edge_ca.client("system:node:other").unwrap();
    let dialler = edgegate::internals::Dialler::new(fleet.tunnel, "edge-a", &misnamed).unwrap();
    let (page, _) = tokio::join!(timeout(Duration::from_secs(30), fleet.get(LOGS)), dialler.dial());
    assert_contains(&page.unwrap().text, &["has no tunnel", "names another node"]);
}

#[tokio::test]
async fn a_read_that_is_cut_before_its_caller_has_any_of_it_is_sent_again() {
    let (_api, fleet, cable) = behind_a_cable(Line::BreaksAfter(20_000), patient()).await;
    cable.set(Line::Up);
    assert_eq!(fleet.get("/containerLogs/default/seq-9000/main").await.text, numbers(1..=9000));
    assert_eq!(fleet.requests_at_edge(), 2);
}

#[tokio::test]
async fn an_exec_is_not_sent_into_a_tunnel_that_has_broken_unnoticed() {
    let (_api, fleet, cable) = behind_a_cable(Line::Up, patient()).await;
    fleet.assert_exec_works().await;
    cable.set(Line::Silent);
    eventually("the edge to notice", async || (!fleet.edge.0.observed.connected.load(Relaxed)).then_some(())).await;
    // The read makes an answer overdue, in case this machine is too slow for the round trip to count as quick.
    let exec = async {
        sleep(Duration::from_secs(1)).await;
        tokio::join!(fleet.assert_exec_works(), up_soon(&cable));
    };
    assert_eq!(tokio::join!(fleet.get(LOGS), exec).0.text, "hello from edge-a\n");
    assert_eq!(fleet.requests_at_edge(), 3);
}

#[tokio::test]
async fn an_exec_is_never_sent_twice() {
    let (_api, fleet, cable) = behind_a_cable(Line::Up, patient()).await;
    // This edge takes requests, and its edged never answers.
    let mut dialler = fleet.setup.dialler(cable.address, "edge-b").unwrap();
    dialler.edged_port = 1;
    let edge = dialler.start(kubelet::serve);
    edge.connected().await.unwrap();
    let requests = || edge.observed.requests.load(Relaxed);
    let exec = async { fleet.caller().connect(B).await.unwrap().exec(Protocol::Spdy, "web", &["id"]).await };
    let dropping = async {
        eventually("the exec to arrive", async || (requests() == 1).then_some(())).await;
        cable.set(Line::Down);
        up_soon(&cable).await;
    };
    assert_contains(&tokio::join!(exec, dropping).0.err().unwrap().to_string(), &["the tunnel to the node ended"]);
    edge.connected().await.unwrap();
    assert_eq!(requests(), 1);
}

#[tokio::test]
async fn a_clone_at_the_same_address_is_refused_and_the_operator_is_told() {
    let (api, fleet, _cable) = behind_a_cable(Line::Up, patient()).await;
    let original = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap();
    let edge = original.clone().start(kubelet::serve);
    edge.connected().await.unwrap();
    assert!(original.dial().await.is_err());
    assert_eq!(fleet.caller().get(B, LOGS).await.unwrap().text, "hello from edge-b\n");
    assert_contains(&plain_get(fleet.admin, "/nodes").await, &["Two machines seem to claim this node"]);
    eventually("the Event", async || api.list("events").into_iter().find(|it| it["reason"] == "TwoMachines")).await;
}

#[tokio::test]
async fn only_a_release_that_is_known_to_ignore_pongs_gets_none() {
    for (release, pongs) in [("1.11", 0), ("1.23", 0), ("1.24", 1)] {
        let (api, fleet, _cable) = behind_a_cable(Line::Down, patient()).await;
        api.put("nodes", of_release("edge-c", "192.168.3.100", release));
        let mut tunnel = fleet.setup.dialler(fleet.tunnel, "edge-c").unwrap().dial().await.unwrap();
        let mut wire = BytesMut::new();
        encode(&mut wire, Opcode::Ping, Side::Client, &[b"ping you"]);
        tunnel.write_all(&wire).await.unwrap();
        let mut input = BytesMut::new();
        while timeout(Duration::from_secs(1), tunnel.read_buf(&mut input)).await.is_ok() {}
        let mut decoder = Decoder::new(Side::Server, 1024);
        let frames = std::iter::from_fn(|| decoder.decode(&mut input).unwrap());
        assert_eq!(frames.filter(|frame| matches!(frame, Frame::Pong(_))).count(), pongs, "{release}");
    }
}
