//! A caller's connection to a node's or a pod's real address, which a relay carries inside its own.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper_util::rt::{TokioIo, TokioTimer};

use super::pod_pipe::PodPipe;
use super::pod_pump::carry;
use super::policy::{Destination, OutOfReach};
use super::service::purpose;
use super::{Reach, Request};
use crate::auth::Permit;
use crate::https::{Body, Caller, Form, Refusal, RequestAudit, Switch, whole};
use crate::telemetry::Ending;
use crate::tunnel::Span;
use crate::wire::RELAY_PROTOCOL;

/// Anyone at the real address can make the gateway hold this much.
const MAX_HEAD: usize = 32 << 10;

/// A relay's connection that is ready to switch to its caller's bytes.
pub(crate) struct Connection {
    reach: Arc<Reach>,
    permit: Permit,
    caller: Arc<Caller>,
    destination: Destination,
    /// `None` for a node port, where each request gets a stream of its own.
    pipe: Option<Box<PodPipe>>,
}

impl Reach {
    /// Takes a relay's request to carry a connection to the permit's port.
    pub(crate) async fn connect(
        self: &Arc<Self>,
        permit: Permit,
        caller: &Arc<Caller>,
        head: &Parts,
        audit: &mut RequestAudit,
    ) -> Result<Connection, Refusal> {
        if head.headers.get(UPGRADE).is_none_or(|asked| asked != RELAY_PROTOCOL) {
            return Err(OutOfReach::NoRelay.into());
        }
        let (destination, mut permit) = self.policy.admit(&permit)?;
        audit.permitted(&permit);
        // So that anonymous callers cannot use up the slots of the API server and of scrapers.
        caller.admit_anonymous(self.connections.take(caller.source.ip()).ok_or(OutOfReach::NoSlot)?);
        let mut pipe = None;
        if let Destination::Pod(pod, port) = &destination {
            permit = audit.stream_starts(permit);
            let purpose = purpose(&destination, &caller.source.ip().to_string(), Span::Endless);
            pipe = Some(Box::new(self.open_pod(&permit, pod, *port, &purpose).await?));
        } else {
            // Each request on it has a record of its own, and a scraper dials anew after each failure.
            audit.mark_routine();
        }
        Ok(Connection { reach: self.clone(), permit, caller: caller.clone(), destination, pipe })
    }
}

impl Connection {
    /// Builds the 101, after which the connection is served.
    pub(crate) fn into_response(mut self, switch: Switch, mut audit: RequestAudit) -> Response<Body> {
        audit.answered(StatusCode::SWITCHING_PROTOCOLS);
        switch.then(|connection| async move {
            let place = format!("node {}: {}", self.permit.node(), self.destination);
            let silence = self.reach.limits.caller_silence;
            let ending = match self.pipe.take() {
                Some(pipe) => return carry(TokioIo::new(connection), *pipe, &place, silence, audit).await,
                None => self.serve_http(connection, &audit).await,
            };
            audit.end(ending);
        });
        let mut response = Response::new(whole(Bytes::new()));
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        response.headers_mut().insert(UPGRADE, HeaderValue::from_static(RELAY_PROTOCOL));
        response
    }

    async fn serve_http(&self, connection: Upgraded, audit: &RequestAudit) -> Ending {
        let service = service_fn(|request| Box::pin(self.answer(request, audit.inner("reachPort"))));
        let mut connection = pin!(
            Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(self.reach.limits.between_requests())
                .max_buf_size(MAX_HEAD)
                .serve_connection(connection, service)
        );
        let served = tokio::select! {
            biased;
            revocation = self.permit.revoked() => return Ending::Cut(revocation.to_string()),
            served = connection.as_mut() => served,
            () = self.caller.closing() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        match served {
            Err(error) if error.is_parse() => {
                Ending::Refused(format!("a node port carries only plain HTTP/1: {error}"))
            }
            Err(error) if !error.is_timeout() => Ending::Cancelled(error.to_string()),
            _ => Ending::Complete,
        }
    }

    async fn answer(
        &self,
        mut request: http::Request<Incoming>,
        mut audit: RequestAudit,
    ) -> hyper::Result<Response<Body>> {
        let switch = self.caller.switch(&mut request);
        let holder = self.caller.source.ip().to_string();
        let fetched = async { self.reach.fetch(&self.permit, &holder, plain_read(request)?, &mut audit).await };
        Ok(match fetched.await {
            Ok(answer) => answer.into_response(switch, audit),
            Err(refusal) => self.caller.refuse(audit, refusal, Form::Text),
        })
    }
}

/// Accepts only what a node port can carry.
fn plain_read(request: http::Request<Incoming>) -> Result<Request, OutOfReach> {
    let (head, body) = request.into_parts();
    // hyper's bound is on its buffer, which a single read can fill further.
    let fields: usize = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
    if head.uri.to_string().len() + fields > MAX_HEAD {
        return Err(OutOfReach::HeadTooLong(MAX_HEAD));
    }
    let is_read = matches!(head.method, Method::GET | Method::HEAD) && head.uri.path().starts_with('/');
    if !is_read || !body.is_end_stream() || head.headers.contains_key(UPGRADE) {
        return Err(OutOfReach::NoRead);
    }
    Ok(Request::at_real_address(&head))
}
