//! Who gets through, and to what.

use std::io::ErrorKind::ConnectionReset;

use edgegate::internals::{Dial, Protocol, TestCa};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fixture::{A, Fleet, LOGS, assert_contains, send_client_hello};

#[tokio::test]
async fn strangers_never_reach_the_edge() {
    let fleet = Fleet::new().await;
    let get = async |identity| fleet.setup.caller(fleet.kubelet, identity).unwrap().get(A, LOGS).await;
    let node = fleet.setup.client_ca.client("system:node:edge-a").unwrap();
    let foreign = TestCa::new("other").unwrap().client("system:apiserver").unwrap();
    let signed_for_an_edge = fleet.setup.edge_ca.client("system:apiserver").unwrap();

    assert_eq!(get(None).await.unwrap().status, 401);
    assert_eq!(get(Some(&node)).await.unwrap().status, 403);
    for rejected in [&foreign, &signed_for_an_edge] {
        let page = get(Some(rejected)).await.unwrap();
        assert!(page.status == 401 && page.text.contains("no trusted CA signed it"), "{page:?}");
    }
    fleet.logs(&["CN=system:apiserver", "issuer CN=other", "no trusted CA"]).await;
    fleet.assert_nothing_reached_the_edge().await;
}

#[tokio::test]
async fn a_failed_lookup_is_explained_only_to_a_caller_who_may_reach_every_node() {
    let fleet = Fleet::new().await;
    let shared = Dial::Host("192.168.2.100");
    let page = fleet.caller().get(shared, "/metrics").await.unwrap();
    assert_eq!(page.status, 502);
    assert_contains(&page.text, &["edge-b, edge-c", "sharedAddressPorts"]);

    let stranger = fleet.setup.client_ca.client("someone").unwrap();
    let page = fleet.setup.caller(fleet.kubelet, Some(&stranger)).unwrap().get(shared, "/metrics").await.unwrap();
    assert!(page.status == 403 && !page.text.contains("edge-"), "{page:?}");
}

#[tokio::test]
async fn one_connection_is_routed_per_request() {
    let fleet = Fleet::new().await;
    let _edges = [fleet.gateway.edge("edge-b").await, fleet.gateway.edge("edge-c").await];
    let mut pooled = fleet.caller().connect(Dial::Host("192.168.2.100")).await.unwrap();
    for (node, status) in [("edge-c", 200), ("edge-b", 200), ("cloud-1", 404)] {
        let page = pooled
            .get("/stats/summary", &[("X-Forwarded-Uri", &format!("/api/v1/nodes/{node}/proxy/stats/summary"))])
            .await
            .unwrap();
        assert!(page.status == status && page.text.contains(node), "{page:?}");
    }
    let mut to_a = fleet.caller().connect(A).await.unwrap();
    assert_eq!(to_a.get("/pods", &[("X-Forwarded-Uri", "/api/v1/nodes/edge-b/proxy/pods")]).await.unwrap().status, 404);
}

#[tokio::test]
async fn dangerous_and_disguised_paths_are_refused() {
    let fleet = Fleet::new().await;
    for (path, status) in [
        ("/debug/pprof/", 403),
        ("/run/default/web/main?cmd=id", 403),
        ("/checkpoint/default/web/main", 403),
        ("/logs/", 403),
        ("/configz", 403),
        ("/metrics/../debug/pprof/", 404),
        ("/metrics/%2e%2e/pods", 404),
        ("/metrics%2f..%2fpods", 404),
        ("//debug/pprof/", 404),
        ("/exec/default/web/main?command=id", 400),
    ] {
        assert_eq!(fleet.get(path).await.status, status, "{path}");
    }
    fleet.assert_nothing_reached_the_edge().await;
}

#[tokio::test]
async fn node_logs_and_configz_can_be_enabled() {
    let fleet = Fleet::with(json!({ "edge": { "enableLogs": true, "enableConfigz": true } })).await;
    assert_eq!(fleet.get("/logs/pods/a%20b.log").await.text, "/logs/pods/a b.log of edge-a\n");
    assert_eq!(fleet.get("/configz").await.status, 200);
    assert_eq!(fleet.get("/logs/%2e%2e/debug/pprof").await.status, 404);
}

