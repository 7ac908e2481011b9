//! Serving HTTP/1.1, which every upgrade uses.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::unfold;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::caller::SendAgain;
use super::first_head::FirstHead;
use super::handler::ask;
use super::socket::CallerSocket;
use super::{Body, Caller, Denial, Form, Handler};
use crate::telemetry::Asked;

/// hyper is given this request in place of one that is too long, so that it writes our refusal.
const STAND_IN: Bytes = Bytes::from_static(b"GET / HTTP/1.1\r\n\r\n");

pub(super) async fn serve(
    mut socket: CallerSocket,
    caller: Arc<Caller>,
    handler: Arc<impl Handler>,
) -> anyhow::Result<()> {
    let context = caller.context.clone();
    let reading = timeout(context.limits.request_head, FirstHead::read(&mut socket, caller.head_limit()));
    let first = tokio::select! {
        biased;
        first = reading => first,
        () = caller.closing() => return Ok(()),
    };
    let (read_ahead, long_query, is_too_long) = match first? {
        Ok(FirstHead::Read { bytes, query }) => (bytes, Mutex::new(query), false),
        Ok(FirstHead::TooLong) => (STAND_IN, Mutex::new(None), true),
        Err(ended) => {
            timeout(context.limits.request_head, socket.shutdown()).await.ok();
            return Err(ended.into());
        }
    };
    socket.read_ahead = read_ahead;
    let flushed = socket.flushed.clone();
    let answering = Arc::new(tokio::sync::Mutex::new(()));
    let service = service_fn(|mut request: Request<Incoming>| {
        if let Some(query) = long_query.lock().take() {
            request.extensions_mut().insert(query);
        }
        let handler = handler.clone();
        let caller = caller.clone();
        let flushed = flushed.clone();
        let answering = answering.clone();
        Box::pin(async move {
            let _answering = answering.lock().await;
            let response = match is_too_long {
                true => refuse_long_head(caller).await,
                false => ask(&*handler, request.map(drop), &caller).await,
            };
            // On an error, hyper closes the connection without an answer.
            anyhow::ensure!(response.extensions().get::<SendAgain>().is_none(), "it was passed on");
            Ok(response.map(|body| ending_apart(body, flushed)))
        })
    });
    // A caller that is refused loses its connection, so only known ones get the long wait.
    let mut connection = pin!(
        Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(context.limits.between_requests())
            .max_buf_size(caller.head_limit())
            .serve_connection(TokioIo::new(socket), service)
            .with_upgrades()
    );
    let served = tokio::select! {
        biased;
        served = connection.as_mut() => served,
        // Once told to close, hyper would put `Connection: close` into a 101.
        () = async { caller.closing().await; drop(answering.lock().await) } => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if served.as_ref().is_err_and(hyper::Error::is_parse_too_large) {
        // hyper has answered already, so this only leaves the audit line.
        refuse_long_head(caller.clone()).await;
    }
    Ok(served?)
}

async fn refuse_long_head(caller: Arc<Caller>) -> Response<Body> {
    let mut audit = caller.audit(Asked::route("unknown"));
    caller.authenticate(&HeaderMap::new()).await.inspect(|identity| audit.authenticated(identity)).ok();
    // Only an exec has a reason to be this long, so it gets the form that kubectl shows for upgrades.
    caller.refuse(audit, Denial::HeadTooLong(caller.head_limit()), Form::Status)
}

/// Holds back a streamed body's end, or its cut, until the last data has gone out.
///
/// The API server drops the bytes of a read that also reports the end, when it passes a log to a
/// WebSocket. Go reads one TLS record at a time, so an end in a record of its own is safe.
fn ending_apart(body: Body, flushed: Arc<Notify>) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let frames = unfold((body, flushed), async |(mut body, flushed)| {
        let next = body.frame().await;
        if !matches!(next, Some(Ok(_))) {
            flushed.notified().await;
        }
        Some((next?, (body, flushed)))
    });
    StreamBody::new(frames).boxed_unsync()
}
