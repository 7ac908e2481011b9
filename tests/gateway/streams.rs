//! Logs, exec and the rest of the kubelet API.

use edgegate::internals::{Outcome, Protocol, Received};
use futures::StreamExt;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use crate::fixture::{A, Fleet, LOGS, PROTOCOLS, assert_contains};
use crate::support::eventually;
use crate::support::kubelet::commands::sequence;

#[tokio::test]
async fn logs_arrive_with_their_options_and_edgeds_own_status() {
    let fleet = Fleet::new().await;
    assert!(fleet.get("/containerLogs/default/seq-50000/main").await.text == sequence(1..=50_000));
    let query = "tailLines=2&timestamps=true&previous=true&sinceTime=2026-01-01T00%3A00%3A00Z";
    assert_eq!(
        fleet.get(&format!("/containerLogs/default/seq-9/main?{query}")).await.text,
        "2027-01-15T08:00:00.400000000Z 8\n2027-01-15T08:00:00.400000000Z 9\n"
    );
    assert_eq!(fleet.edge.0.observed.last_request.lock()["url"]["RawQuery"], query);
    let page = fleet.get("/containerLogs/default/missing/main").await;
    assert_eq!((page.status.as_u16(), page.text.as_str()), (404, "pod \"missing\" does not exist"));
}

#[tokio::test]
async fn a_followed_log_flows_at_once_and_ends_with_its_caller() {
    let fleet = Fleet::new().await;
    let mut connection = fleet.caller().connect(A).await.unwrap();
    let mut body = connection.send("GET", &format!("{LOGS}?follow=true"), &[]).await.unwrap().into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "hello from edge-a\n");
    drop((body, connection));
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn a_log_that_edged_cuts_short_says_so_and_breaks_the_connection() {
    let fleet = Fleet::new().await;
    let mut connection = fleet.caller().connect(A).await.unwrap();
    let mut body = connection.send("GET", "/containerLogs/default/truncated/main", &[]).await.unwrap().into_body();
    let mut text = Vec::new();
    while let Ok(frame) = body.frame().await.expect("the body must not end cleanly") {
        text.extend(frame.into_data().unwrap());
    }
    assert_contains(&String::from_utf8(text).unwrap(), &["hello from edge-a\n", "edgegate: this log is cut short"]);
}

#[tokio::test]
async fn exec_carries_stdin_and_the_exit_code() {
    let fleet = Fleet::new().await;
    for protocol in PROTOCOLS {
        let mut cat = fleet.exec(protocol, &["cat"]).await;
        cat.input.write(b"\xff\x00 not UTF-8").await.unwrap();
        cat.input.close().await.unwrap();
        assert_eq!(cat.finish().await.unwrap(), Outcome { stdout: b"\xff\x00 not UTF-8".into(), exit: Ok(0) });
        assert_eq!(fleet.exec(protocol, &["sh", "-c", "exit 3"]).await.finish().await.unwrap().exit, Ok(3));
    }
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn the_gateway_answers_a_callers_pings() {
    let fleet = Fleet::new().await;
    for protocol in PROTOCOLS {
        let mut idle = fleet.exec(protocol, &["cat"]).await;
        idle.input.ping().await.unwrap();
        assert_eq!(idle.output.next().await.unwrap(), Received::Pong);
    }
}

#[tokio::test]
async fn metrics_cross_the_link_compressed_for_a_caller_that_takes_plain_text() {
    let fleet = Fleet::new().await;
    let page = fleet.get("/metrics/cadvisor").await;
    assert_eq!(fleet.edge.0.observed.last_request.lock()["header"]["Accept-Encoding"][0], "gzip");
    assert!(!page.headers.contains_key("content-encoding"));
    assert_eq!(page.text.lines().filter(|line| line.starts_with("container_cpu")).count(), 500);
}

#[tokio::test]
async fn gzip_passes_through() {
    let fleet = Fleet::new().await;
    let page = fleet
        .caller()
        .connect(A)
        .await
        .unwrap()
        .get("/metrics/cadvisor", &[("Accept-Encoding", "gzip")])
        .await
        .unwrap();
    assert!(page.headers["content-encoding"] == "gzip" && page.text.starts_with('\x1f'));
}

#[tokio::test]
async fn of_a_thousand_scrapes_those_not_cancelled_are_whole() {
    let fleet = Fleet::new().await;
    let expected = fleet.get("/metrics/resource").await.text;
    let caller = fleet.caller();
    assert_eq!(expected.lines().count(), 500);
    let scrape = async |number: u32| {
        let mut connection = caller.connect(A).await.unwrap();
        if number.is_multiple_of(10) {
            connection.send("GET", "/metrics/resource", &[]).await.unwrap().into_body().frame().await;
        } else {
            assert!(connection.get("/metrics/resource", &[]).await.unwrap().text == expected);
        }
    };
    futures::stream::iter(0..1000).for_each_concurrent(20, scrape).await;
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn a_stream_past_the_nodes_limit_is_refused_until_one_closes() {
    let fleet = Fleet::with(json!({ "limits": { "streamsPerNode": 2 } })).await;
    let shells = [fleet.exec(Protocol::Spdy, &["cat"]).await, fleet.exec(Protocol::WebSocket, &["cat"]).await];
    let page = fleet.get("/healthz").await;
    assert!(page.status == 429 && page.text.contains("limits.streamsPerNode"), "{page:?}");
    drop(shells);
    fleet.streams_return_to_zero().await;
    eventually("a free place", async || (fleet.get("/healthz").await.text == "ok").then_some(())).await;
}

/// The answer as it arrives, one TLS record at a time.
async fn records_of(fleet: &Fleet, request: &str) -> Vec<Vec<u8>> {
    let mut tls = fleet.caller().handshake(A).await.unwrap();
    tls.write_all(request.as_bytes()).await.unwrap();
    let mut records = Vec::new();
    while let Ok(record @ [_, ..]) = tls.fill_buf().await {
        let size = record.len();
        records.push(record.to_vec());
        tls.consume(size);
    }
    records
}

/// The API server drops the bytes of a read that also reports the end, and Go reads one record at a time.
#[tokio::test]
async fn the_end_of_a_log_never_shares_a_tls_record_with_its_data() {
    let fleet = Fleet::new().await;
    for size in [1, 17, 4096, 16_384, 100_000].repeat(10) {
        let path = format!("/containerLogs/default/seq-50000/main?limitBytes={size}");
        let records = records_of(&fleet, &format!("GET {path} HTTP/1.1\r\nConnection: close\r\n\r\n")).await;
        assert_eq!(records.last().unwrap(), b"0\r\n\r\n");
    }
}

#[tokio::test]
async fn a_long_argument_reaches_the_edge_and_one_past_the_limit_is_explained_and_audited() {
    let fleet = Fleet::new().await;
    let exec = |size| {
        let target = format!("/exec/default/missing/main?command={}", "x".repeat(size));
        format!("POST {target} HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n")
    };
    records_of(&fleet, &exec(70_000)).await;
    let query = fleet.edge.0.observed.last_request.lock()["url"]["RawQuery"].clone();
    assert!(query == format!("command={}", "x".repeat(70_000)));

    let answer = String::from_utf8(records_of(&fleet, &exec(600_000)).await.concat()).unwrap();
    assert_contains(&answer, &["HTTP/1.1 431", r#""kind":"Status""#, "limits.requestHeadSize", "stdin"]);
    fleet.audited(&["system:apiserver", r#""status":431"#, "limits.requestHeadSize"]).await;
}
