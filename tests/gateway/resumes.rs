//! Followed logs and copies that go on after a drop, or say why they cannot.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::BytesMut;
use edgegate::internals::websocket::{Decoder, Frame, Side};
use h2::RecvStream;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::sleep;

use crate::fixture::{A, Fleet, assert_contains};
use crate::redials::{behind_a_cable, numbers, of_release, patient};
use crate::support::cable::{Cable, Line};
use crate::support::eventually;
use crate::support::http2::{Http2, read_to_end};

/// Follows a pod's log, and returns once its first line has come.
async fn follow(fleet: &Fleet, pod: &str, more: &str) -> (Http2, RecvStream) {
    let connection = Http2::connect(&fleet.caller(), "edge-a").await.unwrap();
    let path = format!("/containerLogs/default/{pod}/main?follow=true{more}");
    let mut body = connection.send(&path, &[]).await.unwrap().into_body();
    assert!(body.data().await.unwrap().unwrap().ends_with(b"hello from edge-a\n"));
    (connection, body)
}

async fn drop_link(fleet: &Fleet, cable: &Cable, then: Line) {
    cable.set(Line::Down);
    fleet.metric_becomes("tunnels ", |tunnels| tunnels == 0).await;
    cable.set(then);
}

#[tokio::test]
async fn a_followed_log_has_each_line_once_over_twenty_drops() {
    let (_api, fleet, _cable) = behind_a_cable(Line::BreaksAfter(40_000), patient()).await;
    let connection = Http2::connect(&fleet.caller(), "edge-a").await.unwrap();
    let expected = numbers(2001..=22_000);
    let path =
        format!("/containerLogs/default/seq-22000/main?follow=true&tailLines=20000&limitBytes={}", expected.len());
    let (text, ending) = read_to_end(connection.send(&path, &[]).await.unwrap().into_body()).await;
    assert!(text == expected && ending.is_ok(), "{ending:?} after {:?}", text.lines().last());
    assert!(fleet.requests_at_edge() > 20);
}

#[tokio::test]
async fn a_followed_log_is_cut_with_the_true_reason_where_it_cannot_go_on() {
    for (release, pod, line, reason) in [
        ("1.23", "web", Line::Down, "limits.logResume"),
        ("1.23", "restarting", Line::Up, "the container restarted"),
        ("1.23", "deleted", Line::Up, "its pod has been deleted"),
        ("1.23", "turned-back", Line::Up, "the node's clock has"),
        ("1.11", "web", Line::Up, "the edge closed the connection"),
    ] {
        let (api, fleet, cable) = behind_a_cable(Line::Up, json!({ "logResume": "2s" })).await;
        api.put("nodes", of_release("edge-a", "192.168.1.100", release));
        api.put(
            "pods",
            json!({ "metadata": { "name": "restarting" }, "spec": { "nodeName": "edge-a", "containers": [] } }),
        );
        sleep(Duration::from_millis(500)).await;
        let (_connection, body) = follow(&fleet, pod, "").await;
        drop_link(&fleet, &cable, line).await;
        let (text, ending) = read_to_end(body).await;
        assert!(text.starts_with("edgegate: this log is cut short") && text.contains(reason), "{text}");
        assert!(ending.is_err());
    }
}

#[tokio::test]
async fn a_line_whose_time_has_gone_back_arrives_after_a_drop_that_is_noticed_late() {
    let (_api, fleet, cable) = behind_a_cable(Line::Up, json!({ "logResume": "4s", "redialWait": "4s" })).await;
    let (_connection, body) = follow(&fleet, "stepping", "&limitBytes=26").await;
    drop_link(&fleet, &cable, Line::Down).await;
    sleep(Duration::from_secs(6)).await;
    cable.set(Line::Up);
    assert_eq!(read_to_end(body).await.0, "earlier\n");
}

#[tokio::test]
async fn a_quiet_log_is_resumed_three_times_and_its_closing_line_has_the_last_lines_time() {
    let (_api, fleet, cable) = behind_a_cable(Line::Up, patient()).await;
    let (_connection, body) = follow(&fleet, "web", "&timestamps=true").await;
    let observed = &fleet.edge.0.observed;
    for _ in 0..3 {
        let before = fleet.requests_at_edge();
        drop_link(&fleet, &cable, Line::Up).await;
        // It reads a tail, catches up, and follows.
        eventually("the resume", async || (observed.requests.load(Relaxed) == before + 3).then_some(())).await;
    }
    drop_link(&fleet, &cable, Line::Up).await;
    let closing =
        ["2027-01-15T08:00:00.000000000Z edgegate: this log is cut short", "resumed 3 times with no new line"];
    assert_contains(&read_to_end(body).await.0, &closing);
}

#[tokio::test]
async fn a_drop_ends_only_the_command_of_kubectl_cp_with_no_error() {
    let (_api, fleet, cable) = behind_a_cable(Line::Up, patient()).await;
    let upgrade = [
        ("Connection", "Upgrade"),
        ("Upgrade", "websocket"),
        ("Sec-WebSocket-Version", "13"),
        ("Sec-WebSocket-Key", "c2ltdWxhdGVkIGNhbGxlcg=="),
        ("Sec-WebSocket-Protocol", "v5.channel.k8s.io"),
    ];
    for (last, is_failure) in [("tail+-c%2B0", false), ("cat", true)] {
        let path = format!("/exec/default/web/main?output=1&command=sh&command=-c&command=tar+cf+-+f+%7C+{last}");
        let response = fleet.caller().connect(A).await.unwrap().send("GET", &path, &upgrade).await.unwrap();
        let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        drop_link(&fleet, &cable, Line::Up).await;
        let (mut input, mut decoder) = (BytesMut::new(), Decoder::new(Side::Server, 1024));
        let mut frames = String::new();
        loop {
            match decoder.decode(&mut input).unwrap() {
                Some(Frame::Close) => break,
                Some(Frame::Data(bytes)) => frames += &String::from_utf8_lossy(&bytes),
                _ => assert!(socket.read_buf(&mut input).await.unwrap() > 0),
            }
        }
        assert_eq!(frames.contains("Failure"), is_failure, "{frames}");
    }
}