#[tokio::test]
async fn a_request_behind_a_refused_upgrade_never_reaches_edged() {
    let fleet = Fleet::new().await;
    let mut tls = fleet.caller().handshake(A).await.unwrap();
    let upgrade = "POST /exec/default/missing/main?command=id HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n";
    tls.write_all(format!("{upgrade}GET /pods HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    tls.read_to_string(&mut answer).await.unwrap();
    assert_contains(&answer, &["HTTP/1.1 404", "content-length: 28"]);
    assert!(answer.ends_with("pod \"missing\" does not exist"), "{answer}");
    fleet.streams_return_to_zero().await;
    assert_eq!(fleet.requests_at_edge(), 1);
}

#[tokio::test]
async fn credentials_reach_neither_the_edge_nor_the_logs() {
    let fleet = Fleet::with(json!({ "log": { "level": "debug" }, "audit": { "summaries": false } })).await;
    let headers = [("Authorization", "Bearer s3cret"), ("Cookie", "s3cret"), ("Accept", "text/plain")];
    assert_eq!(fleet.caller().connect(A).await.unwrap().get("/metrics", &headers).await.unwrap().status, 200);
    let at_edge = fleet.edge.0.observed.last_request.lock().to_string();
    assert!(at_edge.contains("text/plain"));
    fleet.audited(&[r#""route":"metrics""#]).await;
    fleet.gateway.edge("edge-b").await;
    fleet.logs(&["tunnel connected", "edge-b"]).await;
    assert!(![at_edge, fleet.read("gateway.log"), fleet.read("audit.log")].concat().contains("s3cret"));
}

fn client_hello(version: [u8; 2], cipher: [u8; 2]) -> Vec<u8> {
    let signature_algorithms = [0, 8, 0, 13, 0, 4, 0, 2, 4, 3];
    let hello = [&version[..], &[7; 32], &[0, 0, 2], &cipher, &[1, 0], &signature_algorithms].concat();
    let size = u8::try_from(hello.len()).unwrap();
    [&[22, 3, 1, 0, size + 4, 1, 0, 0, size][..], &hello].concat()
}

#[tokio::test]
async fn weak_tls_plain_http_and_garbage_are_refused_without_waiting() {
    // With this limit, only a refusal can end the connection in time.
    let fleet = Fleet::with(json!({ "limits": { "handshake": "1h" } })).await;
    let tls_1_1 = client_hello([3, 2], [0xc0, 0x09]);
    let only_3des = client_hello([3, 3], [0, 0x0a]);
    for opening in [&tls_1_1[..], &only_3des, b"GET / HTTP/1.1\r\n\r\n", &[0xff; 64], b"\r\n\r\nnot a PROXY header"] {
        for port in [fleet.kubelet, fleet.tunnel] {
            let mut socket = TcpStream::connect(port).await.unwrap();
            socket.write_all(opening).await.unwrap();
            let mut answer = Vec::new();
            socket.read_to_end(&mut answer).await.ok();
            assert!(matches!(answer[..], [] | [21, ..]), "only a TLS alert may come back: {answer:?}");
        }
    }
    fleet.assert_exec_works().await;
}

#[tokio::test]
async fn a_slow_handshake_or_head_and_a_huge_head_are_cut_off() {
    let fleet =
        Fleet::with(json!({ "limits": { "handshake": "2s", "requestHead": "2s", "requestHeadSize": "8KiB" } })).await;
    let mut silent = TcpStream::connect(fleet.kubelet).await.unwrap();
    let mut dawdling = fleet.caller().handshake(A).await.unwrap();
    dawdling.write_all(b"GET /healthz HTTP/1.1\r\n").await.unwrap();

    let mut connection = fleet.caller().connect(A).await.unwrap();
    assert_eq!(connection.get("/healthz", &[("Accept", &"x".repeat(20_000))]).await.unwrap().status, 431);
    let mut connection = fleet.caller().connect(A).await.unwrap();
    let page = connection.get("/healthz", &[("Accept", &"\"".repeat(5000))]).await.unwrap();
    assert!(page.status == 431 && page.text.contains("limits.requestHeadSize"), "it grows as it is encoded: {page:?}");

    assert!(silent.read_u8().await.is_err() && dawdling.read_u8().await.is_err());
    fleet.assert_nothing_reached_the_edge().await;
}

#[tokio::test]
async fn a_caller_that_ends_tls_before_any_request_gets_a_clean_end_too() {
    let fleet = Fleet::new().await;
    let mut tls = fleet.caller().handshake(A).await.unwrap();
    tls.shutdown().await.unwrap();
    assert_eq!(tls.read_to_end(&mut Vec::new()).await.unwrap(), 0);
}

/// After a FIN in answer, a relay's port would be taken for another minute.
#[tokio::test]
async fn a_caller_that_leaves_without_ending_tls_is_reset() {
    let fleet = Fleet::new().await;
    let mut sockets = Vec::new();
    for protocol in ["http/1.1", "h2"] {
        sockets.push(fleet.caller().offering(&[protocol]).handshake(A).await.unwrap().into_inner().0);
    }
    sockets.push(send_client_hello(fleet.kubelet).await);
    for mut socket in sockets {
        socket.shutdown().await.unwrap();
        assert_eq!(socket.read_to_end(&mut Vec::new()).await.map_err(|error| error.kind()), Err(ConnectionReset));
    }
}

#[tokio::test]
async fn callers_past_the_connection_limit_are_told_so() {
    let fleet = Fleet::with(json!({ "limits": { "connections": 1 } })).await;
    let _holder = fleet.exec(Protocol::Spdy, &["cat"]).await;
    let page = fleet.get("/healthz").await;
    assert!(page.status == 503 && page.text.contains("limits.connections"), "{page:?}");
}

#[tokio::test]
async fn a_known_callers_idle_connection_is_kept_for_the_idle_limit_and_no_longer() {
    let fleet = Fleet::with(json!({ "limits": { "requestHead": "1s", "idle": "1h" } })).await;
    let mut scraper = fleet.caller().connect(A).await.unwrap();
    scraper.get("/healthz", &[]).await.unwrap();
    // A connection that was opened later and never sent a request is closed first.
    assert!(fleet.caller().handshake(A).await.unwrap().read_u8().await.is_err());
    assert_eq!(scraper.get("/healthz", &[]).await.unwrap().status, 200);

    let fleet = Fleet::with(json!({ "limits": { "requestHead": "1s", "idle": "1s" } })).await;
    let mut scraper = fleet.caller().connect(A).await.unwrap();
    scraper.get("/healthz", &[]).await.unwrap();
    fleet.metric_becomes("connections ", |open| open == 0).await;
}
