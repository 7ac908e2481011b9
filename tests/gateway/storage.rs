//! Certificates in Secrets that several gateways share.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use edgegate::internals::{Dial, Setup, TestCa};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::{A, B, Fleet, assert_contains, cluster, edge_node};
use crate::support::api_server::ApiServer;
use crate::support::{Gateway, eventually, plain_get};

const REQUESTS: &str = "POST certificatesigningrequests";

fn secret(number: usize, data: &Value) -> Value {
    json!({ "metadata": { "name": format!("edgegate-certificates-{number}") }, "data": data })
}

fn with_secrets(api: &ApiServer, settings: &mut Value) {
    settings["certificates"] = json!({ "fleet": false, "secrets": 2 });
    (0..2).for_each(|number| api.put("secrets", secret(number, &json!({}))));
}

fn items(api: &ApiServer) -> usize {
    api.list("secrets").iter().filter_map(|secret| secret["data"].as_object()).map(serde_json::Map::len).sum()
}

async fn has_items(api: &ApiServer, count: usize) {
    eventually("the items in the Secrets", async || (items(api) == count).then_some(())).await;
}

/// A gateway with the same cluster and CAs as `first`, and a state folder of its own.
async fn another(first: &Gateway, change: impl FnOnce(&mut Value)) -> Gateway {
    let mut setup = Setup::new(&[]).unwrap();
    setup.settings = first.setup.settings.clone();
    for file in ["kubeconfig", "client-ca.crt", "edge-ca.crt"] {
        fs::copy(first.setup.path(file), setup.path(file)).unwrap();
    }
    change(&mut setup.settings);
    Gateway::start(setup).await
}

async fn key_at(first: &Gateway, gateway: &Gateway, dial: Dial<'_>) -> [u8; 32] {
    first.setup.caller(gateway.kubelet, None).unwrap().connect(dial).await.unwrap().certificate.key_digest
}

#[tokio::test]
async fn a_new_gateway_signs_nothing_again_and_a_damaged_item_costs_that_certificate_alone() {
    let (api, mut fleet) = cluster(with_secrets).await;
    let keys = [key_at(&fleet, &fleet, A).await, key_at(&fleet, &fleet, B).await];
    // The second is still waiting for the pause between writes.
    fleet.signal(Signal::TERM);
    fleet.gateway.exited().await;
    assert!(!fleet.setup.path("state/certificates").exists());

    let second = another(&fleet, |_| {}).await;
    assert_eq!([key_at(&fleet, &second, A).await, key_at(&fleet, &second, B).await], keys);
    assert_eq!(api.count(REQUESTS), 2);
    drop(second);

    let mut damaged = api.list("secrets").remove(0);
    *damaged["data"].as_object_mut().unwrap().values_mut().next().unwrap() = "AAAA".into();
    api.put("secrets", damaged);
    let third = another(&fleet, |_| {}).await;
    third.logs(&["edgegate-certificates-0 is damaged"]).await;
    let now = [key_at(&fleet, &third, A).await, key_at(&fleet, &third, B).await];
    assert!((now[0] == keys[0]) != (now[1] == keys[1]));
    assert_eq!(api.count(REQUESTS), 3);
}

#[tokio::test]
async fn a_burst_of_certificates_shares_few_writes_and_emptied_secrets_are_filled_again() {
    let names: Vec<_> = (0..40).map(|number| format!("node-{number}")).collect();
    let (api, fleet) = cluster(|api, settings| {
        with_secrets(api, settings);
        for (host, name) in names.iter().enumerate() {
            api.put("nodes", edge_node(name, &format!("192.168.3.{}", host + 1)));
        }
    })
    .await;
    futures::future::join_all(names.iter().map(|name| key_at(&fleet, &fleet, Dial::Host(name)))).await;
    has_items(&api, 41).await;
    assert!(api.count("PATCH secrets") < 20);

    (0..2).for_each(|number| api.put("secrets", secret(number, &json!({}))));
    has_items(&api, 41).await;
    assert_eq!(api.count(REQUESTS), 41);
}

