//! Health, metrics, node status and the audit log.

use bytes::BytesMut;
use edgegate::internals::{PortForward, Protocol};
use hyper_util::rt::TokioIo;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{A, B, Fleet, LOGS, assert_contains};
use crate::support::{eventually, json_lines, plain_get};

async fn audit(fleet: &Fleet, count: usize) -> Vec<Value> {
    eventually("audit lines", async || Some(json_lines(&fleet.read("audit.log"))).filter(|lines| lines.len() == count))
        .await
}

#[tokio::test]
async fn health_answers_two_paths_and_admin_has_no_debug_route() {
    let fleet = Fleet::new().await;
    for (listener, path, status) in [
        (fleet.health, "/healthz", "200"),
        (fleet.health, "/readyz", "200"),
        (fleet.health, "/metrics", "404"),
        (fleet.health, "/nodes", "404"),
        (fleet.admin, "/debug/pprof/", "404"),
    ] {
        assert_contains(&plain_get(listener, path).await, &[&format!("HTTP/1.1 {status}")]);
    }
}

#[tokio::test]
async fn no_metric_label_comes_from_a_peer() {
    let fleet = Fleet::new().await;
    fleet.get(LOGS).await;
    fleet.get("/made-up").await;
    fleet.metric_becomes("requests_total", |requests| requests == 2).await;
    let page = plain_get(fleet.admin, "/metrics").await;
    assert_contains(
        &page,
        &[r#"edgegate_requests_total{route="containerLogs",ending="complete"} 1"#, "edgegate_nodes 3"],
    );
    assert!(!page.contains("made-up") && !page.contains("edge-a"));
}

#[tokio::test]
async fn each_request_and_refusal_is_one_audit_line_without_exec_arguments() {
    let fleet = Fleet::with(json!({ "audit": { "starts": false } })).await;
    fleet.exec(Protocol::Spdy, &["echo", "s3cret"]).await.finish().await.unwrap();
    audit(&fleet, 1).await;
    fleet.anonymous().get(A, LOGS).await.unwrap();
    let lines = audit(&fleet, 2).await;
    let fields =
        |line: &Value| json!(["user", "node", "pod", "route", "decision", "status", "ending"].map(|key| &line[key]));
    assert_eq!(fields(&lines[0]), json!(["system:apiserver", "edge-a", "web", "exec", "allow", 101, "complete"]));
    assert_eq!(fields(&lines[1]), json!([null, null, "web", "containerLogs", "deny", 401, "refused"]));
    assert!(lines[0]["bytesToCaller"].as_u64() > Some(0) && lines[0]["durationMs"].is_u64());
    assert!(!fleet.read("audit.log").contains("s3cret"));
}

#[tokio::test]
async fn exec_arguments_are_audited_on_request_and_stay_text() {
    let fleet = Fleet::with(json!({ "audit": { "execArguments": true } })).await;
    let command = ["echo", "\"}\n{\"user\":\"forged"];
    fleet.exec(Protocol::WebSocket, &command).await.finish().await.unwrap();
    assert!(audit(&fleet, 2).await.iter().all(|line| line["command"] == json!(command)));
}

#[tokio::test]
async fn a_streams_start_is_recorded_and_tied_to_its_end() {
    let fleet = Fleet::new().await;
    let shell = fleet.exec(Protocol::Spdy, &["cat"]).await;
    let start = audit(&fleet, 1).await.remove(0);
    assert!(start["user"] == "system:apiserver" && start["pod"] == "web" && start["id"].is_string(), "{start}");
    drop(shell);
    let end = audit(&fleet, 2).await.remove(1);
    assert!(end["id"] == start["id"] && end["ending"] == "cancelled", "{end}");
}

#[tokio::test]
async fn routine_reads_share_a_line_and_nothing_else_does() {
    for (summaries, lines) in [(true, 5), (false, 9)] {
        let mut fleet = Fleet::with(json!({ "audit": { "starts": false, "summaries": summaries } })).await;
        for _ in 0..3 {
            fleet.get("/metrics/resource").await;
            assert_eq!(fleet.caller().get(B, "/healthz").await.unwrap().status, 502);
        }
        fleet.anonymous().get(A, "/metrics").await.unwrap();
        fleet.get("/pods").await;
        fleet.get(LOGS).await;
        fleet.signal(Signal::TERM);
        fleet.gateway.exited().await;
        let lines = audit(&fleet, lines).await;
        let counted = lines.iter().filter(|line| line["count"] == 3 && line["nodes"] == 1);
        let mut counted: Vec<_> = counted.map(|line| format!("{} {}", line["route"], line["ending"])).collect();
        counted.sort();
        assert_eq!(counted, [r#""healthz" "failed""#, r#""metrics" "complete""#][..if summaries { 2 } else { 0 }]);
    }
}

#[tokio::test]
async fn a_port_forward_is_recorded_with_its_start_its_session_and_its_ports() {
    let fleet = Fleet::new().await;
    let mut connection = fleet.caller().connect(A).await.unwrap();
    let headers = [("Connection", "Upgrade"), ("Upgrade", "SPDY/3.1"), ("Kubectl-Session", "0a1b")];
    let response = connection.send("POST", "/portForward/default/web?port=81,82", &headers).await.unwrap();
    let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    let mut frames = BytesMut::new();
    PortForward::open(8080, &mut frames);
    socket.write_all(&frames).await.unwrap();
    socket.read_u8().await.unwrap();
    drop((socket, connection));
    let [start, end] = &audit(&fleet, 2).await[..] else { panic!() };
    assert_eq!((&end["ports"], &end["kubectlSession"]), (&json!([81, 82, 8080]), &json!("0a1b")));
    assert!(start["startTime"] == end["startTime"] && end["startTime"].as_str().unwrap().len() == 24, "{end}");
}
