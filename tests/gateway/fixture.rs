//! The fleet that most scenarios start from.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use edgegate::internals::{Dial, Edge, Exec, Outcome, Page, Protocol, Setup, provider};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::api_server::ApiServer;
use crate::support::{Gateway, eventually};

pub(crate) const A: Dial<'static> = Dial::Host("edge-a");
pub(crate) const B: Dial<'static> = Dial::Host("edge-b");
pub(crate) const LOGS: &str = "/containerLogs/default/web/main";
pub(crate) const PROTOCOLS: [Protocol; 2] = [Protocol::Spdy, Protocol::WebSocket];

/// `edge-b` and `edge-c` share an address. `changes` is merged into the settings, two levels deep.
pub(crate) fn setup(changes: &Value) -> Setup {
    let nodes: [(&str, &[&str]); 3] =
        [("edge-a", &["192.168.1.100", "fd00::a"]), ("edge-b", &["192.168.2.100"]), ("edge-c", &["192.168.2.100"])];
    let mut setup = Setup::new(&nodes).unwrap();
    for (key, value) in changes.as_object().into_iter().flatten() {
        match value.as_object() {
            Some(section) => section.iter().for_each(|(inner, value)| setup.settings[key][inner] = value.clone()),
            None => setup.settings[key] = value.clone(),
        }
    }
    setup
}

/// A gateway with `edge-a` connected. Whatever would have harmed edgecore fails the test.
pub(crate) struct Fleet {
    pub gateway: Gateway,
    pub edge: WatchedEdge,
}

pub(crate) struct WatchedEdge(pub Edge);

impl Drop for WatchedEdge {
    fn drop(&mut self) {
        let violations = self.0.observed.violations.lock().clone();
        assert!(violations.is_empty() || std::thread::panicking(), "{violations:?}");
    }
}

impl Deref for Fleet {
    type Target = Gateway;

    fn deref(&self) -> &Gateway {
        &self.gateway
    }
}

impl Fleet {
    pub(crate) async fn new() -> Self {
        Self::with(Value::Null).await
    }

    pub(crate) async fn with(changes: Value) -> Self {
        Self::around(Gateway::start(setup(&changes)).await).await
    }

    pub(crate) async fn around(gateway: Gateway) -> Self {
        Self { edge: WatchedEdge(gateway.edge("edge-a").await), gateway }
    }

    pub(crate) async fn get(&self, path: &str) -> Page {
        self.caller().get(A, path).await.unwrap()
    }

    pub(crate) async fn exec(&self, protocol: Protocol, command: &[&str]) -> Exec {
        self.caller().connect(A).await.unwrap().exec(protocol, "web", command).await.unwrap()
    }

    pub(crate) async fn assert_exec_works(&self) {
        let outcome = self.exec(Protocol::Spdy, &["echo", "alive"]).await.finish().await.unwrap();
        assert_eq!(outcome, Outcome { stdout: b"alive\n".into(), exit: Ok(0) });
    }

    pub(crate) fn requests_at_edge(&self) -> u64 {
        self.edge.0.observed.requests.load(Relaxed)
    }

    /// The tunnel keeps its order, so an earlier request would have arrived before this one.
    pub(crate) async fn assert_nothing_reached_the_edge(&self) {
        assert_eq!(self.get("/healthz").await.text, "ok");
        assert_eq!(self.requests_at_edge(), 1);
    }

    /// On the gateway and on the edge.
    pub(crate) async fn streams_return_to_zero(&self) {
        self.metric_becomes("streams ", |open| open == 0).await;
        self.metric_becomes("spool_bytes ", |bytes| bytes == 0).await;
        self.streams_at_edge_fall_to(0).await;
    }

    pub(crate) async fn streams_at_edge_fall_to(&self, count: u64) {
        let open = &self.edge.0.observed.open_streams;
        eventually("the edge's streams to end", async || (open.load(Relaxed) == count).then_some(())).await;
    }
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in: {text}");
}

pub(crate) fn edge_node(name: &str, address: &str) -> Value {
    json!({
        "metadata": { "name": name, "labels": { "node-role.kubernetes.io/edge": "" } },
        "status": { "addresses": [{ "type": "InternalIP", "address": address }] },
    })
}

pub(crate) async fn join_cluster(setup: &mut Setup) -> ApiServer {
    let api = ApiServer::start(setup.server_ca.identity.clone()).await;
    std::fs::write(setup.path("kubeconfig"), api.kubeconfig().to_string()).unwrap();
    let settings = setup.settings.as_object_mut().unwrap();
    settings.retain(|key, _| !["nodes", "issuer"].contains(&key.as_str()));
    settings.extend([
        ("kubeconfig".into(), json!("kubeconfig")),
        ("clients".into(), json!({ "caFile": "client-ca.crt" })),
        ("cluster".into(), json!({ "kubeletPort": 10351 })),
    ]);
    api.put("nodes", edge_node("edge-a", "192.168.1.100"));
    api.put("nodes", edge_node("edge-b", "192.168.2.100"));
    api.grant("system:apiserver get proxy *");
    api.grant("system:apiserver get stats *");
    api.grant("system:apiserver create proxy *");
    api
}

/// `prepare` runs before the gateway starts.
pub(crate) async fn cluster(prepare: impl FnOnce(&ApiServer, &mut Value)) -> (ApiServer, Fleet) {
    let mut setup = Setup::new(&[]).unwrap();
    let api = join_cluster(&mut setup).await;
    prepare(&api, &mut setup.settings);
    (api, Fleet::around(Gateway::start(setup).await).await)
}

/// The hello is held back, so that it arrives together with a close, as it does after a long wait in the accept queue.
pub(crate) async fn send_client_hello(listener: SocketAddr) -> TcpStream {
    let config = rustls::ClientConfig::builder_with_provider(provider().clone()).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(rustls::RootCertStore::empty());
    let client = rustls::ClientConnection::new(config.with_no_client_auth().into(), "edge-a".try_into().unwrap());
    let mut hello = Vec::new();
    client.unwrap().write_tls(&mut hello).unwrap();
    let mut socket = TcpStream::connect(listener).await.unwrap();
    socket2::SockRef::from(&socket).set_tcp_cork(true).unwrap();
    socket.write_all(&hello).await.unwrap();
    socket
}