#[tokio::test]
async fn of_two_replicas_only_one_has_each_certificate_signed_anew() {
    let root = |name| json!({ "metadata": { "name": "kube-root-ca.crt" }, "data": { "ca.crt": TestCa::new(name).unwrap().identity.certificate } });
    let (api, fleet) = cluster(|api, settings| {
        with_secrets(api, settings);
        settings["cluster"] = json!({ "gatewayService": "edgegate", "advertiseAddress": "10.0.0.4" });
        let pods = ["10.0.0.3", "10.0.0.4"].map(|ip| json!({ "addresses": [ip], "nodeName": "hub" }));
        api.put("nodes", json!({ "metadata": { "name": "hub" }, "status": { "addresses": [] } }));
        api.put("endpointslices", json!({ "metadata": { "name": "pods" }, "addressType": "IPv4", "endpoints": pods }));
        api.put("configmaps", root("first"));
    })
    .await;
    let second = another(&fleet, |settings| settings["cluster"]["advertiseAddress"] = "10.0.0.3".into()).await;
    let before = key_at(&fleet, &fleet, B).await;
    second.metric_becomes("certificates_signed ", |signed| signed == 2).await;
    eventually("the holder", async || json!(api.list("nodes")).to_string().contains("10.0.0.4").then_some(())).await;
    let issued = async || [fleet.metric("issuances_total").await, second.metric("issuances_total").await];
    let [by_holder, by_first] = issued().await;

    api.put("configmaps", root("second"));
    for gateway in [&second, &fleet] {
        gateway.metric_becomes("reloads_total", |reloads| reloads == 2).await;
        gateway.metric_becomes("certificates_signed ", |signed| signed == 2).await;
    }
    // edge-a's falls to the replica with its tunnel, and edge-b's, which has none, to the first replica.
    assert_eq!(issued().await, [by_holder + 1, by_first + 1]);
    let after = key_at(&fleet, &fleet, B).await;
    assert!(after != before && after == key_at(&fleet, &second, B).await);
}

#[tokio::test]
async fn a_state_folder_is_copied_into_the_secrets() {
    let (api, Fleet { mut gateway, .. }) =
        cluster(|_, settings| settings["certificates"]["fleet"] = false.into()).await;
    let key = key_at(&gateway, &gateway, A).await;
    let folder = gateway.setup.path("state/certificates");
    let is_stored = |file: fs::DirEntry| file.path().extension().is_some();
    eventually("the file", async || fs::read_dir(&folder).unwrap().flatten().any(is_stored).then_some(())).await;
    with_secrets(&api, &mut gateway.setup.settings);
    let gateway = gateway.restart().await;
    has_items(&api, 1).await;
    assert_eq!(key_at(&gateway, &another(&gateway, |_| {}).await, A).await, key);
    assert_eq!(api.count(REQUESTS), 1);
}

#[tokio::test]
async fn with_secrets_that_are_missing_full_or_refused_the_gateway_serves_and_says_what_to_do() {
    let (api, fleet) = cluster(|_, settings| settings["certificates"] = json!({ "fleet": false, "secrets": 1 })).await;
    fleet.assert_exec_works().await;
    fleet.logs(&["edgegate-certificates-0 is missing", "helm upgrade"]).await;
    api.put("secrets", secret(0, &json!({ "other": BASE64_STANDARD.encode(vec![0; 999_900]) })));
    fleet.logs(&["are full", "state.secrets"]).await;
    assert_contains(&plain_get(fleet.health, "/signing").await, &["are full"]);
    assert_eq!(fleet.metric("certificates_unstored").await, 1);

    api.fail("PATCH secrets", &[403]);
    api.put("secrets", secret(0, &json!({})));
    fleet.logs(&["cannot write the Secret", "restore the rights"]).await;
    fleet.assert_exec_works().await;
    fleet.metric_becomes("certificates_unstored ", |unstored| unstored == 0).await;
    assert_contains(&plain_get(fleet.health, "/signing").await, &[r#""storeFault":null"#]);
}

#[tokio::test]
async fn the_signings_progress_is_shown() {
    let (_api, fleet) = cluster(|_, settings| {
        settings["certificates"]["fleet"] = false.into();
        settings["issuer"]["approve"] = "external".into();
    })
    .await;
    fleet.metric_becomes("certificates_waiting ", |waiting| waiting == 1).await;
    assert_contains(&plain_get(fleet.health, "/signing").await, &[r#""waiting":1"#]);
    let (_, printed) = crate::commands::run(&["nodes", "--admin", &fleet.admin.to_string()]);
    assert_contains(&printed, &["0 of 1 certificates are signed"]);
}
