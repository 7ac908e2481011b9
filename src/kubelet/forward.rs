//! Opens the stream, and turns edged's answer into the caller's response.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, LOCATION, UPGRADE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::refusal;
use super::request::Outbound;
use super::route::PodAction;
use super::upgrade::{Splice, Upgraded, carry};
use crate::auth::Permit;
use crate::https::{Body, Context, Refusal, RequestAudit, whole};
use crate::telemetry::Ending;
use crate::tunnel::{Registry, Stream};
use crate::wire::http::{BodyDecoder, Head};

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
const MAX_REFUSAL_BODY: usize = 64 << 10;

pub(super) struct Answer {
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
        is_log_text: bool,
    },
}

impl Answer {
    pub(super) async fn fetch(
        permit: Permit,
        outbound: Outbound,
        tunnels: &Registry,
        context: &Arc<Context>,
    ) -> Result<Self, Refusal> {
        let node = &permit.node().clone();
        let session = tunnels.session(node).map_err(|absence| refusal::offline(node, &absence))?;
        let opening = session.open(&outbound.request, &outbound.purpose);
        let mut stream = opening.map_err(|error| refusal::cannot_open(node, &error))?;
        let watching = context.clone();
        stream.cut_when(async move { watching.auth.gatekeeper.revocation(&permit).await });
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
                unanswered(context.limits.first_byte, outbound.request.port),
            )),
        }
    }

    async fn read(mut stream: Stream, outbound: &Outbound) -> anyhow::Result<Self> {
        let mut input = BytesMut::new();
        let head = loop {
            match stream.recv().await? {
                Some(bytes) => input.extend_from_slice(&bytes),
                None => anyhow::bail!("edged closed the stream without an answer"),
            }
            if let Some(head) = Head::parse(&mut input)? {
                break head;
            }
        };
        let mut headers = passed_headers(&head.headers);
        let rest = match (head.status == StatusCode::SWITCHING_PROTOCOLS, outbound.upgrade) {
            (true, Some(protocol)) => {
                headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
                headers.insert(UPGRADE, HeaderValue::from_static(protocol.name()));
                let runs_command = outbound.action != Some(PodAction::PortForward);
                let splice = Splice::new(protocol.dialect(&head.headers, runs_command), input);
                Rest::Upgraded(Box::new(Upgraded { stream, splice, hides_its_client: outbound.hides_its_client }))
            }
            (true, None) => anyhow::bail!("edged switched protocols unasked"),
            (false, Some(_)) => {
                headers.insert(CONNECTION, HeaderValue::from_static("close"));
                Rest::RefusedUpgrade(EdgeBody { stream, input, decoder: BodyDecoder::of(&head)? }.beginning().await?)
            }
            (false, None) => {
                let mut decoder = BodyDecoder::of(&head)?;
                if let BodyDecoder::Length(length) = decoder {
                    headers.insert(CONTENT_LENGTH, length.into());
                }
                if outbound.request.method == "HEAD" {
                    decoder = BodyDecoder::Done;
                }
                let is_log_text = outbound.action == Some(PodAction::Logs)
                    && !headers.contains_key(CONTENT_LENGTH)
                    && !headers.contains_key(CONTENT_ENCODING);
                Rest::Streamed { body: EdgeBody { stream, input, decoder }, is_log_text }
            }
        };
        Ok(Self { status: head.status, headers, rest })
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
            Rest::Streamed { body, .. } if body.decoder == BodyDecoder::Done => finished(Bytes::new(), audit),
            Rest::Streamed { body, is_log_text } => {
                let frames =
                    futures::stream::unfold(StreamedBody { body, audit, is_log_text }, async |mut streamed| {
                        Some((streamed.next().await?.map(Frame::data), streamed))
                    });
                StreamBody::new(frames).boxed_unsync()
            }
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}

fn passed_headers(from_edge: &HeaderMap) -> HeaderMap {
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

fn finished(bytes: Bytes, mut audit: RequestAudit) -> Body {
    audit.record.bytes_to_caller = bytes.len() as u64;
    audit.end(Ending::Complete, None);
    whole(bytes)
}

struct EdgeBody {
    stream: Stream,
    input: BytesMut,
    decoder: BodyDecoder,
}

impl EdgeBody {
    async fn next(&mut self) -> anyhow::Result<Option<Bytes>> {
        while self.decoder != BodyDecoder::Done {
            let piece = self.decoder.decode(&mut self.input)?;
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
            if self.decoder != BodyDecoder::Done {
                self.refill().await?;
            }
        }
        Ok(None)
    }

    async fn refill(&mut self) -> anyhow::Result<()> {
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        match self.stream.recv().await? {
            Some(bytes) => self.input.unsplit(bytes.into()),
            None if self.decoder == BodyDecoder::UntilEnd => self.decoder = BodyDecoder::Done,
            None => anyhow::bail!("edged ended the stream before its answer was complete"),
        }
        Ok(())
    }

    async fn beginning(mut self) -> anyhow::Result<Bytes> {
        let mut gathered = Vec::new();
        while gathered.len() < MAX_REFUSAL_BODY
            && let Some(piece) = self.next().await?
        {
            gathered.extend_from_slice(&piece);
        }
        Ok(gathered.into())
    }
}

struct StreamedBody {
    body: EdgeBody,
    audit: RequestAudit,
    is_log_text: bool,
}

impl StreamedBody {
    /// An error breaks the connection or resets the stream, so that a cut never looks complete.
    async fn next(&mut self) -> Option<io::Result<Bytes>> {
        if self.audit.record.ending != Ending::Cut {
            match self.body.next().await {
                Ok(piece) => {
                    self.audit.record.bytes_to_caller += piece.as_ref().map_or(0, |piece| piece.len() as u64);
                    if self.body.decoder == BodyDecoder::Done {
                        self.audit.end(Ending::Complete, None);
                    }
                    return piece.map(Ok);
                }
                Err(cut) => {
                    self.audit.end(Ending::Cut, Some(cut.to_string()));
                    // The API server hides a broken connection from `kubectl logs`, so say it in the text too.
                    if self.is_log_text {
                        return Some(Ok(format!("\nedgegate: this log is cut short: {cut}\n").into()));
                    }
                }
            }
        }
        Some(Err(io::ErrorKind::ConnectionAborted.into()))
    }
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
