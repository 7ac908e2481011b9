//! Every name that Kubernetes takes for a Node, in every way that a node is found.

use edgegate::internals::{Dial, Protocol, ProxyHeader};
use serde_json::json;

use crate::fixture::{LOGS, cluster, edge_node};
use crate::support::eventually;

/// Names at the edges of what is valid, and generated ones of digits, letters, dashes and dots.
fn names() -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(19);
    let mut label = |longest| {
        let middle: String =
            (0..random.usize(..longest)).map(|_| random.choice(['0', '1', '9', 'x', '-']).unwrap()).collect();
        format!("{}{middle}{}", random.digit(12), random.digit(12))
    };
    let generated: Vec<_> =
        (0..12).map(|count| (0..=count % 4).map(|_| label(count * 5 + 1)).collect::<Vec<_>>().join(".")).collect();
    let odd = ["0", "123", "a.1", "10.1.2.3", "010.1.2.3", "1.2.3.4.5", "xn--a", "localhost", "kubernetes", "a.svc.b"];
    odd.map(String::from).into_iter().chain(["a".repeat(64), "b".repeat(253)]).chain(generated).collect()
}

#[tokio::test]
async fn every_valid_name_works_with_either_kind_of_address() {
    let (api, fleet) = cluster(|api, settings| {
        settings["reach"] = json!({ "nodePorts": [9100] });
        api.grant("system:apiserver create reach *");
    })
    .await;
    for (name, number) in names().into_iter().zip(1..) {
        let address = if number % 2 == 0 { format!("192.168.9.{number}") } else { format!("fd09::{number}") };
        api.put("nodes", edge_node(&name, &address));
        let _edge = fleet.gateway.edge(&name).await;
        let destination = (address.parse::<std::net::IpAddr>().unwrap(), 10351).into();
        let connect = async || fleet.caller().connect(Dial::Relayed(destination)).await.unwrap();

        assert_eq!(connect().await.certificate.common_name, Some(format!("system:node:{name}")));
        assert_eq!(connect().await.get(LOGS, &[]).await.unwrap().text, format!("hello from {name}\n"));
        let exec = connect().await.exec(Protocol::WebSocket, "web", &["hostname"]).await.unwrap();
        assert_eq!(exec.finish().await.unwrap().stdout, format!("{name}\n").as_bytes());
        let uri = format!("/api/v1/nodes/{name}/proxy/stats/summary");
        assert_eq!(connect().await.get("/stats/summary", &[("X-Forwarded-Uri", &uri)]).await.unwrap().status, 200);
        assert_eq!(connect().await.get("/reach/ports/9100/", &[]).await.unwrap().status, 200, "{name}");

        // As the relay asks for reach.
        let header = ProxyHeader { node: name.parse().ok(), is_from_own_host: true, ..ProxyHeader::default() };
        let mut relay = fleet.caller().behind(&header).unwrap().connect(Dial::Host(&address)).await.unwrap();
        let upgrade = [("Connection", "Upgrade"), ("Upgrade", "edgegate-relay/1")];
        assert_eq!(relay.send("POST", "/relay/ports/9100", &upgrade).await.unwrap().status(), 101, "{name}");

        let has_port = |node: &serde_json::Value| {
            node["metadata"]["name"] == *name && node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"] == 10351
        };
        eventually("the node's port", async || api.list("nodes").into_iter().find(has_port)).await;
    }
}
