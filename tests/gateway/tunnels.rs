//! Which edges are admitted, and what callers learn when one is not there.

use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use edgegate::internals::tunnel::{Kind, Message};
use edgegate::internals::websocket::{Decoder, Frame, Opcode, Side, encode};
use edgegate::internals::{Dialler, Identity, Protocol, TestCa};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{B, Fleet, LOGS, assert_contains, send_client_hello};
use crate::support::{kubelet, plain_get};

async fn dial_as(fleet: &Fleet, name: &str, identity: &Identity) -> anyhow::Result<impl Sized + use<>> {
    Dialler::new(fleet.tunnel, name, identity)?.dial().await
}

#[tokio::test]
async fn an_offline_node_gives_an_error_that_kubectl_prints() {
    let fleet = Fleet::new().await;
    let page = fleet.caller().get(B, LOGS).await.unwrap();
    assert_eq!(page.status, 502);
    assert_contains(&page.text, &["node edge-b has no tunnel", "none was seen", "edgeStream.enable"]);

    drop(fleet.gateway.edge("edge-b").await);
    fleet.logs(&["tunnel lost", "edge-b"]).await;
    let refusal = fleet.caller().connect(B).await.unwrap().exec(Protocol::Spdy, "web", &["id"]).await.err().unwrap();
    assert_contains(&refusal.to_string(), &["502", r#""kind":"Status""#, "edge-b", "last seen"]);
}

#[tokio::test]
async fn a_bad_certificate_is_refused_and_the_log_names_node_certificate_and_fix() {
    let fleet = Fleet::new().await;
    let ca = &fleet.setup.edge_ca;
    let expired = ca.client_with("system:node:edge-b", |params| {
        params.not_after = (SystemTime::now() - Duration::from_mins(1)).into()
    });
    for (identity, parts) in [
        (ca.client("system:node:edge-a"), ["CN=system:node:edge-a", "names another node", "hostnameOverride"]),
        (expired, ["CN=system:node:edge-b", "has expired", "Restart edgecore"]),
        (ca.client("kubeedge.io"), ["CN=kubeedge.io", "shared identity", "tunnel.allowSharedIdentity"]),
    ] {
        let identity = identity.unwrap();
        assert!(dial_as(&fleet, "edge-b", &identity).await.is_err());
        let _redialling = Dialler::new(fleet.tunnel, "edge-b", &identity).unwrap().start(kubelet::serve);
        fleet.logs(&[&parts[..], &[r#""node":"edge-b""#]].concat()).await;
        assert_contains(&fleet.caller().get(B, LOGS).await.unwrap().text, &parts);
    }
}

#[tokio::test]
async fn a_stranger_that_claims_a_nodes_name_is_logged_and_never_attributed_to_it() {
    let fleet = Fleet::new().await;
    let now = SystemTime::now();
    let day = Duration::from_hours(24);
    let lookalike = TestCa::new("KubeEdge").unwrap();
    for identity in [
        lookalike.client("chosen words"),
        lookalike.client_with("chosen words", |params| params.not_after = (now - day).into()),
        lookalike.client_with("chosen words", |params| params.not_before = (now + day).into()),
        lookalike.server("chosen words", &[]),
        fleet.setup.client_ca.client("chosen words"),
    ] {
        assert!(dial_as(&fleet, "edge-b", &identity.unwrap()).await.is_err());
    }
    fleet.logs(&["untrusted peer", "issuer CN=client-ca", "no trusted CA", "join it again"]).await;
    let log = fleet.read("gateway.log");
    assert!(log.contains(r#""node":"edge-a""#) && !log.contains("edge-b"), "{log}");
    let page = fleet.caller().get(B, LOGS).await.unwrap();
    let shown = [page.text, plain_get(fleet.admin, "/nodes").await].concat();
    assert!(shown.contains(r#""name":"edge-b""#) && !shown.contains("chosen words"), "{shown}");
    assert_eq!(fleet.metric("tunnel_events_total{event=\"untrusted\"}").await, 5);
}

#[tokio::test]
async fn a_name_outside_the_directory_is_refused_and_letter_case_is_not() {
    let fleet = Fleet::new().await;
    let _shouting = fleet.gateway.edge("EDGE-B").await;
    assert_eq!(fleet.caller().get(B, "/healthz").await.unwrap().text, "ok");
    assert!(fleet.setup.dialler(fleet.tunnel, "made-up").unwrap().dial().await.is_err());
    fleet.logs(&["made-up", "no edge node has that name"]).await;
}

#[tokio::test]
async fn a_shared_identity_is_admitted_on_request_and_neither_kind_displaces_the_other() {
    let fleet = Fleet::with(json!({ "tunnel": { "allowSharedIdentity": true } })).await;
    let shared = fleet.setup.edge_ca.client("kubeedge.io").unwrap();
    assert!(dial_as(&fleet, "edge-a", &shared).await.is_err());
    fleet.assert_exec_works().await;

    let old = Dialler::new(fleet.tunnel, "edge-b", &shared).unwrap().start(kubelet::serve);
    old.connected().await.unwrap();
    assert_eq!(fleet.caller().get(B, "/healthz").await.unwrap().text, "ok");
    assert!(fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().dial().await.is_err(), "a live tunnel was displaced");
    drop(old);
    fleet.gateway.edge("edge-b").await;
}

#[tokio::test]
async fn of_two_machines_with_one_hostname_the_live_one_stays() {
    let fleet = Fleet::new().await;
    assert!(fleet.setup.dialler(fleet.tunnel, "edge-a").unwrap().dial().await.is_err());
    fleet.logs(&["a tunnel from 127.0.0.1 was refused: 127.0.0.1:", "still answers", "Two machines"]).await;
    fleet.assert_exec_works().await;
}

#[tokio::test]
async fn a_session_that_no_longer_answers_gives_way() {
    let fleet = Fleet::with(json!({ "limits": { "tunnelSilence": "1h" } })).await;
    let _frozen = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().dial().await.unwrap();
    let _successor = fleet.gateway.edge("edge-b").await;
    assert_eq!(fleet.caller().get(B, "/healthz").await.unwrap().text, "ok");
    assert_eq!(fleet.metric("tunnels ").await, 2);
}

#[tokio::test]
async fn a_tunnel_that_only_pings_is_dead_and_an_idle_one_is_not() {
    let fleet = Fleet::with(json!({ "limits": { "tunnelSilence": "3s" } })).await;
    let mut wedged = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().dial().await.unwrap();
    let mut ping = BytesMut::new();
    encode(&mut ping, Opcode::Ping, Side::Client, &[b"ping you"]);
    let pinging = async {
        loop {
            wedged.write_all(&ping).await.ok();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let caller = fleet.caller();
    let page = tokio::select! { page = caller.get(B, LOGS) => page.unwrap(), () = pinging => unreachable!() };
    assert!(page.status == 502 && page.text.contains("did not answer for 3s"), "{page:?}");
    assert_eq!(fleet.metric("tunnel_events_total{event=\"lost\"}").await, 1);
}

#[tokio::test]
async fn a_kubelet_on_another_port_needs_a_setting_and_the_error_names_it() {
    let fleet = Fleet::with(
        json!({ "edge": { "portByNode": { "edge-a": 10250, "edge-b": 10250 } }, "limits": { "firstByte": "2s" } }),
    )
    .await;
    let page = fleet.get(LOGS).await;
    assert!(page.status == 502 && page.text.contains("127.0.0.1:10250") && page.text.contains("edge.port"), "{page:?}");

    let mut dialler = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap();
    dialler.edged_port = 10250;
    let edge = dialler.start(kubelet::serve);
    edge.connected().await.unwrap();
    assert_eq!(fleet.caller().get(B, LOGS).await.unwrap().text, "hello from edge-b\n");
}

#[tokio::test]
async fn a_misbehaving_edge_loses_only_its_own_tunnel() {
    let fleet = Fleet::new().await;
    let mut shell = fleet.exec(Protocol::WebSocket, &["head", "-c", "2"]).await;
    let message = |masked, bytes: &[u8]| {
        let mut wire = BytesMut::new();
        encode(&mut wire, Opcode::Text, masked, &[bytes]);
        wire
    };
    for (wire, logged) in [
        (message(Side::Client, &vec![3; 2 << 20]), "longer than"),
        (message(Side::Client, b"\x80"), "truncated"),
        (message(Side::Client, b"\x01\x09"), "unexpected type 9"),
        (message(Side::Client, b"\x07\x03data"), "never opened"),
        (message(Side::Server, b"\x01\x03"), "masked"),
        (message(Side::Client, b"\x00\x05bye\nforged line"), r"bye\\nforged line"),
    ] {
        let mut tunnel = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().dial().await.unwrap();
        tunnel.write_all(&wire).await.ok();
        tunnel.read_to_end(&mut Vec::new()).await.ok();
        fleet.logs(&["tunnel lost", "edge-b", logged]).await;
    }
    shell.input.write(b"hi").await.unwrap();
    assert_eq!(shell.finish().await.unwrap().stdout, b"hi");
}

#[tokio::test]
async fn a_command_whose_streams_the_edge_never_accepts_leaves_nobody_waiting() {
    const SWITCHING: &[u8] = b"HTTP/1.1 101 OK\r\nX-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n";
    const ACCEPT_STREAM_1: &[u8] = b"\x80\x03\0\x02\0\0\0\x04\0\0\0\x01";
    let fleet = Fleet::with(json!({ "limits": { "firstByte": "3s", "tunnelSilence": "1h" } })).await;
    for (last_words, hangs_up) in [(&[][..], true), (ACCEPT_STREAM_1, true), (ACCEPT_STREAM_1, false)] {
        let mut tunnel = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().dial().await.unwrap();
        fleet.metric_becomes("tunnels ", |tunnels| tunnels == 2).await;
        let edge = async move {
            let mut decoder = Decoder::new(Side::Server, 1 << 20);
            let mut input = BytesMut::new();
            for answer in [SWITCHING, last_words] {
                let Message { id, .. } = loop {
                    match decoder.decode(&mut input).unwrap() {
                        Some(Frame::Data(bytes)) => break Message::decode(bytes.freeze()).unwrap(),
                        Some(_) => {}
                        None => assert!(tunnel.read_buf(&mut input).await.unwrap() > 0),
                    }
                };
                let mut wire = BytesMut::new();
                Message { id, kind: Kind::Data, payload: answer.into() }.encode(&mut wire, Side::Client);
                tunnel.write_all(&wire).await.unwrap();
            }
            if hangs_up {
                tunnel.shutdown().await.unwrap();
            }
            tunnel
        };
        let connection = fleet.caller().connect(B).await.unwrap();
        let exec = async { connection.exec(Protocol::Spdy, "web", &["id"]).await?.finish().await };
        let (outcome, tunnel) = tokio::join!(tokio::time::timeout(Duration::from_secs(30), exec), edge);
        // A stream that is opened after the cut is refused.
        let failure = outcome.unwrap().map_or_else(|refused| refused.to_string(), |outcome| outcome.exit.unwrap_err());
        match hangs_up {
            true => assert!(failure.contains("was cut") || failure.contains("was refused"), "{failure}"),
            false => assert_contains(&failure, &["did not start the command", "limits.firstByte"]),
        }
        fleet.metric_becomes("streams ", |open| open == 0).await;
        drop(tunnel);
        fleet.metric_becomes("tunnels ", |tunnels| tunnels == 1).await;
    }
}

#[tokio::test]
async fn a_flooding_edge_holds_up_nobody_else() {
    let fleet = Fleet::new().await;
    let mut tunnel = fleet.setup.dialler(fleet.tunnel, "edge-b").unwrap().dial().await.unwrap();
    let mut flood = BytesMut::new();
    (0..5000).for_each(|_| encode(&mut flood, Opcode::Ping, Side::Client, &[&[0; 100]]));
    // The flood is bounded, and service must come before it is over.
    let flooding = async {
        for _ in 0..2000 {
            tunnel.write_all(&flood).await.unwrap();
            tokio::task::yield_now().await;
        }
    };
    let service = async {
        for _ in 0..5 {
            fleet.assert_exec_works().await;
        }
    };
    tokio::select! { () = flooding => panic!("there was no service during the flood"), () = service => {} }
}

#[tokio::test]
async fn no_handshake_is_spent_on_an_edge_that_has_given_up() {
    let fleet = Fleet::new().await;
    let mut socket = send_client_hello(fleet.tunnel).await;
    socket.shutdown().await.unwrap();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).await.unwrap();
    assert_eq!(answer.len(), 0);
    fleet.logs(&["tunnel handshake failed", "gave up"]).await;
}
