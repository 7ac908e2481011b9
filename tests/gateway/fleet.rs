//! An operator's questions about many nodes: conditions, breaks, counters and open streams.

use std::time::Duration;

use edgegate::internals::Protocol;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::commands::run;
use crate::fixture::{A, B, Fleet, PROTOCOLS, assert_contains, cluster, edge_node};
use crate::redials::{behind_a_cable, of_release};
use crate::replicas::Pair;
use crate::support::api_server::ApiServer;
use crate::support::cable::Line;
use crate::support::{Gateway, eventually, plain_get};

const CONDITION: &str = "EdgeTunnelUnavailable";

fn condition(api: &ApiServer, node: &str, kind: &str) -> Option<Value> {
    let node = api.list("nodes").into_iter().find(|it| it["metadata"]["name"] == node)?;
    node["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == kind).cloned()
}

async fn reason_becomes(api: &ApiServer, node: &str, reason: &str) -> Value {
    let has_it = async || condition(api, node, CONDITION).filter(|it| it["reason"] == reason);
    eventually(&format!("{node} to be {reason}"), has_it).await
}

fn outages(api: &ApiServer) -> Vec<Value> {
    let events = api.list("events").into_iter().filter(|event| event["reason"] == "TunnelDown");
    events.map(|event| event["involvedObject"]["name"].clone()).collect()
}

/// This blocks, so a test whose edge or API server must answer meanwhile needs more threads.
pub(crate) fn listed(gateway: &Gateway, command: &[&str]) -> String {
    let (succeeded, printed) = run(&[command, &["--admin", &gateway.admin.to_string()]].concat());
    assert!(succeeded, "{printed}");
    printed
}

async fn of_edge_a(fleet: &Fleet, series: &str) -> u64 {
    let page = plain_get(fleet.admin, "/metrics/nodes").await;
    let line = page.lines().find(|line| line.contains(series) && line.contains(r#"node="edge-a""#));
    line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn every_break_counts_and_only_one_that_lasts_is_written_and_outlives_a_restart() {
    let (api, fleet, cable) = behind_a_cable(Line::Up, json!({})).await;
    let mut away = edge_node("edge-b", "192.168.2.100");
    away["status"]["conditions"] = json!([{ "type": "Ready", "status": "Unknown" }]);
    api.put("nodes", away);
    api.put("nodes", of_release("edge-old", "192.168.3.100", "1.11"));
    let old_edge = fleet.gateway.edge("edge-old").await;
    let connected = reason_becomes(&api, "edge-a", "Connected").await;
    // After a silent break the edge is back before the gateway has missed it.
    for (line, breaks) in [(Line::Down, 1), (Line::Silent, 2)] {
        cable.set(line);
        let is_connected = || fleet.edge.0.observed.connected.load(std::sync::atomic::Ordering::Relaxed);
        eventually("the break", async || (!is_connected()).then_some(())).await;
        cable.set(Line::Up);
        fleet.edge.0.connected().await.unwrap();
        assert_eq!(of_edge_a(&fleet, "tunnel_breaks_total").await, breaks);
    }
    assert_eq!(fleet.metric(r#"tunnel_events_total{event="lost"}"#).await, 2);
    assert_eq!(condition(&api, "edge-a", CONDITION), Some(connected));

    api.fail("POST events", &[500, 500, 500]);
    cable.set(Line::Down);
    drop(old_edge);
    let lost = reason_becomes(&api, "edge-a", "Lost").await;
    assert_eq!(reason_becomes(&api, "edge-b", "NeverConnected").await["status"], "True");
    assert!(condition(&api, "edge-b", "Ready").is_some() && condition(&api, "edge-old", CONDITION).is_none());
    eventually("two Events", async || (outages(&api).len() == 2).then_some(())).await;
    assert!(outages(&api).contains(&json!("edge-a")) && outages(&api).contains(&json!("edge-old")));
    assert_eq!([fleet.metric("nodes_ready ").await, fleet.metric("nodes_unreachable ").await], [2, 2]);

    let fleet = Fleet { gateway: fleet.gateway.restart().await, edge: fleet.edge };
    fleet.metric_becomes("ready ", |ready| ready == 1).await;
    let status: Value = serde_json::from_str(&listed(&fleet, &["nodes", "--unreachable", "-o", "json"])).unwrap();
    let [edge_a, _] = &status["nodes"].as_array().unwrap()[..] else { panic!("{status}") };
    let tunnel = &edge_a["tunnel"];
    assert_eq!([&tunnel["since"], &tunnel["reason"]], [&lost["lastTransitionTime"], &lost["message"]]);
}

#[tokio::test]
async fn the_last_gateway_leaves_no_node_called_connected() {
    let (api, mut fleet) = cluster(|_, _| {}).await;
    reason_becomes(&api, "edge-a", "Connected").await;
    fleet.assert_exec_works().await;
    fleet.signal(Signal::TERM);
    fleet.gateway.exited().await;
    assert_eq!(condition(&api, "edge-a", CONDITION).unwrap()["status"], "Unknown");
}

#[tokio::test]
async fn an_open_streams_bytes_count_on_the_link_and_in_the_list() {
    let fleet = Fleet::new().await;
    let mut shell = fleet.exec(Protocol::Spdy, &["cat"]).await;
    shell.input.write(&vec![b'x'; 200_000]).await.unwrap();
    for direction in ["to_edge", "from_edge"] {
        let counted = async || Some(of_edge_a(&fleet, direction).await).filter(|bytes| *bytes > 200_000);
        assert!(eventually(direction, counted).await < 300_000);
    }
    assert_contains(&listed(&fleet, &["streams"]), &["edge-a", "default/web", "exec", "system:apiserver", "200."]);
}

#[tokio::test]
async fn ending_a_stream_takes_its_own_right_tells_the_user_and_is_audited() {
    let (_api, fleet) = cluster(|api, _| api.grant("operator delete streams *")).await;
    let operator = fleet.setup.caller(fleet.kubelet, Some(&fleet.setup.client_ca.client("operator").unwrap())).unwrap();
    for protocol in PROTOCOLS {
        let mut shell = fleet.exec(protocol, &["cat"]).await;
        let open: Value = serde_json::from_str(&listed(&fleet, &["streams", "-o", "json"])).unwrap();
        let id = open["streams"][0]["id"].as_str().unwrap();
        let path = format!("/streams/{id}?reason=too%20late%1b");
        for (caller, node, status) in [(&fleet.caller(), A, 403), (&operator, B, 404), (&operator, A, 200)] {
            let answer = caller.connect(node).await.unwrap().send("DELETE", &path, &[]).await.unwrap();
            assert_eq!(answer.status(), status);
        }
        assert_contains(
            &shell.output.finish().await.unwrap().exit.unwrap_err(),
            &["an operator ended it: too late", "u{1b}"],
        );
        fleet.audited(&[r#""user":"operator""#, "endStream", id, "complete"]).await;
        assert_contains(&listed(&fleet, &["streams"]), &["No open streams"]);
        drop(shell);
        fleet.audited(&[id, "exec", "an operator ended it"]).await;
    }
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn a_forgotten_shell_is_idle_and_a_busy_one_is_not() {
    let fleet = Fleet::new().await;
    let (_forgotten, mut busy) =
        (fleet.exec(Protocol::Spdy, &["cat"]).await, fleet.exec(Protocol::Spdy, &["cat"]).await);
    let idle_times = || {
        let open: Value = serde_json::from_str(&listed(&fleet, &["streams", "-o", "json"])).unwrap();
        [0, 1].map(|position| open["streams"][position]["idleMs"].as_u64().unwrap())
    };
    eventually("both to be idle", async || idle_times().iter().all(|idle| *idle > 2000).then_some(())).await;
    busy.input.write(b"x").await.unwrap();
    let is_told_apart = |[forgotten, busy]: [u64; 2]| forgotten > busy + 1000;
    eventually("the input to count", async || is_told_apart(idle_times()).then_some(())).await;
}

#[tokio::test]
async fn the_condition_of_0_2_0_is_read_and_then_removed() {
    let former = json!({
        "type": "EdgeTunnel", "status": "False", "reason": "Lost",
        "message": "The tunnel was lost: long ago", "lastTransitionTime": "2026-01-02T03:04:05Z",
    });
    let (api, _fleet) = cluster(|api, _| {
        let mut node = edge_node("edge-b", "192.168.2.100");
        node["status"]["conditions"] = json!([former]);
        api.put("nodes", node);
    })
    .await;
    let new = reason_becomes(&api, "edge-b", "Lost").await;
    assert_eq!([&new["status"], &new["lastTransitionTime"]], [&json!("True"), &former["lastTransitionTime"]]);
    assert_eq!(condition(&api, "edge-b", "EdgeTunnel"), None);
    assert_eq!(reason_becomes(&api, "edge-a", "Connected").await["status"], "False");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_that_has_just_gone_silent_is_listed_as_offline() {
    let (_api, fleet, cable) = behind_a_cable(Line::Up, json!({})).await;
    assert!(!listed(&fleet, &["nodes", "--offline"]).contains("edge-a"));
    cable.set(Line::Silent);
    assert_contains(&listed(&fleet, &["nodes", "--offline"]), &["edge-a", "silent", "edge-b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn input_that_a_command_does_not_answer_makes_no_link_silent() {
    let fleet = Fleet::new().await;
    let mut quiet = fleet.exec(Protocol::Spdy, &["sleep", "60"]).await;
    for _ in 0..10 {
        quiet.input.write(b"x").await.unwrap();
        tokio::time::sleep(Duration::from_millis(400)).await;
        let nodes = listed(&fleet, &["nodes"]);
        assert!(nodes.contains("connected") && !nodes.contains("silent"), "{nodes}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn breaks_outlive_a_move_and_the_gateway_that_saw_them() {
    let pair = Pair::start(|api, _| {
        (0..16)
            .for_each(|map| api.put("configmaps", json!({ "metadata": { "name": format!("edgegate-breaks-{map}") } })));
    })
    .await;
    for breaks in 1..=3 {
        assert_contains(
            &listed(&pair.gateways[0], &["nodes", "--flapping"]),
            &["None of the 2 edge nodes is flapping"],
        );
        let machine = pair.machine(0).await;
        pair.held_by(0).await;
        drop(machine);
        pair.gateways[0].metric_becomes(r#"tunnel_events_total{event="lost"}"#, |lost| lost == breaks).await;
    }
    pair.gateways[0].signal(Signal::TERM);
    let _machine = pair.machine(1).await;
    let ended_breaks = || {
        let shown: Value =
            serde_json::from_str(&listed(&pair.gateways[1], &["nodes", "edge-a", "-o", "json"])).unwrap();
        let last = shown["nodes"][0]["lastBreaks"].as_array().cloned().unwrap_or_default();
        (shown["nodes"][0]["breaks"].clone(), last.iter().filter(|it| it["seconds"].is_u64()).count())
    };
    eventually("the stored breaks", async || (ended_breaks() == (json!(3), 3)).then_some(())).await;
    assert_contains(&listed(&pair.gateways[1], &["nodes", "--flapping"]), &["edge-a", "its link flaps"]);
    assert_contains(&listed(&pair.gateways[1], &["nodes", "edge-a"]), &["Last breaks", "closed or reset"]);
    pair.api.fail("GET configmaps", &[500; 100]);
    assert_contains(&listed(&pair.gateways[1], &["nodes"]), &["cannot read the stored breaks"]);
}
