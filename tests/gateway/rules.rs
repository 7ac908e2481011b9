//! Access rules: whom they cover, how they reload, and the ways round them that are closed.

use bytes::BytesMut;
use edgegate::internals::{PortForward, Protocol};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{A, Fleet, LOGS, assert_contains, cluster};
use crate::fleet::listed;
use crate::support::api_server::ApiServer;
use crate::support::{eventually, plain_get};

fn shop(allow: &[&str]) -> Value {
    json!([{ "name": "shop", "nodes": ["edge-a"], "allow": allow }])
}

fn store(api: &ApiServer, access: &Value) {
    let text = json!({ "version": 1, "access": access }).to_string();
    api.put("configmaps", json!({ "metadata": { "name": "access" }, "data": { "access.yaml": text } }));
}

async fn pods_come_to_answer(fleet: &Fleet, status: u16) {
    eventually("the rule", async || (fleet.get("/pods").await.status == status).then_some(())).await;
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

#[tokio::test]
async fn a_new_rule_ends_an_open_shell_on_a_gateway_that_is_draining() {
    let (api, fleet) = cluster(|api, settings| {
        store(api, &json!([]));
        settings["cluster"]["accessConfigMap"] = "access".into();
        settings["limits"]["drain"] = "1h".into();
    })
    .await;
    let mut shell = fleet.exec(Protocol::Spdy, &["cat"]).await;
    fleet.signal(rustix::process::Signal::TERM);
    fleet.logs(&["draining"]).await;
    store(&api, &shop(&["logs"]));
    assert_contains(&shell.output.finish().await.unwrap().exit.unwrap_err(), &[r#"rule "shop" does not allow exec"#]);
    drop(shell);
    fleet.audited(&[r#""ending":"cut""#, "does not allow exec"]).await;
}

#[tokio::test]
async fn bad_rules_never_loosen_anything_and_never_pass_in_silence() {
    let (api, fleet) = cluster(|_, settings| settings["cluster"]["accessConfigMap"] = "access".into()).await;
    fleet.logs(&["cannot be used", "Nothing is allowed"]).await;
    assert_eq!(fleet.get(LOGS).await.status, 403);
    assert_contains(&plain_get(fleet.health, "/readyz").await, &["503", "access rules"]);

    store(&api, &shop(&["pods"]));
    pods_come_to_answer(&fleet, 200).await;
    for (bad, cause) in [
        (shop(&["log"]), "is not one of"),
        (json!([{ "name": "shop", "node": ["edge-a"], "allow": [] }]), "unknown field"),
        (json!([{ "name": "shop", "allow": [] }]), "covers no node"),
    ] {
        store(&api, &bad);
        fleet.logs(&[cause, "The earlier ones stay in force"]).await;
        assert_contains(&listed(&fleet, &["nodes"]), &["Warning", cause]);
        assert_eq!([fleet.get(LOGS).await.status, fleet.get("/pods").await.status], [403, 200]);
    }
    store(&api, &shop(&["logs"]));
    pods_come_to_answer(&fleet, 403).await;
    assert!(!listed(&fleet, &["nodes"]).contains("Warning"));
}

#[tokio::test]
async fn on_a_host_the_rules_follow_the_settings_file() {
    let mut fleet = Fleet::new().await;
    assert_eq!(fleet.get("/pods").await.status, 200);
    fleet.gateway.setup.settings["access"] = shop(&["logs", "metrics"]);
    let file = fleet.setup.write_settings().unwrap();
    pods_come_to_answer(&fleet, 403).await;
    assert_contains(&listed(&fleet, &["nodes", "edge-a"]), &["Rules:       shop", "logs,metrics"]);
    std::fs::write(file, "").unwrap();
    fleet.logs(&["The earlier ones stay in force"]).await;
    assert_eq!(fleet.get("/pods").await.status, 403);
}

#[tokio::test]
async fn rules_that_move_from_the_file_to_a_config_map_stay_in_force_until_the_restart() {
    let (_api, mut fleet) = cluster(|_, settings| settings["access"] = shop(&["logs"])).await;
    fleet.gateway.setup.settings["access"] = json!([]);
    fleet.gateway.setup.settings["cluster"]["accessConfigMap"] = "edgegate-access".into();
    fleet.setup.write_settings().unwrap();
    fleet.logs(&["restart the gateway", "The earlier ones stay in force"]).await;
    assert_eq!(fleet.get("/pods").await.status, 403);
}

#[tokio::test]
async fn where_exec_is_forbidden_no_port_forward_reaches_edgeds_ports() {
    let fleet = Fleet::with(json!({ "access": shop(&["portForward"]) })).await;
    let headers = [("Connection", "Upgrade"), ("Upgrade", "SPDY/3.1")];
    let forward = async |path| fleet.caller().connect(A).await.unwrap().send("POST", path, &headers).await.unwrap();
    assert_eq!(forward("/portForward/default/web?port=80,10350").await.status(), 403);
    for (port, is_allowed) in [(8080, true), (10350, false), (10550, false)] {
        let mut socket = TokioIo::new(hyper::upgrade::on(forward("/portForward/default/web").await).await.unwrap());
        let mut frames = BytesMut::new();
        PortForward::open(port, &mut frames);
        socket.write_all(&frames).await.unwrap();
        assert_eq!(socket.read_u8().await.is_ok(), is_allowed, "port {port}");
    }
    fleet.audited(&["port 10350", "a way round the access rule"]).await;
}
