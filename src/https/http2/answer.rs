//! Answering one request on an HTTP/2 stream.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, DATE};
use http::{HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::debug;

use crate::https::caller::SendAgain;
use crate::https::handler::ask;
use crate::https::{Body, Caller, Handler};
use crate::wire::holding;

/// What a stream's end means for its connection.
pub(super) enum Outcome {
    /// The caller gave up before it was known to have the right, so that earns the connection no time.
    Reset,
    Answered,
    /// It should take no more requests, as with `Connection: close`.
    Last,
}

pub(super) async fn answer(
    request: Request<()>,
    mut respond: SendResponse<Bytes>,
    caller: &Arc<Caller>,
    handler: &impl Handler,
    answering: &Arc<()>,
) -> Outcome {
    let wants_body = request.method() != Method::HEAD;
    let (mut head, body) = tokio::select! {
        response = ask(handler, request, caller) => response.into_parts(),
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return Outcome::Reset,
    };
    if head.extensions.get::<SendAgain>().is_some() {
        respond.send_reset(Reason::REFUSED_STREAM);
        return Outcome::Last;
    }
    let _answering = answering.clone();
    let outcome = if head.headers.remove(CONNECTION).is_some() { Outcome::Last } else { Outcome::Answered };
    head.headers.extend(httpdate::fmt_http_date(SystemTime::now()).try_into().map(|date| (DATE, date)));
    if let Some(length @ 1..) = body.size_hint().exact() {
        head.headers.insert(CONTENT_LENGTH, length.into());
    }
    // edged leaves this out of some errors. A kubelet's HTTP/2 server fills it in.
    if head.status.is_client_error() && !body.is_end_stream() {
        head.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/plain; charset=utf-8"));
    }
    let limits = &caller.context.limits;
    let has_body = wants_body && !body.is_end_stream();
    if let Ok(mut stream) = respond.send_response(Response::from_parts(head, ()), !has_body)
        && has_body
    {
        let sending = send_body(body, &mut stream, limits.caller_silence);
        let sent = match outcome {
            // A refusal is short, and a caller must not keep its connection by not taking it.
            Outcome::Last => {
                timeout(limits.request_head, sending).await.context("the caller stopped reading").flatten()
            }
            Outcome::Reset | Outcome::Answered => sending.await,
        };
        if let Err(error) = sent {
            debug!(peer = %caller.peer, "a stream ended: {error:#}");
            stream.send_reset(Reason::INTERNAL_ERROR);
        }
    }
    outcome
}

async fn send_body(mut body: Body, stream: &mut SendStream<Bytes>, silence: Duration) -> anyhow::Result<()> {
    // Each piece holds a sender, so the channel closes when h2 has written them all.
    let (unwritten, mut written) = mpsc::channel::<()>(1);
    let ending = loop {
        let next = tokio::select! {
            next = body.frame() => next,
            reason = poll_fn(|cx| stream.poll_reset(cx)) => bail!("the caller reset it: {}", reason?),
        };
        match next.transpose() {
            Ok(Some(frame)) => {
                send_piece(holding(frame.into_data().unwrap_or_default(), unwritten.clone()), stream, silence).await?;
            }
            Ok(None) => break Ok(stream.send_data(Bytes::new(), true)?),
            Err(cut) => break Err(cut.into()),
        }
    };
    // A reset discards what is still queued.
    drop((body, unwritten));
    timeout(silence, written.recv()).await.context("the caller stopped reading")?;
    ending
}

/// Queues only what the stream's window allows, so a stalled stream takes nothing from the others.
async fn send_piece(mut piece: Bytes, stream: &mut SendStream<Bytes>, silence: Duration) -> anyhow::Result<()> {
    while !piece.is_empty() {
        stream.reserve_capacity(piece.len());
        if stream.capacity() == 0 {
            let granted = timeout(silence, poll_fn(|cx| stream.poll_capacity(cx))).await;
            granted.context("the caller stopped reading")?.context("the caller reset it")??;
        }
        stream.send_data(piece.split_to(stream.capacity().min(piece.len())), false)?;
    }
    Ok(())
}
