//! What a peer outside the cloud can learn, and who may speak for another.

use std::net::Ipv4Addr;

use edgegate::internals::{Caller, Dial, ProxyHeader};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::fixture::{A, B, Fleet, assert_contains, cluster, edge_node};
use crate::support::eventually;

fn from(fleet: &Fleet, host: u8) -> Caller {
    let mut caller = fleet.caller();
    caller.source = Some(Ipv4Addr::new(127, 0, 0, host));
    caller
}

fn for_edge_a(source: &str) -> ProxyHeader {
    ProxyHeader::between(format!("{source}:1").parse().unwrap(), "192.168.1.100:10351".parse().unwrap())
}

/// Whether the caller is shown a certificate that verifies for edge-a's address.
async fn sees_edge_a(caller: Caller) -> bool {
    caller.handshake(Dial::Host("192.168.1.100")).await.is_ok()
}

fn cloud_node(address: &str) -> Value {
    json!({
        "metadata": { "name": "cloud" },
        "spec": { "podCIDRs": ["127.0.0.16/30"] },
        "status": { "addresses": [{ "type": "InternalIP", "address": address }] },
    })
}

fn pod_at(node: &str, address: &str) -> Value {
    json!({ "metadata": { "name": node, "namespace": "ns" }, "spec": { "nodeName": node, "containers": [] }, "status": { "podIP": address } })
}

#[tokio::test]
async fn an_outsider_gets_the_same_certificate_for_any_name_and_has_none_signed() {
    let fleet = Fleet::new().await;
    let outsider = from(&fleet, 2).trusting_anyone().unwrap();
    for dial in [A, B, Dial::Host("no-such-node"), Dial::Host("192.168.1.100")] {
        let names = outsider.connect(dial).await.unwrap().certificate.addresses;
        assert_eq!(names.iter().map(ToString::to_string).collect::<Vec<_>>(), ["outsider.edgegate.invalid", "0.0.0.0"]);
    }
    assert_eq!(fleet.metric("issuances_total").await, 0);
    assert_eq!(outsider.get(A, "/healthz").await.unwrap().text, "ok", "its rights are still its own");

    assert!(from(&fleet, 2).handshake(A).await.is_err());
    fleet.logs(&["127.0.0.2", "clients.addressRanges"]).await;
    fleet.caller().handshake(A).await.unwrap();
    assert_eq!(fleet.metric("issuances_total").await, 1);
}

#[tokio::test]
async fn the_api_server_cloud_nodes_their_pods_and_listed_ranges_see_nodes_and_only_hosts_may_relay() {
    let (_api, fleet) = cluster(|api, settings| {
        settings["clients"]["addressRanges"] = json!(["127.0.0.5"]);
        settings["clients"]["relayRanges"] = json!(["127.0.0.6"]);
        let slice = json!({ "metadata": { "name": "kubernetes" }, "addressType": "IPv4", "endpoints": [{ "addresses": ["127.0.0.3"] }] });
        api.put("endpointslices", slice);
        api.put("nodes", cloud_node("127.0.0.4"));
        api.put("pods", pod_at("cloud", "127.0.0.7"));
        api.put("pods", pod_at("edge-a", "127.0.0.8"));
    })
    .await;
    for (host, sees, relays) in [
        (2, false, false),
        (3, true, true),
        (4, true, true),
        (5, true, false),
        (6, true, true),
        (7, true, false),
        (8, false, false),
        (17, true, false),
    ] {
        let relayed = from(&fleet, host).behind(&for_edge_a("127.0.0.3")).unwrap();
        assert_eq!([sees_edge_a(from(&fleet, host)).await, sees_edge_a(relayed).await], [sees, relays], "{host}");
    }
    fleet.logs(&["127.0.0.2 sent a PROXY header", "clients.relayRanges"]).await;
}

#[tokio::test]
async fn an_outsider_gains_nothing_by_arriving_through_a_relay_and_a_masqueraded_pod_is_no_second_relay() {
    let (_api, fleet) = cluster(|api, settings| {
        api.put("nodes", cloud_node("127.0.0.4"));
        settings["clients"]["relayRanges"] = json!(["127.0.0.6"]);
    })
    .await;
    let second = ProxyHeader { is_from_own_host: true, ..for_edge_a("127.0.0.4") };
    for (source, sees, relays) in [("127.0.0.6", true, true), ("127.0.0.4", true, false), ("203.0.113.9", false, false)]
    {
        let relayed = from(&fleet, 4).behind(&for_edge_a(source)).unwrap();
        let twice = relayed.clone().behind(&second).unwrap();
        assert_eq!([sees_edge_a(relayed).await, sees_edge_a(twice).await], [sees, relays], "{source}");
    }
}

