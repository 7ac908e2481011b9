//! The HTTP request that a node's or a pod's port gets, and the headers that come back.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use http::header::CONNECTION;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::exchange::{headers_for_edge, passed_headers, query_for_edge};
use crate::wire::tunnel::{EdgePath, EdgeRequest};

const SCRAPE_TIMEOUT: &str = "X-Prometheus-Scrape-Timeout-Seconds";
/// These describe one connection or one body, and the request to the edge has its own.
const HOP_BY_HOP: [&str; 11] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
const UNSAFE_IN_PATH: &AsciiSet = &CONTROLS.add(b' ');

/// A caller's GET or HEAD for a node's or a pod's port.
pub(crate) struct Request {
    pub(super) method: &'static str,
    pub(super) path: String,
    query: String,
    headers: BTreeMap<String, Vec<String>>,
    /// Picks the headers of the answer that go to the caller.
    pub(super) pass_back: fn(&HeaderMap) -> HeaderMap,
}

impl Request {
    /// Makes the request for a caller of the kubelet port. The caller's credentials are the cluster's, so only listed
    /// headers pass, as for edged.
    pub(crate) fn on_kubelet_port(head: &Parts, path: &str) -> Self {
        let mut headers = headers_for_edge(&head.headers, None);
        let timeout = head.headers.get(SCRAPE_TIMEOUT).and_then(|value| value.to_str().ok());
        headers.extend(timeout.map(|seconds| (SCRAPE_TIMEOUT.into(), vec![seconds.into()])));
        Self::new(head, path, headers, passed_headers)
    }

    /// The caller dialled the port itself, so its headers are meant for whatever listens there.
    pub(super) fn at_real_address(head: &Parts) -> Self {
        let mut headers = headers_for_edge(&HeaderMap::new(), None);
        for (name, value) in &end_to_end(&head.headers) {
            headers.entry(as_go_spells_it(name)).or_default().push(String::from_utf8_lossy(value.as_bytes()).into());
        }
        Self::new(head, head.uri.path(), headers, end_to_end)
    }

    fn new(
        head: &Parts,
        path: &str,
        headers: BTreeMap<String, Vec<String>>,
        pass_back: fn(&HeaderMap) -> HeaderMap,
    ) -> Self {
        Self {
            method: if head.method == Method::HEAD { "HEAD" } else { "GET" },
            path: utf8_percent_encode(path, UNSAFE_IN_PATH).collect(),
            query: query_for_edge(head),
            headers,
            pass_back,
        }
    }

    /// For the edge to write.
    pub(super) fn for_node(&self, address: SocketAddr) -> EdgeRequest {
        let path = EdgePath::Encoded(self.path.clone());
        let query = self.query.clone();
        EdgeRequest { method: self.method, address, path, query, headers: self.headers.clone() }
    }

    /// For the gateway to write. Port-forward dials the pod's own loopback.
    pub(super) fn for_pod(&self, port: u16) -> String {
        let Self { method, path, query, headers, .. } = self;
        let fields =
            headers.iter().flat_map(|(name, values)| values.iter().map(move |value| format!("{name}: {value}\r\n")));
        let mark = if query.is_empty() { "" } else { "?" };
        let fields = fields.collect::<Vec<_>>().concat();
        format!("{method} {path}{mark}{query} HTTP/1.1\r\nHost: localhost:{port}\r\n{fields}\r\n")
    }
}

fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let mut passed = headers.clone();
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    for name in listed.flat_map(|names| names.split(',')).chain(HOP_BY_HOP) {
        passed.remove(name.trim());
    }
    passed
}

/// As in `User-Agent`. With another spelling, the edge would add a second one of its own.
fn as_go_spells_it(name: &HeaderName) -> String {
    let mut starts_word = true;
    let spell = |letter: char| match std::mem::replace(&mut starts_word, letter == '-') {
        true => letter.to_ascii_uppercase(),
        false => letter,
    };
    name.as_str().chars().map(spell).collect()
}
