//! The request that edged gets, built from the authorized route.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use http::header::UPGRADE;
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::inflate::accepts_gzip;
use super::route::{PodAction, Route};
use crate::https::{LongQuery, Refusal};
use crate::tunnel::{Purpose, RequestKind, Share};
use crate::wire::Protocol;
use crate::wire::tunnel::{EdgePath, EdgeRequest};

/// Only these headers go to the edge, which keeps credentials away from it. They are spelled as Go looks them
/// up.
const PLAIN_HEADERS: [&str; 7] =
    ["Accept", "Accept-Encoding", "If-Modified-Since", "If-Range", "If-Unmodified-Since", "Range", "User-Agent"];
const UPGRADE_HEADERS: [&str; 4] =
    ["Sec-Websocket-Key", "Sec-Websocket-Version", "User-Agent", "X-Stream-Protocol-Version"];
const SUBPROTOCOLS: &str = "Sec-Websocket-Protocol";
/// Browsers pass their token as a subprotocol.
const TOKEN_SUBPROTOCOL: &str = "base64url.bearer.";
const UNSAFE_IN_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#');

pub(super) struct Outbound {
    pub request: EdgeRequest,
    pub upgrade: Option<Protocol>,
    pub action: Option<PodAction>,
    pub purpose: Purpose,
    /// The API server translates kubectl's WebSocket to SPDY, and passes no probe on to kubectl.
    pub hides_its_client: bool,
    /// The gateway asks for gzip where the caller did not.
    pub inflates: bool,
}

impl Outbound {
    pub(super) fn new(route: &Route, head: &Parts, user: &str, port: u16) -> Result<Self, Refusal> {
        let upgrade = match head.headers.get(UPGRADE) {
            _ if !route.upgrades() => None,
            asked => Some(asked.and_then(Protocol::named).ok_or_else(|| {
                Refusal::new(StatusCode::BAD_REQUEST, "this route needs an upgrade to SPDY/3.1 or WebSocket")
            })?),
        };
        let mut request = EdgeRequest {
            method: match head.method {
                Method::POST => "POST",
                Method::HEAD => "HEAD",
                _ => "GET",
            },
            address: (Ipv4Addr::LOCALHOST, port).into(),
            path: EdgePath::Plain(route.edge_path().ok_or_else(Refusal::no_such_route)?),
            query: query_for_edge(head),
            headers: headers_for_edge(&head.headers, upgrade),
        };
        let inflates = matches!(route, Route::Fixed { label: "metrics", .. })
            && head.method == Method::GET
            && !accepts_gzip(&head.headers);
        if inflates {
            request.headers.insert("Accept-Encoding".into(), vec!["gzip".into()]);
        }
        let action = match route {
            Route::Pod(action, _) => Some(*action),
            _ => None,
        };
        // An upgrade that is only passed through has this header.
        let hides_its_client = upgrade == Some(Protocol::Spdy) && !head.headers.contains_key("x-forwarded-for");
        Ok(Self { request, upgrade, action, purpose: purpose(route, user, query_of(head)), hides_its_client, inflates })
    }
}

fn purpose(route: &Route, user: &str, query: &str) -> Purpose {
    let share = |kind, namespace| Share { kind, caller: user.into(), namespace };
    let Route::Pod(action, pod) = route else {
        return Purpose { share: share(RequestKind::Node, None), is_endless: false };
    };
    let (kind, is_endless) = match action {
        PodAction::Logs => (RequestKind::Logs, flag(query, "follow")),
        PodAction::Exec | PodAction::Attach => (RequestKind::Interactive, false),
        PodAction::PortForward => (RequestKind::Interactive, true),
    };
    Purpose { share: share(kind, Some(pod.namespace.clone())), is_endless }
}

pub(super) fn parameter<'a>(query: &'a str, name: &str) -> Option<Cow<'a, str>> {
    form_urlencoded::parse(query.as_bytes()).find(|(given, _)| given == name).map(|(_, value)| value)
}

/// As Kubernetes reads a flag.
pub(super) fn flag(query: &str, name: &str) -> bool {
    parameter(query, name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
}

pub(super) fn query_of(head: &Parts) -> &str {
    head.extensions.get().map_or_else(|| head.uri.query().unwrap_or_default(), |LongQuery(query)| query)
}

pub(super) fn query_for_edge(head: &Parts) -> String {
    utf8_percent_encode(query_of(head), UNSAFE_IN_QUERY).collect()
}

pub(super) fn headers_for_edge(given: &HeaderMap, upgrade: Option<Protocol>) -> BTreeMap<String, Vec<String>> {
    let values = |name: &'static str| given.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let passed: &[&str] = if upgrade.is_some() { &UPGRADE_HEADERS } else { &PLAIN_HEADERS };
    let mut headers: BTreeMap<_, Vec<_>> =
        passed.iter().map(|name| (*name, values(name).map(String::from).collect())).collect();
    // With `close`, edged ends the stream itself after its answer. If we ended it, that could panic edgecore.
    headers.insert("Connection", vec![if upgrade.is_some() { "Upgrade" } else { "close" }.into()]);
    if let Some(protocol) = upgrade {
        headers.insert("Upgrade", vec![protocol.name().into()]);
        let offered = values(SUBPROTOCOLS).flat_map(|list| list.split(',')).map(str::trim);
        let offered: Vec<_> = offered.filter(|name| !name.starts_with(TOKEN_SUBPROTOCOL)).collect();
        headers.insert(SUBPROTOCOLS, Vec::from_iter((!offered.is_empty()).then(|| offered.join(", "))));
    }
    headers.into_iter().filter(|(_, values)| !values.is_empty()).map(|(name, values)| (name.into(), values)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::route::OptionalRoutes;

    #[test]
    fn no_credential_reaches_the_edge_and_the_query_stays_a_query() {
        let request = http::Request::get("/exec/ns/web/main?command=é&command=%0d%0a")
            .header("Upgrade", "WebSocket")
            .header("Authorization", "Bearer secret")
            .header("Cookie", "secret")
            .header("Impersonate-User", "secret")
            .header("Sec-WebSocket-Protocol", "base64url.bearer.authorization.k8s.io.secret, v4.channel.k8s.io");
        let (head, ()) = request.body(()).unwrap().into_parts();
        let route = Route::parse(&head.method, head.uri.path(), OptionalRoutes::default()).unwrap();
        let payload = Outbound::new(&route, &head, "user", 10350).unwrap().request.payload(7);
        let expected = serde_json::json!({
            "MessID": 7,
            "method": "GET",
            "header": { "Connection": ["Upgrade"], "Upgrade": ["websocket"], "Sec-Websocket-Protocol": ["v4.channel.k8s.io"] },
            "url": {
                "Scheme": "http", "Host": "127.0.0.1:10350", "Path": "/exec/ns/web/main", "RawPath": "",
                "RawQuery": "command=%C3%A9&command=%0d%0a",
            },
        });
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&payload).unwrap(), expected);
    }
}
