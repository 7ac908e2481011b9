//! Two gateways in one cluster, with edges that move between them and clones that dial both.

use std::time::Duration;

use edgegate::internals::{Caller, Dial, Edge, ProxyHeader, RelayId, Setup};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::fixture::{A, LOGS, assert_contains, join_cluster};
use crate::support::api_server::ApiServer;
use crate::support::cable::{Cable, Line};
use crate::support::http2::Http2;
use crate::support::{Gateway, eventually, kubelet, plain_get};

const ADDRESSES: [&str; 2] = ["10.0.0.3", "10.0.0.4"];

pub(crate) struct Pair {
    pub api: ApiServer,
    pub gateways: [Gateway; 2],
}

impl Pair {
    pub(crate) async fn start(prepare: impl FnOnce(&ApiServer, &mut Value)) -> Self {
        let mut first = Setup::new(&[]).unwrap();
        let api = join_cluster(&mut first).await;
        api.put("nodes", json!({ "metadata": { "name": "cloud" }, "status": { "addresses": [{ "type": "InternalIP", "address": "10.9.0.1" }] } }));
        list_pods(&api, [true, true]);
        first.settings["cluster"] = json!({ "gatewayService": "edgegate", "advertiseAddress": ADDRESSES[0] });
        first.settings["limits"]["redialWait"] = "5s".into();
        prepare(&api, &mut first.settings);
        let mut second = Setup::new(&[]).unwrap();
        for file in ["kubeconfig", "client-ca.crt", "edge-ca.crt"] {
            std::fs::copy(first.path(file), second.path(file)).unwrap();
        }
        second.settings = first.settings.clone();
        second.settings["cluster"]["advertiseAddress"] = ADDRESSES[1].into();
        Self { api, gateways: [Gateway::start(first).await, Gateway::start(second).await] }
    }

    /// Connects a machine that claims edge-a to one of the gateways.
    pub(crate) async fn machine(&self, gateway: usize) -> (Edge, Cable) {
        let cable = Cable::to(self.gateways[gateway].tunnel).await;
        let mut dialler = self.gateways[0].setup.dialler(cable.address, "edge-a").unwrap();
        dialler.redial = Duration::from_millis(50);
        let edge = dialler.start(kubelet::serve);
        edge.connected().await.unwrap();
        (edge, cable)
    }

    fn holder(&self) -> Value {
        let node = self.api.list("nodes").into_iter().find(|node| node["metadata"]["name"] == "edge-a").unwrap();
        node["metadata"]["annotations"]["edgegate/holder"].as_str().map_or(Value::Null, |text| text.parse().unwrap())
    }