#[tokio::test]
async fn a_relay_at_an_unlisted_address_needs_a_token_with_the_audience_and_the_right_and_no_edges_pod() {
    let (_api, fleet) = cluster(|api, _| {
        api.grant("system:serviceaccount:ns:relay create relay *");
        api.put("nodes", cloud_node("127.0.0.4"));
        api.put("pods", pod_at("cloud", "127.0.0.7"));
        api.put("pods", pod_at("edge-a", "127.0.0.8"));
    })
    .await;
    for (host, token, is_relay) in [
        (2, "token-of-system:serviceaccount:ns:relay", false),
        (2, "edgegate-relay:tenant", false),
        (2, "edgegate-relay:system:serviceaccount:ns:relay of pod edge-a", false),
        (2, "edgegate-relay:system:serviceaccount:ns:relay of pod deleted", false),
        (2, "edgegate-relay:system:serviceaccount:ns:relay of pod cloud", true),
        (3, "edgegate-relay:system:serviceaccount:ns:relay", true),
    ] {
        let header = ProxyHeader { token: Some(token.into()), is_from_own_host: true, ..for_edge_a("10.0.0.1") };
        assert_eq!(sees_edge_a(from(&fleet, host).behind(&header).unwrap()).await, is_relay, "{token}");
    }
}

#[tokio::test]
async fn an_edge_that_erases_its_label_and_every_trace_is_told_so_and_becomes_no_cloud_node() {
    let twin = |labels: Value, version: &str| {
        let mut node = edge_node("edge-b", "192.168.1.100");
        node["metadata"]["labels"] = labels;
        node["status"]["nodeInfo"]["kubeletVersion"] = version.into();
        node["status"]["addresses"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "type": "InternalIP", "address": "127.0.0.2" }));
        node
    };
    let honest = twin(json!({ "node-role.kubernetes.io/edge": "" }), "v1.32.6-kubeedge-v1.23.1");
    let (api, fleet) = cluster(|api, _| api.put("nodes", honest)).await;
    let _edge = fleet.gateway.edge("edge-b").await;
    api.put("nodes", twin(json!({}), "v1.32.6"));
    fleet.logs(&["tunnel lost", "edge-b", "lacks the label"]).await;
    let to_a = Dial::Relayed("192.168.1.100:10351".parse().unwrap());
    assert_eq!(fleet.caller().get(to_a, "/healthz").await.unwrap().text, "ok");
    assert!(!sees_edge_a(from(&fleet, 2)).await);
}

#[tokio::test]
async fn the_log_names_a_proxy_in_front_of_either_port_and_so_does_an_offline_nodes_error() {
    let fleet = Fleet::new().await;
    TcpStream::connect(fleet.tunnel).await.unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    fleet.logs(&["tunnel handshake failed", "sends plain HTTP"]).await;
    let after_a_scanner = fleet.caller().get(B, "/pods").await.unwrap().text;
    assert!(after_a_scanner.contains("has no tunnel") && !after_a_scanner.contains("proxy"), "{after_a_scanner}");

    for (opening, words) in [
        ("GET / HTTP/1.1\r\n\r\n", "sends plain HTTP"),
        ("CONNECT a:1 HTTP/1.1\r\n\r\n", "as its HTTPS_PROXY"),
        ("PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n", "Turn the PROXY protocol off"),
    ] {
        for (port, failure) in [(fleet.kubelet, "TLS handshake failed"), (fleet.tunnel, "tunnel handshake failed")] {
            TcpStream::connect(port).await.unwrap().write_all(opening.as_bytes()).await.unwrap();
            fleet.logs(&[failure, words]).await;
        }
    }
    let mut ended =
        fleet.setup.caller(fleet.tunnel, None).unwrap().trusting_anyone().unwrap().connect(B).await.unwrap();
    let greeting = [("Sec-WebSocket-Key", "k"), ("SessionHostNameOverride", "edge-b"), ("X-Forwarded-For", "10.0.0.1")];
    ended.get("/v1/kubeedge/connect", &greeting).await.unwrap_err();
    let names_it = async || fleet.caller().get(B, "/pods").await.unwrap().text.contains("ends TLS").then_some(());
    eventually("the node's error to name the proxy", names_it).await;

    let page = fleet.anonymous().connect(A).await.unwrap().get("/pods", &[("Via", "1.1 nginx")]).await.unwrap();
    assert_contains(&page.text, &["give a valid client certificate", "ends TLS"]);
}
