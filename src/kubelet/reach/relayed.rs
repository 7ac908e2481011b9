//! A caller's connection to a node's or a pod's real address, which a relay carries inside its own.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::exchange::carry;
use super::pod_pipe::PodPipe;
use super::policy::Destination;
use super::{Reach, Request};
use crate::auth::Permit;
use crate::https::{Body, Refusal, RequestAudit, whole};
use crate::telemetry::{Decision, Ending};
use crate::wire::RELAY_PROTOCOL;

/// Anyone at the real address can make the gateway hold this much.
const MAX_HEAD: usize = 32 << 10;

pub(crate) enum Connection {
    Node(Arc<Reach>, Permit),
    /// With the words that name its end.
    Pod(Box<PodPipe>, String),
}

impl Connection {
    pub(crate) async fn open(
        reach: &Arc<Reach>,
        permit: Permit,
        head: &Parts,
        audit: &mut RequestAudit,
    ) -> Result<Self, Refusal> {
        if head.headers.get(UPGRADE).is_none_or(|asked| asked != RELAY_PROTOCOL) {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "this route is the relay's; use /reach instead"));
        }
        let destination = reach.policy.destination(&permit)?;
        audit.record.decision = Decision::Allow;
        let caller = audit.caller.clone();
        let place = reach.connections.take(caller.source.ip()).ok_or_else(|| {
            let message = "this address has its share of the connections that relays carry (limits.reachConnections)";
            Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })?;
        // So that anonymous callers cannot use up the places of the API server and of scrapers.
        caller.admit_anonymous(place);
        let Destination::Pod(pod, port) = &destination else { return Ok(Self::Node(reach.clone(), permit)) };
        audit.record_start();
        let pipe = reach.open_pod(&permit, pod, *port, true, &caller).await?;
        Ok(Self::Pod(Box::new(pipe), format!("node {}: {destination}", permit.node())))
    }

    pub(crate) fn into_response(self, upgrade: OnUpgrade, mut audit: RequestAudit) -> Response<Body> {
        audit.record.status = Some(StatusCode::SWITCHING_PROTOCOLS.as_u16());
        audit.caller.context.shutdown.tasks.clone().spawn(async move {
            match (upgrade.await, self) {
                (Ok(caller), Self::Node(reach, permit)) => serve_http(caller, &reach, &permit, audit).await,
                (Ok(caller), Self::Pod(pipe, place)) => carry(TokioIo::new(caller), *pipe, &place, audit).await,
                (Err(_), _) => {}
            }
        });
        let mut response = Response::new(whole(Bytes::new()));
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        response.headers_mut().insert(UPGRADE, HeaderValue::from_static(RELAY_PROTOCOL));
        response
    }
}

async fn serve_http(caller: Upgraded, reach: &Arc<Reach>, permit: &Permit, mut audit: RequestAudit) {
    let (outer, context) = (audit.caller.clone(), audit.caller.context.clone());
    let service = service_fn(|request| {
        let audit = audit.another("reachPort");
        Box::pin(async move { Ok::<_, Infallible>(answer(request, reach, permit, audit).await) })
    });
    let ending = {
        let mut connection = pin!(
            Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(context.limits.between_requests())
                .max_buf_size(MAX_HEAD)
                .serve_connection(caller, service)
        );
        let served = tokio::select! {
            served = connection.as_mut() => Ok(served),
            reason = reach.withdrawal(permit, &outer) => Err(reason),
            () = context.shutdown.draining.cancelled() => {
                connection.as_mut().graceful_shutdown();
                Ok(connection.await)
            }
        };
        match served {
            Err(reason) => (Ending::Cut, Some(reason)),
            Ok(Err(error)) if error.is_parse() => {
                (Ending::Refused, Some(format!("a node port carries only plain HTTP/1: {error}")))
            }
            Ok(Err(error)) if !error.is_timeout() => (Ending::Cancelled, Some(error.to_string())),
            Ok(_) => (Ending::Complete, None),
        }
    };
    audit.end(ending.0, ending.1);
}

async fn answer(
    mut request: http::Request<Incoming>,
    reach: &Arc<Reach>,
    permit: &Permit,
    mut audit: RequestAudit,
) -> Response<Body> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    // hyper's bound is on its buffer, which a single read can fill further.
    let size = head.uri.to_string().len()
        + head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum::<usize>();
    if size > MAX_HEAD {
        let message = format!("a node port takes a request's line and headers only up to {MAX_HEAD} bytes");
        return audit.refuse(Refusal::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, message), false);
    }
    let is_read = matches!(head.method, Method::GET | Method::HEAD) && head.uri.path().starts_with('/');
    if !is_read || !body.is_end_stream() || head.headers.contains_key(UPGRADE) {
        let message = "a node port carries only GET and HEAD, with no body and no upgrade; a labelled pod's port carries anything";
        return audit.refuse(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, message), false);
    }
    match reach.fetch(permit, Request::at_real_address(&head), &mut audit).await {
        Ok(answer) => answer.into_response(upgrade, audit),
        Err(refusal) => audit.refuse(refusal, false),
    }
}
