//! Many requests on one HTTP/2 connection.

use h2::Reason;
use rustix::process::Signal;
use serde_json::json;

use crate::fixture::{Fleet, LOGS, assert_contains};
use crate::support::eventually;
use crate::support::http2::{Http2, read_to_end};
use crate::support::kubelet::commands::sequence;

/// About 10 MB, which is more than a stream's window.
const LONG_LOG: &str = "/containerLogs/default/seq-1500000/main";

async fn connect(fleet: &Fleet) -> Http2 {
    Http2::connect(&fleet.caller(), "edge-a").await.unwrap()
}

async fn closed(connection: &Http2) {
    eventually("the connection to end", async || connection.connection.is_finished().then_some(())).await;
}

#[tokio::test]
async fn the_node_is_found_for_each_request_and_a_refusal_spares_open_streams() {
    let fleet = Fleet::with(json!({ "audit": { "summaries": false } })).await;
    let _edges = [fleet.gateway.edge("edge-b").await, fleet.gateway.edge("edge-c").await];
    let pooled = Http2::connect(&fleet.caller(), "192.168.2.100").await.unwrap();
    let via = |node| format!("/api/v1/nodes/{node}/proxy/");
    let open = pooled.send(LONG_LOG, &[("X-Forwarded-Uri", &via("edge-b"))]).await.unwrap();
    for (node, status) in [("edge-c", 200), ("edge-b", 200), ("cloud-1", 404)] {
        let page = pooled.get("/stats/summary", &[("X-Forwarded-Uri", &via(node))]).await.unwrap();
        assert!(page.status == status && page.text.contains(node), "{page:?}");
    }
    assert!(read_to_end(open.into_body()).await.0 == sequence(1..=1_500_000));
    fleet.audited(&[r#""protocol":"HTTP/2""#, r#""node":"edge-c""#]).await;
    // After a refusal the caller dials again, and the relay can choose another replica.
    closed(&pooled).await;
}

#[tokio::test]
async fn a_stalled_stream_holds_up_no_other_on_its_connection_and_loses_nothing() {
    let fleet = Fleet::new().await;
    let connection = connect(&fleet).await;
    let stalled = connection.send(LONG_LOG, &[]).await.unwrap();
    fleet.metric_becomes("spool_bytes ", |bytes| bytes > 1 << 20).await;
    assert!(connection.get("/containerLogs/default/seq-700000/main", &[]).await.unwrap().text == sequence(1..=700_000));
    let (text, ending) = read_to_end(stalled.into_body()).await;
    assert!(ending.is_ok() && text == sequence(1..=1_500_000));
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn a_cut_log_keeps_its_last_bytes_and_ends_in_a_reset_of_that_stream_alone() {
    let fleet = Fleet::new().await;
    let connection = connect(&fleet).await;
    for _ in 0..20 {
        let response = connection.send("/containerLogs/default/truncated/main", &[]).await.unwrap();
        let (text, ending) = read_to_end(response.into_body()).await;
        assert_contains(&text, &["hello from edge-a\n", "edgegate: this log is cut short"]);
        assert_eq!(ending.unwrap_err().reason(), Some(Reason::INTERNAL_ERROR));
    }
}

#[tokio::test]
async fn a_stream_that_is_reset_or_never_read_is_freed_while_its_connection_lives() {
    let fleet = Fleet::with(json!({ "limits": { "callerSilence": "3s" } })).await;
    let connection = connect(&fleet).await;
    drop(connection.send(&format!("{LOGS}?follow=true"), &[]).await.unwrap());
    fleet.streams_return_to_zero().await;
    let unread = connection.send("/containerLogs/default/seq-999999999999/main", &[]).await.unwrap();
    fleet.streams_return_to_zero().await;
    assert!(read_to_end(unread.into_body()).await.1.is_err());
    assert_eq!(connection.get("/healthz", &[]).await.unwrap().text, "ok");
}

#[tokio::test]
async fn a_stranger_gets_few_streams_and_little_time() {
    let fleet = Fleet::with(json!({ "limits": { "requestHead": "2s", "idle": "1h" } })).await;
    let known = connect(&fleet).await;
    known.get("/healthz", &[]).await.unwrap();
    let stranger = Http2::connect(&fleet.anonymous(), "edge-a").await.unwrap();
    closed(&stranger).await;
    assert_eq!([&known, &stranger].map(|caller| caller.requests.current_max_send_streams()), [250, 8]);
    assert_eq!(known.get("/healthz", &[]).await.unwrap().text, "ok");
}

#[tokio::test]
async fn a_drain_lets_an_open_stream_finish() {
    let mut fleet = Fleet::with(json!({ "limits": { "drain": "1h" } })).await;
    let connection = connect(&fleet).await;
    let open = connection.send(LONG_LOG, &[]).await.unwrap();
    fleet.signal(Signal::TERM);
    fleet.logs(&["draining"]).await;
    let (text, ending) = read_to_end(open.into_body()).await;
    assert!(ending.is_ok() && text == sequence(1..=1_500_000));
    assert!(fleet.gateway.exited().await.success());
}

#[tokio::test]
async fn an_idle_connection_keeps_its_window_its_deadline_and_its_drain() {
    let mut fleet = Fleet::with(json!({ "limits": { "idle": "4s", "requestHead": "4s" } })).await;
    // This window is soon used up, and the client ends the connection if we send past it.
    let narrow = Http2::with_window(&fleet.caller(), "edge-a", 200_000).await.unwrap();
    for lines in [1, 9000, 9000, 100_000, 1, 30_000] {
        let log = narrow.get(&format!("/containerLogs/default/seq-{lines}/main"), &[("x-kept", "a")]).await.unwrap();
        assert!(log.text == sequence(1..=lines) && log.headers["content-type"] == "text/plain");
    }
    closed(&narrow).await;

    // The order in which a connection notices things is random, so one alone could be lucky.
    let mut last = futures::future::join_all((0..32).map(|_| connect(&fleet))).await;
    for connection in &last {
        connection.get("/healthz", &[]).await.unwrap();
    }
    fleet.signal(Signal::TERM);
    for caller in &mut last {
        (&mut caller.connection).await.unwrap().unwrap();
    }
    assert!(fleet.gateway.exited().await.success());
}
