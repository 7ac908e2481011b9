//! Reviews, certificate requests and Node writes, against an API server that also fails.

use base64::prelude::{BASE64_STANDARD, Engine};
use edgegate::internals::{Dial, Page, Setup, TestCa};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{A, B, Fleet, assert_contains, cluster, edge_node, join_cluster};
use crate::support::{Gateway, eventually};

async fn scrape(fleet: &Fleet, user: &str) -> Page {
    scrape_at(fleet, A, user).await
}

async fn scrape_at(fleet: &Fleet, node: Dial<'_>, user: &str) -> Page {
    let mut connection = fleet.anonymous().connect(node).await.unwrap();
    connection.get("/metrics", &[("Authorization", &format!("Bearer token-of-{user}"))]).await.unwrap()
}

#[tokio::test]
async fn a_review_is_tried_again_after_a_429_or_a_500_and_then_cached() {
    let (api, fleet) = cluster(|api, _| api.grant("scraper get metrics edge-a")).await;
    api.fail("POST tokenreviews", &[429, 500]);
    api.fail("POST subjectaccessreviews", &[503]);
    for _ in 0..3 {
        assert_eq!(scrape(&fleet, "scraper").await.status, 200);
    }
    assert_eq!([api.count("POST tokenreviews"), api.count("POST subjectaccessreviews")], [3, 2]);
    assert_eq!(scrape(&fleet, "stranger").await.status, 403);
}

#[tokio::test]
async fn a_right_to_all_nodes_takes_one_review_and_a_right_to_one_reaches_no_other() {
    for (review_each_node, reviews) in [(false, 1), (true, 2)] {
        let (api, fleet) = cluster(|api, settings| {
            settings["clients"]["reviewEachNode"] = review_each_node.into();
            api.grant("everywhere get metrics *");
            api.grant("local get metrics edge-a");
        })
        .await;
        let _edge = fleet.gateway.edge("edge-b").await;
        let statuses = async |user| [scrape_at(&fleet, A, user).await.status, scrape_at(&fleet, B, user).await.status];
        assert_eq!(statuses("everywhere").await, [200, 200]);
        assert_eq!(api.count("POST subjectaccessreviews"), reviews);
        assert_eq!(statuses("local").await, [200, 403]);
    }
}

#[tokio::test]
async fn a_denial_of_one_node_holds_and_an_authorizers_error_is_no_denial() {
    let (api, fleet) = cluster(|api, _| api.grant("scraper get metrics *")).await;
    api.overrule("edge-a", json!({ "allowed": false, "evaluationError": "the webhook is down" }));
    let page = scrape(&fleet, "scraper").await;
    assert!(page.status == 500 && page.text.contains("the webhook is down"), "{page:?}");
    api.overrule("edge-a", json!({ "allowed": false, "denied": true }));
    assert_eq!(scrape(&fleet, "scraper").await.status, 403);
}

#[tokio::test]
async fn a_watch_or_a_list_that_goes_silent_is_made_again() {
    let mut setup = Setup::new(&[]).unwrap();
    let silent_list = join_cluster(&mut setup).await;
    silent_list.fall_silent("GET nodes");
    let (listing, (api, watching)) = tokio::join!(Gateway::start(setup), cluster(|_, _| {}));
    watching.assert_exec_works().await;
    eventually("the watch", async || (api.count("GET nodes") >= 2).then_some(())).await;
    api.fall_silent("nothing");
    api.put("nodes", edge_node("edge-c", "192.168.3.100"));
    watching.metric_becomes("nodes ", |nodes| nodes == 3).await;
    listing.logs(&["the directory has 2 edge nodes"]).await;
}

