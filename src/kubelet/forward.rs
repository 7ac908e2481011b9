//! Sends a request to edged, and reads the head of its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use http::header::{CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, UPGRADE};
use http::{HeaderValue, StatusCode};
use tokio::time::{sleep, timeout};

use super::copy::Copies;
use super::follow::{Again, Follower, Leftovers};
use super::inflate::Inflated;
use super::request::Outbound;
use super::route::PodAction;
use crate::auth::Permit;
use crate::config::Limits;
use crate::exchange::{
    Answer, Cargo, EdgeBody, NodeFault, ReadError, Rest, Splice, Upgraded, open_stream, passed_headers, read_head,
};
use crate::pods::Pods;
use crate::telemetry::Metrics;
use crate::tunnel::{OpenError, Router, Span, Stream};
use crate::wire::diagnosis::Diagnosis;
use crate::wire::http::BodyDecoder;

/// A read is sent this often at most, on a new tunnel each time.
const READ_TRIES: u32 = 3;
/// How long the start of an answer is kept from the caller, so that the read can still be sent again.
const HELD_BACK: Duration = Duration::from_secs(3);
/// A health check that takes longer has the gateway ping the edge.
const SUSPECT_AFTER: Duration = Duration::from_secs(2);

/// The way to edged, the kubelet inside edgecore, on every node.
pub(crate) struct Edged {
    pub(super) tunnels: Arc<Router>,
    pub(super) copies: Copies,
    limits: Limits,
    pods: Option<Arc<Pods>>,
    leftovers: Arc<Leftovers>,
    metrics: Arc<Metrics>,
}

impl Edged {
    /// Makes it. `pods` is `None` with no cluster.
    pub(crate) fn new(tunnels: Arc<Router>, limits: Limits, pods: Option<Pods>, metrics: Arc<Metrics>) -> Self {
        let (copies, leftovers) = Default::default();
        Self { tunnels, copies, limits, pods: pods.map(Arc::new), leftovers, metrics }
    }

    /// Sends the request once the node has a tunnel, and waits for the answer to begin.
    pub(super) async fn ask(&self, permit: &Permit, outbound: &Outbound) -> Result<Answer, NodeFault> {
        // An upgrade may start a command, so it is sent once.
        if outbound.upgrade.is_some() {
            self.tunnels.await_sound_tunnel(permit.node()).await;
            return self.ask_once(permit, outbound).await;
        }
        let mut tries_left = READ_TRIES;
        loop {
            self.tunnels.await_redial(permit.node(), self.limits.redial_wait).await;
            tries_left -= 1;
            match self.ask_once(permit, outbound).await {
                Err(NodeFault::Dropped(..) | NodeFault::CannotOpen(_, OpenError::Ended(_))) if tries_left > 0 => {}
                answer => return answer,
            }
        }
    }

    async fn ask_once(&self, permit: &Permit, outbound: &Outbound) -> Result<Answer, NodeFault> {
        let stream = open_stream(&self.tunnels, permit, &outbound.request, &outbound.purpose)?;
        let opened = Instant::now();
        let patience = self.limits.first_byte;
        let answer = tokio::select! {
            biased;
            answer = timeout(patience, self.read(stream, permit, outbound)) => answer,
            () = self.link_falls_silent(permit), if outbound.checks_the_link => {
                return Err(NodeFault::Offline(permit.node().clone(), OpenError::Offline(Diagnosis::silent_link())));
            }
        };
        let answer = answer.map_err(|_| {
            // The edge says nothing when it cannot reach edged.
            let port = outbound.request.address.port();
            let problem = format!(
                "edged did not answer within {patience:?} (limits.firstByte). Check that it listens on \
                 127.0.0.1:{port} there, or set edge.port"
            );
            NodeFault::Silent(permit.node().clone(), problem)
        })?;
        let mut answer = answer.map_err(|problem| NodeFault::of(permit.node(), problem))?;
        self.metrics.first_byte_seconds.observe(opened.elapsed().as_secs_f64());
        if let (Rest::Streamed(body, _), Span::Finite) = (&mut answer.rest, outbound.purpose.span) {
            let reading = timeout(HELD_BACK, body.read_ahead(self.limits.stream_buffer.in_memory()));
            reading.await.unwrap_or(Ok(())).map_err(|cut| NodeFault::Dropped(permit.node().clone(), cut))?;
        }
        Ok(answer)
    }

    async fn link_falls_silent(&self, permit: &Permit) {
        loop {
            sleep(SUSPECT_AFTER).await;
            if let Ok(session) = self.tunnels.registry.session(permit.node())
                && !session.answers().await
            {
                return;
            }
        }
    }

    async fn read(&self, mut stream: Stream, permit: &Permit, outbound: &Outbound) -> Result<Answer, ReadError> {
        let Outbound { ref request, upgrade, action, hides_its_client, inflates, .. } = *outbound;
        let (head, input) = read_head(&mut stream).await?;
        let mut headers = passed_headers(&head.headers);
        let rest = match (head.status == StatusCode::SWITCHING_PROTOCOLS, upgrade) {
            (true, Some(protocol)) => {
                headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
                headers.insert(UPGRADE, HeaderValue::from_static(protocol.name()));
                let cargo = if action == Some(PodAction::PortForward) { Cargo::ForwardedPorts } else { Cargo::Command };
                let mut splice = Splice::new(protocol.dialect(&head.headers, cargo), input);
                splice.retrying.clone_from(&outbound.resumes_itself);
                let ports = outbound.ports.clone();
                let Limits { first_byte, caller_silence, .. } = self.limits;
                Rest::Upgraded(Box::new(Upgraded {
                    stream,
                    splice,
                    hides_its_client,
                    ports,
                    first_byte,
                    caller_silence,
                }))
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
            (false, None)
                if let Some(following) = outbound.following.as_ref().filter(|_| head.status == StatusCode::OK) =>
            {
                let again = Again {
                    following: following.clone(),
                    tunnels: self.tunnels.clone(),
                    pods: self.pods.clone(),
                    leftovers: self.leftovers.clone(),
                    permit: permit.clone(),
                    request: request.clone(),
                    purpose: outbound.purpose.clone(),
                    limits: self.limits.clone(),
                };
                let follower = Follower::new(again, &head, EdgeBody::new(stream, input, BodyDecoder::of(&head)?));
                Rest::Streamed(
                    EdgeBody::new(follower, BytesMut::new(), BodyDecoder::UntilEnd),
                    outbound.log_text.clone(),
                )
            }
            (_, None) => {
                let mut answer = Answer::plain(request.method, &head, headers, stream, input)?;
                let is_open_text = [CONTENT_LENGTH, CONTENT_ENCODING].iter().all(|it| !answer.headers.contains_key(it));
                if let Rest::Streamed(_, log_text) = &mut answer.rest {
                    *log_text = outbound.log_text.clone().filter(|_| is_open_text);
                }
                return Ok(answer);
            }
        };
        Ok(Answer { status: head.status, headers, rest })
    }
}