    pub(crate) async fn held_by(&self, gateway: usize) {
        let is_settled = |holder: Value| holder["address"] == ADDRESSES[gateway] && holder["challenger"].is_null();
        eventually("the holder", async || is_settled(self.holder()).then_some(())).await;
        let named = format!(r#""gateway":"{}""#, ADDRESSES[gateway]);
        let has_seen_it = async || plain_get(self.gateways[gateway].admin, "/nodes?node=edge-a").await.contains(&named);
        eventually("its watch", async || has_seen_it().await.then_some(())).await;
    }

    /// As a relay would bring the API server to this gateway.
    fn relayed_to(&self, gateway: usize) -> Caller {
        let setup = &self.gateways[0].setup;
        let addresses = ProxyHeader::between("10.9.0.1:4000".parse().unwrap(), "192.168.1.100:10350".parse().unwrap());
        let header = ProxyHeader { relay: Some(RelayId(1)), is_from_own_host: true, ..addresses };
        setup.caller(self.gateways[gateway].kubelet, Some(&setup.api_server)).unwrap().behind(&header).unwrap()
    }

    fn has_reported_a_clone(&self) -> bool {
        self.api.list("events").iter().any(|event| event["reason"] == "TwoMachines")
    }
}

fn list_pods(api: &ApiServer, ready: [bool; 2]) {
    let pod = |(ip, serving)| json!({ "addresses": [ip], "nodeName": "cloud", "conditions": { "serving": serving } });
    let endpoints: Value = ADDRESSES.into_iter().zip(ready).map(pod).collect();
    api.put(
        "endpointslices",
        json!({ "metadata": { "name": "edgegate" }, "addressType": "IPv4", "endpoints": endpoints }),
    );
}

#[tokio::test]
async fn a_move_whose_writes_fail_settles_and_reports_no_clone() {
    let pair = Pair::start(|_, _| {}).await;
    let before = pair.machine(0).await;
    pair.held_by(0).await;
    drop(before);
    pair.api.fail("PATCH nodes", &[500, 403, 500]);
    let _after = pair.machine(1).await;
    pair.held_by(1).await;
    assert_eq!(pair.relayed_to(1).get(A, LOGS).await.unwrap().text, "hello from edge-a\n");
    assert!(!pair.gateways[1].read("gateway.log").contains("Two machines"));
}

#[tokio::test]
async fn after_a_silent_move_a_pooled_connection_has_its_request_sent_again() {
    let pair = Pair::start(|_, _| {}).await;
    let (_before, cable) = pair.machine(0).await;
    pair.held_by(0).await;
    let http2 = Http2::connect(&pair.relayed_to(0), "edge-a").await.unwrap();
    let mut http1 = pair.relayed_to(0).connect(A).await.unwrap();
    assert_eq!([http2.get(LOGS, &[]).await.unwrap().status, http1.get(LOGS, &[]).await.unwrap().status], [200, 200]);
    cable.set(Line::Silent);
    let _after = pair.machine(1).await;

    // These go into the dead tunnel, and are then turned away in the ways after which Go's client tries again.
    let (refused, closed) = tokio::join!(http2.get(LOGS, &[]), http1.get(LOGS, &[]));
    assert_eq!(refused.unwrap_err().downcast::<h2::Error>().unwrap().reason(), Some(h2::Reason::REFUSED_STREAM));
    assert!(closed.is_err(), "{closed:?}");
    pair.gateways[0].logs(&["tunnel lost", "the edge has connected to another gateway"]).await;
    assert_eq!(pair.relayed_to(1).get(A, LOGS).await.unwrap().text, "hello from edge-a\n");
}

#[tokio::test]
async fn a_clone_at_another_gateway_gets_no_request_until_the_first_machine_has_gone() {
    let pair = Pair::start(|_, _| {}).await;
    let first = pair.machine(0).await;
    pair.held_by(0).await;
    let (clone, _cable) = pair.machine(1).await;
    let setup = &pair.gateways[0].setup;
    let direct = setup.caller(pair.gateways[1].kubelet, Some(&setup.api_server)).unwrap();
    eventually("the Event", async || {
        assert_contains(&direct.get(A, LOGS).await.unwrap().text, &["its tunnel is at the gateway 10.0.0.3"]);
        assert_eq!(pair.holder()["address"], ADDRESSES[0]);
        pair.has_reported_a_clone().then_some(())
    })
    .await;
    // That also holds while the first machine's gateway drains.
    let mut slice =
        pair.api.list("endpointslices").into_iter().find(|it| it["metadata"]["name"] == "edgegate").unwrap();
    slice["endpoints"][0]["conditions"]["terminating"] = true.into();
    pair.api.put("endpointslices", slice);
    for _ in 0..20 {
        sleep(Duration::from_millis(50)).await;
        assert_contains(&direct.get(A, LOGS).await.unwrap().text, &["its tunnel is at the gateway 10.0.0.3"]);
    }
    list_pods(&pair.api, [true, true]);
    assert_eq!(clone.observed.requests.load(std::sync::atomic::Ordering::Relaxed), 0);
    drop(first);
    pair.held_by(1).await;
    assert_eq!(direct.get(A, LOGS).await.unwrap().status, 200);
}

#[tokio::test]
async fn the_survivor_of_a_killed_gateway_passes_a_caller_on_and_serves_before_it_has_written_the_node() {
    let pair = Pair::start(|_, _| {}).await;
    let before = pair.machine(0).await;
    pair.held_by(0).await;
    // The wait that follows the survivor's own start has to be over.
    sleep(Duration::from_secs(5)).await;
    pair.gateways[0].signal(rustix::process::Signal::KILL);
    drop(before);
    let survivor = pair.relayed_to(1);
    assert!(survivor.handshake(A).await.is_err());
    list_pods(&pair.api, [false, true]);
    let setup = &pair.gateways[0].setup;
    let direct = setup.caller(pair.gateways[1].kubelet, Some(&setup.api_server)).unwrap();
    let is_explained =
        |text: String| text.contains("10.0.0.3 had it last") && text.contains("It has not dialled again");
    eventually("the cause", async || is_explained(direct.get(A, LOGS).await.unwrap().text).then_some(())).await;
    assert!(survivor.handshake(A).await.is_err());

    pair.api.fail("PATCH nodes", &[500; 100]);
    let _after = pair.machine(1).await;
    assert_eq!(survivor.get(A, LOGS).await.unwrap().text, "hello from edge-a\n");
    assert_eq!(pair.holder()["address"], ADDRESSES[0]);
}

#[tokio::test]
async fn gateways_that_no_list_has_still_report_a_clone() {
    let pair = Pair::start(|_, settings| {
        settings["cluster"] = json!({ "kubeletPort": 10351, "advertiseAddress": ADDRESSES[0] });
    })
    .await;
    let _first = pair.machine(0).await;
    pair.held_by(0).await;
    let _clone = pair.machine(1).await;
    eventually("the Event", async || pair.has_reported_a_clone().then_some(())).await;
    assert_eq!(pair.holder()["address"], ADDRESSES[0]);
}

#[tokio::test]
async fn a_caller_that_names_its_node_only_in_tls_is_passed_on_too() {
    let pair = Pair::start(|_, _| {}).await;
    let _machine = pair.machine(0).await;
    pair.held_by(0).await;
    let setup = &pair.gateways[0].setup;
    let header = ProxyHeader { relay: Some(RelayId(1)), is_from_own_host: true, ..ProxyHeader::default() };
    let at =
        |gateway: &Gateway| setup.caller(gateway.kubelet, Some(&setup.api_server)).unwrap().behind(&header).unwrap();
    let [holder, other] = pair.gateways.each_ref().map(at);
    assert_eq!(holder.get(Dial::Host("edge-a"), LOGS).await.unwrap().status, 200);
    eventually("the other to pass it on", async || other.handshake(Dial::Host("edge-a")).await.err()).await;
}
