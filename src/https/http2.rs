//! Serving HTTP/2, which the API server prefers for logs and for the node proxy.
//!
//! This uses h2 without hyper, which would drop a cut body's last bytes along with its stream,
//! and has no deadline for a stream that is not read.

use std::future::poll_fn;
use std::pin::pin;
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
use crate::wire::holding;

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
/// How long the last stream's end may take to go out.
const LAST_FRAMES: Duration = Duration::from_secs(2);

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
    let mut connection = timeout(caller.idle_limit(), preface).await??;
    // Each stream holds a clone while its answer is under way.
    let answering = Arc::new(());
    let mut streams = FuturesUnordered::new();
    let mut phase = Phase::Open { idle_until: strangers_deadline };
    let mut closing = pin!(caller.closing());
    loop {
        let outcome = tokio::select! {
            accepted = connection.accept() => {
                let Some((request, mut respond)) = accepted.transpose()? else { return Ok(()) };
                match phase {
                    Phase::Closing { last_request, .. } if Instant::now() >= last_request => {
                        respond.send_reset(Reason::REFUSED_STREAM);
                    }
                    // Boxed, because an idle connection would otherwise keep room for one.
                    _ => streams.push(Box::pin(answer(request.map(drop), respond, &caller, &*handler, &answering))),
                }
                continue;
            }
            Some(outcome) = streams.next() => outcome,
            () = sleep_until(strangers_deadline), if !caller.is_admitted() => match caller.is_admitted() {
                true => continue,
                false => bail!("no request was authorized within limits.requestHead"),
            },
            () = &mut closing, if phase.is_open() => Outcome::Last,
            () = sleep_until(phase.deadline()), if phase.is_open() || streams.is_empty() => match phase {
                Phase::Closing { .. } => bail!("the caller did not answer our GOAWAY"),
                Phase::Open { .. } if Arc::strong_count(&answering) > 1 => Outcome::Answered,
                Phase::Open { .. } => Outcome::Last,
            },
        };
        let now = Instant::now();
        match (&mut phase, outcome) {
            (Phase::Open { .. }, Outcome::Reset) => {}
            (Phase::Open { idle_until }, Outcome::Answered) => *idle_until = now + caller.idle_limit(),
            // Open streams go on. The connection ends after the last one.
            (Phase::Open { .. }, Outcome::Last) => {
                connection.graceful_shutdown();
                let last_request = now + caller.context.limits.request_head;
                phase = Phase::Closing { last_request, close_at: last_request };
            }
            (Phase::Closing { close_at, .. }, _) => *close_at = (*close_at).max(now + LAST_FRAMES),
        }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Open {
        idle_until: Instant,
    },
    /// A caller can ignore our GOAWAY, so its further requests are refused after a fixed time.
    Closing {
        last_request: Instant,
        close_at: Instant,
    },
}

impl Phase {
    fn is_open(self) -> bool {
        matches!(self, Self::Open { .. })
    }

    fn deadline(self) -> Instant {
        let (Self::Open { idle_until: deadline } | Self::Closing { close_at: deadline, .. }) = self;
        deadline
    }
}

/// What a stream's end means for its connection.
enum Outcome {
    /// The caller gave up before it was known to have the right, so that earns the connection no time.
    Reset,
    Answered,
    /// It should take no more requests, as with `Connection: close`. That sends a caller whose node has moved to
    /// another replica back through the relay.
    Last,
}

async fn answer(
    request: Request<()>,
    mut respond: SendResponse<Bytes>,
    caller: &Arc<Caller>,
    handler: &impl Handler,
    answering: &Arc<()>,
) -> Outcome {
    let wants_body = request.method() != Method::HEAD;
    let (mut head, body) = tokio::select! {
        response = caller.ask(handler, request) => response.into_parts(),
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return Outcome::Reset,
    };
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
