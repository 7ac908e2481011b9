//! The headers and the query that pass between a caller and an edge.

use std::borrow::Cow;
use std::collections::BTreeMap;

use http::header::LOCATION;
use http::request::Parts;
use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::https::LongQuery;
use crate::wire::Protocol;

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
/// An edge is no more trusted than a caller, so only listed headers come back.
const PASSED_HEADERS: [&str; 14] = [
    "accept-ranges",
    "content-encoding",
    "content-range",
    "content-type",
    "last-modified",
    "retry-after",
    "sec-websocket-accept",
    "sec-websocket-protocol",
    "sec-websocket-version",
    "vary",
    "x-accepted-stream-protocol-versions",
    "x-content-type-options",
    "x-stream-protocol-version",
    "cache-control",
];

/// Returns a query parameter's first value, decoded.
pub(crate) fn parameter<'a>(query: &'a str, name: &str) -> Option<Cow<'a, str>> {
    form_urlencoded::parse(query.as_bytes()).find(|(given, _)| given == name).map(|(_, value)| value)
}

/// Says whether a query parameter is set, as Kubernetes reads a flag.
pub(crate) fn flag(query: &str, name: &str) -> bool {
    parameter(query, name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
}

/// Returns a request's query, however long it is.
pub(crate) fn query_of(head: &Parts) -> &str {
    head.extensions.get().map_or_else(|| head.uri.query().unwrap_or_default(), |LongQuery(query)| query)
}

/// Returns the query to send to the edge.
pub(crate) fn query_for_edge(head: &Parts) -> String {
    utf8_percent_encode(query_of(head), UNSAFE_IN_QUERY).collect()
}

/// Returns those of a caller's headers that may reach the edge.
pub(crate) fn headers_for_edge(given: &HeaderMap, upgrade: Option<Protocol>) -> BTreeMap<String, Vec<String>> {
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

/// Returns those of an edge's headers that may reach the caller.
pub(crate) fn passed_headers(from_edge: &HeaderMap) -> HeaderMap {
    let passed = from_edge
        .iter()
        .filter(|(name, value)| PASSED_HEADERS.contains(&name.as_str()) || (*name == LOCATION && is_subfolder(value)));
    passed.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// As in `pods/`, which is how `/logs` redirects to a folder. An edge may send a caller nowhere else.
fn is_subfolder(location: &HeaderValue) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte);
    location
        .as_bytes()
        .strip_suffix(b"/")
        .is_some_and(|name| !matches!(name, [] | [b'.', ..]) && name.iter().all(is_plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edge_cannot_set_a_cookie_or_redirect_a_caller() {
        let sent = ["set-cookie", "location", "www-authenticate", "content-type"];
        let passed = passed_headers(&sent.map(|name| (name.parse().unwrap(), 1.into())).into_iter().collect());
        assert_eq!(passed.keys().collect::<Vec<_>>(), ["content-type"]);
    }
}