#[tokio::test]
async fn an_edge_on_the_gateways_host_is_served_and_one_on_the_api_servers_gets_the_remedy() {
    let (api, fleet) = cluster(|api, _| {
        let record = json!({ "ipTunnelPort": { "192.168.1.100": 10351 }, "port": { "10351": true } }).to_string();
        api.put(
            "configmaps",
            json!({ "metadata": { "name": "tunnelport", "annotations": { "tunnelportrecord.kubeedge.io": record } } }),
        );
        let endpoints = json!([{ "addresses": ["192.168.2.100"] }]);
        api.put(
            "endpointslices",
            json!({ "metadata": { "name": "kubernetes" }, "addressType": "IPv4", "endpoints": endpoints }),
        );
    })
    .await;
    assert_eq!(fleet.caller().get(Dial::Host("192.168.1.100"), "/healthz").await.unwrap().text, "ok");
    let event = eventually("an Event", async || api.list("events").pop()).await;
    assert_contains(&event.to_string(), &["edge-b", "the API server", "second address", "nodeIP"]);

    // Whoever dials the gateway's own port there means the node that it names.
    api.put("nodes", edge_node("edge-c", "192.168.3.100"));
    let _edge = fleet.gateway.edge("edge-c").await;
    let mut tls = fleet.caller().handshake(Dial::Host("edge-c")).await.unwrap();
    let host = format!("192.168.1.100:{}", fleet.kubelet.port());
    tls.write_all(format!("GET /stats/summary HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut answer = String::new();
    tls.read_to_string(&mut answer).await.unwrap();
    assert_contains(&answer, &["200 OK", "edge-c"]);
}

#[tokio::test]
async fn a_review_that_keeps_failing_allows_nothing_and_is_not_remembered() {
    let (api, fleet) = cluster(|api, _| api.grant("scraper get metrics *")).await;
    api.fail("POST subjectaccessreviews", &[500; 5]);
    let page = scrape(&fleet, "scraper").await;
    assert_eq!(page.status, 500);
    fleet.assert_nothing_reached_the_edge().await;
    assert_contains(&page.text, &["cannot create a SubjectAccessReview"]);
    assert_eq!(scrape(&fleet, "scraper").await.status, 200);
}

#[tokio::test]
async fn a_token_counts_beside_a_rejected_certificate_and_not_beside_a_valid_one() {
    let (_api, fleet) = cluster(|api, _| api.grant("scraper get metrics *")).await;
    for (ca, status) in [(&TestCa::new("other").unwrap(), 200), (&fleet.setup.client_ca, 403)] {
        let caller = fleet.setup.caller(fleet.kubelet, Some(&ca.client("someone").unwrap())).unwrap();
        let token = [("Authorization", "Bearer token-of-scraper")];
        assert_eq!(caller.connect(A).await.unwrap().get("/metrics", &token).await.unwrap().status, status);
    }
}

#[tokio::test]
async fn a_certificate_request_survives_errors_and_is_deleted_when_done() {
    let (api, fleet) = cluster(|api, settings| {
        settings["certificates"]["fleet"] = false.into();
        api.fail("POST certificatesigningrequests", &[429, 500, 409]);
        api.fail("PATCH certificatesigningrequests", &[409, 500]);
        api.fail("GET certificatesigningrequests", &[429, 500]);
        api.fail("DELETE certificatesigningrequests", &[500]);
    })
    .await;
    fleet.assert_exec_works().await;
    assert_eq!(fleet.metric("issuances_total{result=\"failed\"}").await, 0);
    assert_eq!(api.list("certificatesigningrequests"), Vec::<Value>::new());
}

#[tokio::test]
async fn a_node_write_is_repeated_after_errors_and_after_the_edge_resets_it() {
    let (api, _fleet) = cluster(|api, _| api.fail("PATCH nodes", &[500, 429])).await;
    let has_port = async || {
        let node = api.list("nodes").remove(0);
        (node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"] == 10351).then_some(node)
    };
    let node = eventually("the port", has_port).await;
    assert_eq!(node["metadata"]["annotations"]["edgegate/holder"], r#"{"generation":1,"version":1}"#);
    api.put("nodes", edge_node("edge-a", "192.168.1.100"));
    eventually("the port again", has_port).await;
}

#[tokio::test]
async fn a_node_deleted_while_the_watch_was_behind_loses_its_tunnel() {
    let (api, fleet) = cluster(|_, _| {}).await;
    let _edge = fleet.gateway.edge("edge-b").await;
    api.delete_unseen("nodes", "edge-b");
    fleet.logs(&["tunnel lost", "edge-b", "its Node was deleted"]).await;
    fleet.assert_exec_works().await;
}

#[tokio::test]
async fn only_a_cluster_ip_takes_an_address_from_a_node_and_that_gives_an_event() {
    let service = json!({
        "metadata": { "name": "s", "namespace": "tenant" },
        "spec": { "clusterIPs": ["192.168.2.100"], "externalIPs": ["192.168.1.100"] },
        "status": { "loadBalancer": { "ingress": [{ "ip": "192.168.1.100" }, { "hostname": "edge-a" }] } },
    });
    let (api, fleet) = cluster(|api, _| api.put("services", service)).await;
    for host in ["192.168.1.100", "edge-a"] {
        assert_eq!(fleet.caller().get(Dial::Host(host), "/healthz").await.unwrap().text, "ok");
    }
    assert!(fleet.caller().handshake(Dial::Host("192.168.2.100")).await.is_err());
    let event = eventually("an Event", async || api.list("events").pop()).await;
    assert_contains(&event.to_string(), &["AddressLeftOut", "edge-b", "192.168.2.100", "the Service tenant/s"]);
}

#[tokio::test]
async fn an_upgrade_in_the_node_proxys_form_never_lets_the_pod_choose_the_node() {
    let pod = json!({ "metadata": { "name": "web" }, "spec": { "nodeName": "edge-a", "containers": [] } });
    let (api, fleet) = cluster(|api, _| api.put("pods", pod)).await;
    let [relayed_to_a, relayed_to_b] =
        ["192.168.1.100:10351", "192.168.2.100:10351"].map(|to| Dial::Relayed(to.parse().unwrap()));
    for (dial, method, path, status) in [
        (Dial::Host("192.168.2.100"), "GET", "/portForward/default/web", 403),
        (Dial::Host("192.168.2.100"), "GET", "/containerLogs/default/web/main", 403),
        (relayed_to_b, "POST", "/portForward/default/web", 502),
        // kubectl's own port-forward looks the same where the destination was lost.
        (Dial::Host("192.168.1.100"), "POST", "/portForward/default/web", 403),
        (relayed_to_a, "POST", "/portForward/default/web", 101),
    ] {
        let mut connection = fleet.caller().connect(dial).await.unwrap();
        let response = connection.send(method, path, &[("Connection", "Upgrade"), ("Upgrade", "SPDY/3.1")]).await;
        assert_eq!(response.unwrap().status(), status, "{method} {path}");
    }

    // Neither two nodes at one address nor a single edge node shows which node the API server was asked for.
    api.put("nodes", edge_node("edge-b", "192.168.1.100"));
    let refusal = async |dial| {
        let mut connection = fleet.caller().connect(dial).await.ok()?;
        let response = connection.send("POST", "/portForward/default/web", &[("Upgrade", "SPDY/3.1")]).await.unwrap();
        if response.status() == 403 { Some(Page::read(response).await.unwrap().text) } else { None }
    };
    assert_contains(&eventually("a refusal", async || refusal(relayed_to_a).await).await, &["sharedAddressPorts"]);
    api.delete_unseen("nodes", "edge-b");
    fleet.metric_becomes("nodes ", |nodes| nodes == 1).await;
    assert_contains(&refusal(Dial::Host("192.168.1.100")).await.unwrap(), &["edgegate relay"]);
}

#[tokio::test]
async fn kubeedges_ca_vouches_for_no_caller_before_or_after_it_has_loaded() {
    let mut setup = Setup::new(&[]).unwrap();
    let api = join_cluster(&mut setup).await;
    setup.settings["tunnel"] = json!({});
    setup.settings["clients"]["caFile"] = "edge-ca.crt".into();
    let forged = setup.edge_ca.client("system:apiserver").unwrap();
    let gateway = Gateway::start(setup).await;
    let answer = async || gateway.setup.caller(gateway.kubelet, Some(&forged)).unwrap().get(A, "/pods").await.unwrap();
    assert_contains(&answer().await.text, &["is rejected", "not loaded yet"]);

    let der = BASE64_STANDARD.encode(&gateway.setup.edge_ca.identity.parse().unwrap().0[0]);
    api.put("secrets", json!({ "metadata": { "name": "casecret" }, "data": { "cadata": der } }));
    gateway.logs(&["loaded the Secret kubeedge/casecret"]).await;
    assert_contains(&answer().await.text, &["is rejected", "KubeEdge's CA signed it"]);
}
