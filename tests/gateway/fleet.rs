//! An operator's questions about many nodes: conditions, counters, open streams and access rules.

use edgegate::internals::Protocol;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::commands::run;
use crate::fixture::{A, B, Fleet, LOGS, PROTOCOLS, assert_contains, cluster, edge_node};
use crate::redials::{behind_a_cable, of_release};
use crate::support::api_server::ApiServer;
use crate::support::cable::Line;
use crate::support::{eventually, plain_get};

fn condition(api: &ApiServer, node: &str, kind: &str) -> Option<Value> {
    let node = api.list("nodes").into_iter().find(|it| it["metadata"]["name"] == node)?;
    node["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == kind).cloned()
}

async fn reason_becomes(api: &ApiServer, node: &str, reason: &str) -> Value {
    let has_it = async || condition(api, node, "EdgeTunnel").filter(|it| it["reason"] == reason);
    eventually(&format!("{node} to be {reason}"), has_it).await
}

fn outages(api: &ApiServer) -> Vec<Value> {
    let events = api.list("events").into_iter().filter(|event| event["reason"] == "TunnelDown");
    events.map(|event| event["involvedObject"]["name"].clone()).collect()
}

fn listed(fleet: &Fleet, command: &[&str]) -> String {
    let (succeeded, printed) = run(&[command, &["--admin", &fleet.admin.to_string()]].concat());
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
    assert_eq!(condition(&api, "edge-a", "EdgeTunnel"), Some(connected));

    api.fail("POST events", &[500, 500, 500]);
    cable.set(Line::Down);
    drop(old_edge);
    let lost = reason_becomes(&api, "edge-a", "Lost").await;
    assert_eq!(reason_becomes(&api, "edge-b", "NeverConnected").await["status"], "False");
    assert!(condition(&api, "edge-b", "Ready").is_some() && condition(&api, "edge-old", "EdgeTunnel").is_none());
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
async fn the_last_gateway_leaves_no_condition_true() {
    let (api, mut fleet) = cluster(|_, _| {}).await;
    reason_becomes(&api, "edge-a", "Connected").await;
    fleet.assert_exec_works().await;
    fleet.signal(Signal::TERM);
    fleet.gateway.exited().await;
    assert_eq!(condition(&api, "edge-a", "EdgeTunnel").unwrap()["status"], "Unknown");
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
async fn a_rule_limits_nodes_by_name_or_label_and_a_label_gains_nothing() {
    let (api, fleet) = cluster(|_, settings| {
        settings["access"] = json!([
            { "name": "open", "labels": { "site": "plant" }, "allow": ["exec", "logs", "pods"] },
            { "name": "no-lists", "nodes": ["Edge-*"], "allow": ["exec", "logs", "metrics"] },
            { "name": "plant", "labels": { "site": "plant", "tier": "1" }, "allow": ["logs"] },
        ]);
    })
    .await;
    let label = |labels: Value| {
        let mut node = api.list("nodes").remove(0);
        node["metadata"]["labels"].as_object_mut().unwrap().extend(labels.as_object().unwrap().clone());
        api.put("nodes", node);
    };
    let refusal = async |path| Some(fleet.get(path).await).filter(|page| page.status == 403).map(|page| page.text);
    assert_contains(&refusal("/pods").await.unwrap(), &[r#"rule "no-lists" does not allow pods on node edge-a"#]);
    fleet.assert_nothing_reached_the_edge().await;
    label(json!({ "site": "plant" }));
    assert_contains(&eventually("the label", async || refusal("/stats/summary").await).await, &[r#""open""#]);
    assert!(refusal("/pods").await.is_some());

    let shell = fleet.exec(Protocol::WebSocket, &["cat"]).await;
    label(json!({ "tier": "1" }));
    let mut output = shell.output;
    assert_contains(&output.finish().await.unwrap().exit.unwrap_err(), &["plant", "does not allow exec"]);
    assert!(fleet.get(LOGS).await.status == 200 && fleet.get("/healthz").await.status == 200);
}
