//! Opens the stream, and turns edged's answer into the caller's response.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, LOCATION, UPGRADE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::body::{EdgeBody, Source, finished, read_head};
use super::inflate::Inflated;
use super::log_text::LogText;
use super::refusal;
use super::request::Outbound;
use super::route::PodAction;
use super::upgrade::{Splice, Upgraded, carry};
use crate::auth::Permit;
use crate::https::{Body, Caller, Refusal, RequestAudit, whole};
use crate::tunnel::{Purpose, Registry, Stream};
use crate::wire::http::{BodyDecoder, Head};
use crate::wire::tunnel::EdgeRequest;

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

pub(crate) struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    rest: Rest,
}

enum Rest {
    Upgraded(Box<Upgraded>),
    /// The API server wants the length of a refused upgrade's body up front.
    RefusedUpgrade(Bytes),
    Streamed {
        body: EdgeBody,
        log_text: Option<LogText>,
    },
}

pub(super) fn open_stream(
    permit: &Permit,
    request: &EdgeRequest,
    purpose: &Purpose,
    tunnels: &Registry,
) -> Result<Stream, Refusal> {
    let node = permit.node();
    let session = tunnels.session(node).map_err(|absence| refusal::offline(node, &absence))?;
    session.open(request, purpose).map_err(|error| refusal::cannot_open(node, &error))
}

impl Answer {
    pub(super) async fn fetch(
        permit: Permit,
        outbound: Outbound,
        tunnels: &Registry,
        caller: &Arc<Caller>,
    ) -> Result<Self, Refusal> {
        let (node, context) = (&permit.node().clone(), &caller.context);
        let mut stream = open_stream(&permit, &outbound.request, &outbound.purpose, tunnels)?;
        let watching = caller.clone();
        stream.cut_when(async move { watching.cut_off(&permit).await });
        let opened = Instant::now();
        match timeout(context.limits.first_byte, Self::read(stream, &outbound)).await {
            Ok(Ok(answer)) => {
                context.telemetry.metrics.first_byte_seconds.observe(opened.elapsed().as_secs_f64());
                Ok(answer)
            }
            Ok(Err(problem)) => Err(refusal::from_edge(node, StatusCode::BAD_GATEWAY, problem)),
            Err(_) => Err(refusal::from_edge(
                node,
                StatusCode::GATEWAY_TIMEOUT,
                unanswered(context.limits.first_byte, outbound.request.address.port()),
            )),
        }
    }

    async fn read(mut stream: Stream, outbound: &Outbound) -> anyhow::Result<Self> {
        let (head, input) = read_head(&mut stream).await?;
        let mut headers = passed_headers(&head.headers);
        let rest = match (head.status == StatusCode::SWITCHING_PROTOCOLS, outbound.upgrade) {
            (true, Some(protocol)) => {
                headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
                headers.insert(UPGRADE, HeaderValue::from_static(protocol.name()));
                let runs_command = outbound.action != Some(PodAction::PortForward);
                let splice = Splice::new(protocol.dialect(&head.headers, runs_command), input);
                Rest::Upgraded(Box::new(Upgraded { stream, splice, hides_its_client: outbound.hides_its_client }))
            }
            (false, Some(_)) => {
                headers.insert(CONNECTION, HeaderValue::from_static("close"));
                Rest::RefusedUpgrade(EdgeBody::new(stream, input, BodyDecoder::of(&head)?).beginning().await?)
            }
            (false, None) if outbound.inflates && headers.get(CONTENT_ENCODING).is_some_and(|name| name == "gzip") => {
                headers.remove(CONTENT_ENCODING);
                let inflated = Inflated::new(EdgeBody::new(stream, input, BodyDecoder::of(&head)?));
                Rest::Streamed { body: EdgeBody::new(inflated, BytesMut::new(), BodyDecoder::UntilEnd), log_text: None }
            }
            (_, None) => {
                let mut answer = Self::plain(&head, headers, stream, input, outbound.request.method == "HEAD")?;
                if let Rest::Streamed { log_text, .. } = &mut answer.rest
                    && outbound.action == Some(PodAction::Logs)
                    && !answer.headers.contains_key(CONTENT_LENGTH)
                    && !answer.headers.contains_key(CONTENT_ENCODING)
                {
                    *log_text = Some(LogText::asked_for(&outbound.request.query));
                }
                return Ok(answer);
            }
        };
        Ok(Self { status: head.status, headers, rest })
    }

    /// An answer that is no upgrade. `headers` are those that go to the caller.
    pub(super) fn plain(
        head: &Head,
        mut headers: HeaderMap,
        source: impl Source,
        input: BytesMut,
        is_for_head: bool,
    ) -> anyhow::Result<Self> {
        anyhow::ensure!(head.status != StatusCode::SWITCHING_PROTOCOLS, "it switched protocols unasked");
        let decoder = BodyDecoder::of(head)?;
        if let BodyDecoder::Length(length) = decoder {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        let body = EdgeBody::new(source, input, if is_for_head { BodyDecoder::Done } else { decoder });
        Ok(Self { status: head.status, headers, rest: Rest::Streamed { body, log_text: None } })
    }

    pub(super) fn into_response(self, upgrade: OnUpgrade, mut audit: RequestAudit) -> Response<Body> {
        audit.record.status = Some(self.status.as_u16());
        let body = match self.rest {
            Rest::Upgraded(upgraded) => {
                audit.caller.context.shutdown.tasks.clone().spawn(async move {
                    if let Ok(caller) = upgrade.await {
                        carry(TokioIo::new(caller), *upgraded, audit).await;
                    }
                });
                whole(Bytes::new())
            }
            Rest::RefusedUpgrade(bytes) => finished(bytes, audit),
            Rest::Streamed { body, log_text } => body.stream(audit, log_text),
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}

pub(super) fn passed_headers(from_edge: &HeaderMap) -> HeaderMap {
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

/// The edge says nothing when it cannot reach edged.
fn unanswered(waited: Duration, port: u16) -> String {
    format!(
        "edged did not answer within {waited:?} (limits.firstByte). Check that it listens on 127.0.0.1:{port} there, or set edge.port"
    )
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
