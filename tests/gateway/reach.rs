//! Reaching nodes' other ports and their pods, and all that must stay out of reach.

use std::io::ErrorKind;

use edgegate::internals::{Dial, Page, Protocol, ProxyHeader};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{A, Fleet, assert_contains, cluster, edge_node};
use crate::support::api_server::ApiServer;
use crate::support::kubelet::commands::sequence;

const AS_RELAY: [(&str, &str); 3] =
    [("Authorization", "Bearer token-of-relay"), ("Connection", "Upgrade"), ("Upgrade", "edgegate-relay/1")];

fn pod(name: &str, node: &str, label: &str) -> Value {
    let ports =
        json!([{ "containerPort": 8080 }, { "containerPort": 10350 }, { "containerPort": 53, "protocol": "UDP" }]);
    json!({
        "metadata": { "name": name, "namespace": "ns", "uid": "uid-1", "labels": { "edgegate/reach": label } },
        "spec": { "nodeName": node, "hostNetwork": true, "containers": [{ "name": "main", "ports": ports }] },
    })
}

/// Nothing listens on port 9103.
async fn reaching(limits: Value) -> (ApiServer, Fleet) {
    let (api, fleet) = cluster(|api, settings| {
        settings["reach"] = json!({ "nodePorts": [9100, 9101, 9102, 9103], "pods": true });
        settings["limits"] = limits;
        settings["audit"]["summaries"] = false.into();
        for name in ["web", "echo", "late", "paused", "flooding", "closed", "too-old"] {
            api.put("pods", pod(name, "edge-a", "true"));
        }
        api.put("pods", pod("plain", "edge-a", "false"));
        api.put("pods", pod("elsewhere", "edge-b", "true"));
        api.grant("scraper get reach *");
        api.grant("relay create reach *");
    })
    .await;
    let is_listed = async || (get(&fleet, "/reach/pods/ns/plain/8080/").await.status != 503).then_some(());
    crate::support::eventually("the pods", is_listed).await;
    (api, fleet)
}

async fn get(fleet: &Fleet, path: &str) -> Page {
    let mut connection = fleet.anonymous().connect(A).await.unwrap();
    connection.get(path, &[("Authorization", "Bearer token-of-scraper"), ("Cookie", "secret")]).await.unwrap()
}

async fn relayed(fleet: &Fleet, target: &str) -> Result<TokioIo<Upgraded>, Page> {
    relayed_from(fleet, 1, target).await
}

async fn relayed_from(fleet: &Fleet, host: u8, target: &str) -> Result<TokioIo<Upgraded>, Page> {
    let header = ProxyHeader::between(([10, 0, 0, host], 1).into(), ([0; 4], 0).into());
    let relay = fleet.anonymous().behind(&ProxyHeader { is_from_own_host: true, ..header }).unwrap();
    let mut connection = relay.connect(A).await.unwrap();
    let response = connection.send("POST", &format!("/relay/{target}"), &AS_RELAY).await.unwrap();
    match response.status().as_u16() {
        101 => Ok(TokioIo::new(hyper::upgrade::on(response).await.unwrap())),
        _ => Err(Page::read(response).await.unwrap()),
    }
}

/// Sends `request`, and reads to a clean end.
async fn talk(fleet: &Fleet, target: &str, request: &str) -> Result<String, ErrorKind> {
    let mut pipe = relayed(fleet, target).await.unwrap();
    let mut answer = String::new();
    pipe.write_all(request.as_bytes()).await.unwrap();
    pipe.read_to_string(&mut answer).await.map(|_| answer).map_err(|error| error.kind())
}

fn last_request(fleet: &Fleet) -> Value {
    fleet.edge.0.observed.last_request.lock().clone()
}

#[tokio::test]
async fn reach_is_off_by_default() {
    let fleet = Fleet::new().await;
    for (path, setting) in
        [("/reach/ports/9100/metrics", "reach.nodePorts"), ("/reach/pods/ns/web/8080/", "reach.pods")]
    {
        let page = fleet.get(path).await;
        assert!(page.status == 403 && page.text.contains(setting), "{page:?}");
    }
    fleet.assert_nothing_reached_the_edge().await;
}

