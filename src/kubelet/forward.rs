//! Sends a request to edged, and reads the head of its answer.

use std::sync::Arc;
use std::time::Instant;

use bytes::BytesMut;
use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, UPGRADE};
use http::{HeaderValue, StatusCode};
use tokio::time::timeout;

use super::inflate::Inflated;
use super::request::Outbound;
use super::route::PodAction;
use crate::auth::Permit;
use crate::config::Limits;
use crate::exchange::{
    Answer, Cargo, EdgeBody, LogText, NodeFault, Rest, Splice, Upgraded, open_stream, passed_headers, read_head,
};
use crate::telemetry::Metrics;
use crate::tunnel::{Registry, Stream};
use crate::wire::http::BodyDecoder;

/// The way to edged, the kubelet inside edgecore, on every node.
pub(crate) struct Edged {
    pub tunnels: Arc<Registry>,
    pub limits: Limits,
    pub metrics: Arc<Metrics>,
}

impl Edged {
    /// Opens a stream for the permit, and waits for the answer to begin.
    pub(super) async fn ask(&self, permit: &Permit, outbound: &Outbound) -> Result<Answer, NodeFault> {
        let stream = open_stream(&self.tunnels, permit, &outbound.request, &outbound.purpose)?;
        let opened = Instant::now();
        let patience = self.limits.first_byte;
        let answer = timeout(patience, self.read(stream, outbound)).await.map_err(|_| {
            // The edge says nothing when it cannot reach edged.
            let port = outbound.request.address.port();
            let problem = format!(
                "edged did not answer within {patience:?} (limits.firstByte). Check that it listens on \
                 127.0.0.1:{port} there, or set edge.port"
            );
            NodeFault::Silent(permit.node().clone(), problem)
        })?;
        let answer = answer.map_err(|problem| NodeFault::Broken(permit.node().clone(), problem.to_string()))?;
        self.metrics.first_byte_seconds.observe(opened.elapsed().as_secs_f64());
        Ok(answer)
    }

    async fn read(&self, mut stream: Stream, outbound: &Outbound) -> anyhow::Result<Answer> {
        let Outbound { ref request, upgrade, action, hides_its_client, inflates, .. } = *outbound;
        let (head, input) = read_head(&mut stream).await?;
        let mut headers = passed_headers(&head.headers);
        let rest = match (head.status == StatusCode::SWITCHING_PROTOCOLS, upgrade) {
            (true, Some(protocol)) => {
                headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
                headers.insert(UPGRADE, HeaderValue::from_static(protocol.name()));
                let cargo = if action == Some(PodAction::PortForward) { Cargo::ForwardedPorts } else { Cargo::Command };
                let splice = Splice::new(protocol.dialect(&head.headers, cargo), input);
                let Limits { first_byte, caller_silence, .. } = self.limits;
                Rest::Upgraded(Box::new(Upgraded { stream, splice, hides_its_client, first_byte, caller_silence }))
            }
            (false, Some(_)) => {
                headers.insert(CONNECTION, HeaderValue::from_static("close"));
                Rest::RefusedUpgrade(EdgeBody::new(stream, input, BodyDecoder::of(&head)?).beginning().await?)
            }
            (false, None) if inflates && headers.get(CONTENT_ENCODING).is_some_and(|name| name == "gzip") => {
                headers.remove(CONTENT_ENCODING);
                let inflated = Inflated::new(EdgeBody::new(stream, input, BodyDecoder::of(&head)?));
                Rest::Streamed(EdgeBody::new(inflated, BytesMut::new(), BodyDecoder::UntilEnd), None)
            }
            (_, None) => {
                let mut answer = Answer::plain(request.method, &head, headers, stream, input)?;
                let is_open_text = [CONTENT_LENGTH, CONTENT_ENCODING].iter().all(|it| !answer.headers.contains_key(it));
                if let (Rest::Streamed(_, log_text), Some(PodAction::Logs)) = (&mut answer.rest, action) {
                    *log_text = is_open_text.then(|| LogText::asked_for(&request.query));
                }
                return Ok(answer);
            }
        };
        Ok(Answer { status: head.status, headers, rest })
    }
}
