//! Which certificate a connection gets.

use edgegate::internals::{Caller, Dial, Setup, TestCa};
use futures::future::join_all;
use serde_json::json;

use crate::fixture::{A, Fleet};
use crate::support::{Gateway, eventually};

async fn shown(gateway: &Gateway, dial: Dial<'_>) -> (String, Vec<String>) {
    let certificate = gateway.caller().connect(dial).await.unwrap().certificate;
    (certificate.subject, certificate.addresses.iter().map(ToString::to_string).collect())
}

fn relayed(destination: &str) -> Dial<'static> {
    Dial::Relayed(destination.parse().unwrap())
}

#[tokio::test]
async fn sni_or_a_destination_gets_that_nodes_certificate_alone() {
    let fleet = Fleet::new().await;
    for dial in [Dial::Host("EDGE-A"), relayed("192.168.1.100:10351"), relayed("[fd00::a]:10351")] {
        let (subject, names) = shown(&fleet, dial).await;
        assert_eq!(subject, "O=system:nodes, CN=system:node:edge-a");
        assert_eq!(names, ["192.168.1.100", "fd00::a", "edge-a"]);
    }
}

#[tokio::test]
async fn an_unknown_destination_gets_the_fleet_and_a_shared_address_only_itself() {
    let fleet = Fleet::new().await;
    let (subject, names) = shown(&fleet, Dial::Host("192.168.1.100")).await;
    assert_eq!(subject, "O=system:nodes, CN=system:node:edgegate:fleet");
    assert_eq!(names, ["192.168.1.100", "192.168.2.100", "fd00::a"]);
    assert_eq!(shown(&fleet, relayed("192.168.2.100:10351")).await.1, ["192.168.2.100"]);
}

#[tokio::test]
async fn a_burst_mints_once_and_a_client_hello_mints_nothing() {
    let fleet = Fleet::with(json!({ "certificates": { "fleet": false } })).await;
    let caller = fleet.caller();
    assert!(join_all((0..50).map(|_| caller.handshake(A))).await.iter().all(Result::is_ok));
    assert!(caller.handshake(Dial::Host("bank.example")).await.is_err());
    assert!(caller.handshake(relayed("10.9.9.9:10351")).await.is_err());
    assert_eq!(fleet.metric("issuances_total").await, 1);
    fleet.logs(&["certificates.fleet is off", "edgegate relay"]).await;
}

#[tokio::test]
async fn a_certificate_is_renewed_without_a_handshake() {
    let fleet = Fleet::with(json!({ "issuer": { "lifetime": "4s" } })).await;
    let first = fleet.caller().connect(A).await.unwrap().certificate;
    fleet.metric_becomes("issuances_total", |issued| issued >= 2).await;
    let renewed = eventually("a handshake", async || fleet.caller().connect(A).await.ok()).await.certificate;
    assert!(renewed.not_after > first.not_after && renewed.key_digest != first.key_digest);
}

#[tokio::test]
async fn a_reserved_name_is_never_minted_and_the_log_says_why() {
    let gateway =
        Gateway::start(Setup::new(&[("localhost.localdomain", &["192.168.1.100", "127.0.0.1"])]).unwrap()).await;
    assert_eq!(shown(&gateway, relayed("192.168.1.100:10351")).await.1, ["192.168.1.100"]);
    assert!(gateway.caller().handshake(Dial::Host("localhost.localdomain")).await.is_err());
    gateway.logs(&["localhost.localdomain is never minted", "belong to the cluster"]).await;
    gateway.logs(&["127.0.0.1 is never minted", "loopback"]).await;

    let _edge = gateway.edge("localhost.localdomain").await;
    assert_eq!(gateway.caller().get(Dial::Host("192.168.1.100"), "/healthz").await.unwrap().text, "ok");
}

#[tokio::test]
async fn a_failed_handshake_logs_the_certificate_the_reason_and_the_alert() {
    let fleet = Fleet::new().await;
    let suspicious = Caller::new(fleet.kubelet, &TestCa::new("other").unwrap().identity.certificate, None).unwrap();
    assert!(suspicious.handshake(A).await.is_err());
    fleet
        .logs(&[
            "UnknownCA",
            "CN=system:node:edge-a",
            "SANs 192.168.1.100",
            "issuer CN=server-ca",
            "expires",
            "SNI names",
        ])
        .await;
}

#[tokio::test]
async fn a_fleet_past_its_limit_points_to_the_relay() {
    let fleet = Fleet::with(json!({ "limits": { "fleetAddresses": 2 } })).await;
    assert_eq!(shown(&fleet, Dial::Host("192.168.1.100")).await.1.len(), 2);
    fleet.logs(&["only the first 2 edge addresses", "edgegate relay"]).await;
}
