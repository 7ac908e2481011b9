//! Serving HTTP/2, which the API server prefers for logs and for the node proxy.
//!
//! This uses h2 without hyper, which would drop a cut body's last bytes along with its stream,
//! and has no deadline for a stream that is not read.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use h2::server::{Builder, SendResponse};
use h2::{Reason, SendStream};
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, DATE};
use http::{HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::debug;

use super::socket::CallerSocket;
use super::{Body, Caller, Handler};

/// As on a kubelet. Go opens another connection for more.
const STREAMS: u32 = 250;
/// Lower, because each stream holds memory and can cause a token review before the caller has authenticated.
const STREAMS_WITHOUT_CERTIFICATE: u32 = 8;
/// No route reads a request's body.
const RECEIVE_WINDOW: u32 = 65_535;
const SEND_BUFFER: usize = 128 << 10;
/// Streams that the caller has reset before we saw them. One more ends the connection.
const EARLY_RESETS: usize = STREAMS as usize;
/// Streams that we have had to reset for a breach of the protocol. One more ends the connection.
const FORCED_RESETS: usize = 100;

pub(super) async fn serve(socket: CallerSocket, caller: Arc<Caller>, handler: Arc<impl Handler>) -> anyhow::Result<()> {
    let preface = Builder::new()
        .max_concurrent_streams(if caller.has_certificate() { STREAMS } else { STREAMS_WITHOUT_CERTIFICATE })
        .max_header_list_size(caller.head_limit().try_into()?)
        .initial_window_size(RECEIVE_WINDOW)
        .initial_connection_window_size(RECEIVE_WINDOW)
        .max_send_buffer_size(SEND_BUFFER)
        .max_pending_accept_reset_streams(EARLY_RESETS)
        .max_local_error_reset_streams(Some(FORCED_RESETS))
        .handshake(socket);
    let strangers_deadline = Instant::now() + caller.idle_limit();
    let mut idle_until = strangers_deadline;
    let mut connection = timeout(caller.idle_limit(), preface).await??;
    let (mut streams, mut is_closing) = (FuturesUnordered::new(), false);
    loop {
        let should_close = tokio::select! {
            accepted = connection.accept() => {
                let Some((request, respond)) = accepted.transpose()? else { return Ok(()) };
                // Boxed, because an idle connection would otherwise keep room for one.
                streams.push(Box::pin(answer(request.map(drop), respond, &caller, &*handler)));
                continue;
            }
            Some(should_close) = streams.next() => should_close,
            () = sleep_until(strangers_deadline), if !caller.is_admitted() => match caller.is_admitted() {
                true => continue,
                false => bail!("the caller did not authenticate within limits.requestHead"),
            },
            () = caller.context.shutdown.draining.cancelled(), if !is_closing => true,
            () = sleep_until(idle_until), if streams.is_empty() => match is_closing {
                true => bail!("the caller did not answer our GOAWAY"),
                false => true,
            },
        };
        // Open streams go on. The connection ends after the last one.
        if should_close && !std::mem::replace(&mut is_closing, true) {
            connection.graceful_shutdown();
        }
        idle_until = Instant::now() + caller.idle_limit();
    }
}

/// Returns whether the connection should take no more requests, as with `Connection: close`. That
/// sends a caller whose node has moved to another replica back through the relay.
async fn answer(
    request: Request<()>,
    mut respond: SendResponse<Bytes>,
    caller: &Arc<Caller>,
    handler: &impl Handler,
) -> bool {
    let wants_body = request.method() != Method::HEAD;
    let (mut head, body) = tokio::select! {
        response = handler.handle(request, caller.clone()) => response.into_parts(),
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return false,
    };
    let should_close = head.headers.remove(CONNECTION).is_some();
    head.headers.extend(httpdate::fmt_http_date(SystemTime::now()).try_into().map(|date| (DATE, date)));
    if let Some(length @ 1..) = body.size_hint().exact() {
        head.headers.insert(CONTENT_LENGTH, length.into());
    }
    // edged leaves this out of some errors. A kubelet's HTTP/2 server fills it in.
    if head.status.is_client_error() && !body.is_end_stream() {
        head.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/plain; charset=utf-8"));
    }
    let has_body = wants_body && !body.is_end_stream();
    if let Ok(mut stream) = respond.send_response(Response::from_parts(head, ()), !has_body)
        && has_body
        && let Err(error) = send_body(body, &mut stream, caller.context.limits.caller_silence).await
    {
        debug!(peer = %caller.peer, "a stream ended: {error:#}");
        stream.send_reset(Reason::INTERNAL_ERROR);
    }
    should_close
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
                let piece = Piece { data: frame.into_data().unwrap_or_default(), _unwritten: unwritten.clone() };
                send_piece(Bytes::from_owner(piece), stream, silence).await?;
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

struct Piece {
    data: Bytes,
    _unwritten: mpsc::Sender<()>,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}