#[tokio::test]
async fn a_node_port_is_dialled_at_the_nodes_own_address_without_the_callers_credentials() {
    let (api, fleet) = reaching(Value::Null).await;
    let page = get(&fleet, "/reach/ports/9100/a%2Fb/metrics?collect[]=cpu").await;
    assert!(page.text.contains("node=\"edge-a\"") && !page.headers.contains_key("set-cookie"), "{page:?}");
    let request = last_request(&fleet);
    assert_eq!(request["header"], json!({ "Connection": ["close"] }));
    let url = ["Host", "RawPath", "RawQuery"].map(|key| request["url"][key].clone());
    assert_eq!(url, ["192.168.1.100:9100", "/a%2Fb/metrics", "collect[]=cpu"]);
    fleet.audited(&[r#""user":"scraper""#, r#""port":9100"#, r#""route":"reachPort""#, "complete"]).await;

    let mut node = edge_node("edge-a", "127.0.0.1");
    node["status"]["addresses"]
        .as_array_mut()
        .unwrap()
        .insert(0, json!({ "type": "ExternalIP", "address": "203.0.113.9" }));
    api.put("nodes", node);
    let is_refused =
        async || get(&fleet, "/reach/ports/9100/").await.text.contains("no usable InternalIP").then_some(());
    crate::support::eventually("a refusal", is_refused).await;
}

#[tokio::test]
async fn a_pod_port_answers_and_its_pod_tells_apart_two_sites_on_one_address() {
    let (api, fleet) = reaching(Value::Null).await;
    assert_eq!(get(&fleet, "/reach/pods/ns/web/8080/").await.text, "page from edge-a\n");
    assert_eq!(last_request(&fleet)["url"]["Path"], "/portForward/ns/web/uid-1");

    api.put("nodes", edge_node("edge-b", "192.168.1.100"));
    let _edge = fleet.gateway.edge("edge-b").await;
    let shared = async |path| {
        fleet.caller().get(Dial::Relayed("192.168.1.100:10351".parse().unwrap()), path).await.unwrap().text
    };
    let is_shared = async || shared("/reach/ports/9100/").await.contains("(edge-a, edge-b)").then_some(());
    crate::support::eventually("a refusal with both names", is_shared).await;
    assert_eq!(shared("/reach/pods/ns/elsewhere/8080/").await, "page from edge-b\n");
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn nothing_else_on_the_edge_can_be_reached() {
    let (_api, fleet) = reaching(Value::Null).await;
    for (target, reason) in [
        ("ports/22", "not listed in reach.nodePorts"),
        ("ports/10350", "edged's own"),
        ("pods/ns/web/10350", "edged's own"),
        ("pods/ns/web/8081", "does not declare"),
        ("pods/ns/web/53", "does not declare"),
        ("pods/ns/plain/8080", "edgegate/reach=true"),
        ("pods/ns/elsewhere/8080", "runs on node edge-a"),
        ("pods/ns/absent/8080", "runs on node edge-a"),
    ] {
        for page in [get(&fleet, &format!("/reach/{target}/")).await, relayed(&fleet, target).await.unwrap_err()] {
            assert!(page.status == 403 && page.text.contains(reason), "{target}: {page:?}");
        }
    }
    fleet.assert_nothing_reached_the_edge().await;
    // Lines are written in order, so the refusals are all there once that of the health check above is.
    fleet.audited(&[r#""decision":"allow""#, "healthz"]).await;
    assert_eq!(fleet.read("audit.log").matches(r#""decision":"allow""#).count(), 1);
}

#[tokio::test]
async fn the_rights_to_reach_give_no_exec_and_no_other_right_gives_the_relays() {
    let (api, fleet) = reaching(Value::Null).await;
    api.grant("monitor get metrics *");
    for (user, method, path, status) in [
        ("scraper", "POST", "/exec/ns/web/main", 403),
        ("relay", "POST", "/exec/ns/web/main", 403),
        ("relay", "POST", "/portForward/ns/web", 403),
        ("scraper", "GET", "/relay/ports/9100", 403),
        ("monitor", "GET", "/reach/ports/9100/", 403),
        ("scraper", "POST", "/reach/ports/9100/", 405),
    ] {
        let mut connection = fleet.anonymous().connect(A).await.unwrap();
        let token = format!("Bearer token-of-{user}");
        let headers = [("Authorization", token.as_str()), AS_RELAY[1], AS_RELAY[2]];
        assert_eq!(connection.send(method, path, &headers).await.unwrap().status(), status, "{user} {path}");
    }
    // Through the node proxy without a relay, nothing says which node the user was authorized for.
    api.grant("system:apiserver create reach *");
    for path in ["/relay/pods/ns/web/8080", "/reach/pods/ns/web/8080/"] {
        let mut connection = fleet.caller().connect(Dial::Host("192.168.2.100")).await.unwrap();
        assert_eq!(connection.send("GET", path, &AS_RELAY[1..]).await.unwrap().status(), 404);
    }
    fleet.assert_nothing_reached_the_edge().await;
}

#[tokio::test]
async fn a_port_that_fails_gives_its_reason_and_a_slow_one_is_waited_for() {
    let (_api, fleet) = reaching(json!({ "firstByte": "10m" })).await;
    for (target, reason) in [
        ("ports/9103", "port 9103: it is closed"),
        ("ports/9102", "Only plain HTTP"),
        ("pods/ns/closed/8080", "the port is closed"),
        ("pods/ns/too-old/8080", "too old for port-forward"),
    ] {
        let page = get(&fleet, &format!("/reach/{target}/")).await;
        assert!(page.status == 502 && page.text.contains(reason), "{target}: {page:?}");
    }
    assert_eq!(get(&fleet, "/reach/ports/9101/").await.status, 200);
    let answer = talk(&fleet, "pods/ns/closed/8080", "GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert_contains(&answer, &["502 Bad Gateway", "port 8080 of pod ns/closed: the port is closed"]);
    assert_eq!(talk(&fleet, "pods/ns/closed/8080", "\x16\x03\x01").await, Err(ErrorKind::UnexpectedEof));
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn a_relayed_node_port_passes_the_callers_own_headers_and_only_reads() {
    let (_api, fleet) = reaching(Value::Null).await;
    let request =
        "GET /metrics HTTP/1.1\r\nHost: x\r\nauthorization: Basic own\r\nConnection: close, x-hop\r\nX-Hop: 1\r\n\r\n";
    assert_contains(
        &talk(&fleet, "ports/9100", request).await.unwrap(),
        &["200 OK", "set-cookie: a=b", "node_exporter"],
    );
    assert_eq!(last_request(&fleet)["header"], json!({ "Authorization": ["Basic own"], "Connection": ["close"] }));
    for refused in [
        "POST / HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.1\r\nContent-Length: 1\r\n\r\nx",
        "GET / HTTP/1.1\r\nUpgrade: a\r\n\r\n",
    ] {
        assert_contains(&talk(&fleet, "ports/9100", refused).await.unwrap(), &["405", "only GET and HEAD"]);
    }
    let long = format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(40 << 10));
    assert_contains(&talk(&fleet, "ports/9100", &long).await.unwrap(), &["HTTP/1.1 431"]);
    assert_eq!(fleet.requests_at_edge(), 1);
    fleet.audited(&[r#""user":"relay""#, r#""route":"reachPort""#, r#""status":200"#]).await;
}

#[tokio::test]
async fn a_pod_pipe_carries_any_bytes_and_a_half_close_loses_no_answer() {
    let (_api, fleet) = reaching(Value::Null).await;
    let many = sequence(1..=1_000_000);
    for (pod, sent, expected) in [("echo", many.as_str(), many.as_str()), ("late", "go", "1\n2\n3\n")] {
        let (mut reader, mut writer) = tokio::io::split(relayed(&fleet, &format!("pods/ns/{pod}/8080")).await.unwrap());
        let mut received = String::new();
        let sending = async {
            writer.write_all(sent.as_bytes()).await?;
            writer.shutdown().await
        };
        tokio::try_join!(reader.read_to_string(&mut received), sending).unwrap();
        assert!(received == expected, "{pod}: {} bytes", received.len());
    }
    fleet.streams_return_to_zero().await;
}

#[tokio::test]
async fn an_answer_that_the_runtime_ends_after_a_half_close_never_looks_complete() {
    let (_api, fleet) = reaching(Value::Null).await;
    let mut pipe = relayed(&fleet, "pods/ns/paused/8080").await.unwrap();
    let mut received = Vec::new();
    pipe.write_all(b"go").await.unwrap();
    pipe.shutdown().await.unwrap();
    assert!(pipe.read_to_end(&mut received).await.is_err());
    assert_eq!(received, b"half");
    fleet.audited(&[r#""ending":"cancelled""#, "half-close"]).await;
}

#[tokio::test]
async fn an_edge_cannot_pile_up_data_before_it_accepts_the_connection() {
    let (_api, fleet) = reaching(Value::Null).await;
    let page = get(&fleet, "/reach/pods/ns/flooding/8080/").await;
    assert_contains(&page.text, &["data before it had accepted"]);
}

#[tokio::test]
async fn a_node_that_reports_a_cloud_address_is_not_told_to_dial_it() {
    let (api, fleet) = reaching(Value::Null).await;
    api.put("services", json!({ "metadata": { "name": "db" }, "spec": { "clusterIPs": ["192.168.1.100"] } }));
    fleet.logs(&["192.168.1.100 is never minted"]).await;
    assert_contains(&get(&fleet, "/reach/ports/9100/metrics").await.text, &["no usable InternalIP"]);
    fleet.assert_nothing_reached_the_edge().await;
}

#[tokio::test]
async fn a_pipe_is_cut_visibly_when_its_pod_loses_the_label() {
    let (api, fleet) = reaching(Value::Null).await;
    let mut pipe = relayed(&fleet, "pods/ns/echo/8080").await.unwrap();
    pipe.write_all(b"x").await.unwrap();
    pipe.read_u8().await.unwrap();
    api.put("pods", pod("echo", "edge-a", "false"));
    assert!(pipe.read_to_end(&mut Vec::new()).await.is_err());
    fleet.audited(&[r#""route":"relayedPod""#, r#""ending":"cut""#, "edgegate/reach=true"]).await;
}

#[tokio::test]
async fn anonymous_connections_take_no_place_from_the_kubelet_and_leave_some_to_another_source() {
    let limits = json!({ "connections": 4, "streamsPerNode": 1, "reachConnections": 32, "reachStreamsPerNode": 16 });
    let (_api, fleet) = reaching(limits).await;
    let mut held = Vec::new();
    for (target, limit, total) in
        [("pods/ns/echo/8080", "limits.reachStreamsPerNode", 12), ("ports/9100", "limits.reachConnections", 24)]
    {
        while held.len() < total {
            held.push(crate::support::eventually("a place", async || relayed(&fleet, target).await.ok()).await);
        }
        assert_contains(&relayed(&fleet, target).await.unwrap_err().text, &[limit]);
    }
    held.push(relayed_from(&fleet, 2, "pods/ns/echo/8080").await.unwrap());
    assert_eq!(fleet.exec(Protocol::Spdy, &["echo"]).await.finish().await.unwrap().exit, Ok(0));
    drop(held);
    fleet.metric_becomes("reach_connections ", |open| open == 0).await;
}

#[tokio::test]
async fn another_port_of_a_node_never_gets_the_kubelets_answers() {
    let fleet = Fleet::new().await;
    for (port, status) in [(9100, 421), (443, 421), (10250, 200), (10351, 200)] {
        let destination = format!("192.168.1.100:{port}");
        let relayed = fleet.caller().get(Dial::Relayed(destination.parse().unwrap()), "/metrics").await.unwrap();
        let mut connection = fleet.caller().connect(A).await.unwrap();
        let uri = format!("/api/v1/nodes/https:edge-a:{port}/proxy/metrics");
        let proxied = connection.get("/metrics", &[("X-Forwarded-Uri", &uri)]).await.unwrap();
        // After a DNAT on another host, only `Host` has the port.
        let mut tls = fleet.caller().handshake(A).await.unwrap();
        let mut text = String::new();
        tls.write_all(format!("GET /healthz HTTP/1.1\r\nHost: {destination}\r\nConnection: close\r\n\r\n").as_bytes())
            .await
            .unwrap();
        tls.read_to_string(&mut text).await.unwrap();
        assert_eq!(
            [relayed.status.as_u16(), proxied.status.as_u16(), text[9..12].parse().unwrap()],
            [status; 3],
            "{port}"
        );
    }
}
