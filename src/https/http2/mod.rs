//! Serving HTTP/2, which the API server prefers for logs and for the node proxy.
//!
//! This uses h2 without hyper, which would drop a cut body's last bytes along with its stream,
//! and has no deadline for a stream that is not read.

mod answer;
mod memo;
mod watched;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::bail;
use futures::StreamExt;
use futures::future::{MaybeDone, maybe_done};
use futures::stream::FuturesUnordered;
use h2::Reason;
use h2::server::Builder;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use self::answer::{Outcome, answer};
use self::memo::Replay;
use self::watched::{Notes, Watched};
use super::socket::CallerSocket;
use super::{Caller, Handler};
use crate::telemetry::Held;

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

pub(super) async fn serve(
    mut socket: CallerSocket,
    caller: Arc<Caller>,
    handler: Arc<impl Handler>,
) -> anyhow::Result<()> {
    let notes = Mutex::default();
    let mut closing = pin!(maybe_done(caller.closing()));
    let mut idle_until = Instant::now() + caller.idle_limit();
    let mut replay = Replay::default();
    loop {
        // Boxed, so that all of h2's state is freed while the connection rests. `memo.rs` says how that works.
        let busy = serve_until_idle(&mut socket, &notes, replay, idle_until, closing.as_mut(), &caller, &*handler);
        let Some(deadline) = Box::pin(busy).await? else { return Ok(()) };
        idle_until = deadline;
        let _resting = Held::new(&caller.context.metrics.resting_connections);
        tokio::select! {
            () = socket.readable() => {}
            () = sleep_until(idle_until) => {}
            () = &mut closing => {}
        }
        replay = notes.lock().memo.replay();
    }
}

fn settings(caller: &Caller) -> anyhow::Result<Builder> {
    let mut settings = Builder::new();
    settings
        .max_concurrent_streams(if caller.has_certificate() { STREAMS } else { STREAMS_WITHOUT_CERTIFICATE })
        .max_header_list_size(caller.head_limit().try_into()?)
        .header_table_size(0)
        .initial_window_size(RECEIVE_WINDOW)
        .initial_connection_window_size(RECEIVE_WINDOW)
        .max_send_buffer_size(SEND_BUFFER)
        .max_pending_accept_reset_streams(EARLY_RESETS)
        .max_local_error_reset_streams(Some(FORCED_RESETS));
    Ok(settings)
}

/// Returns until when the connection may stay idle, or `None` once it has ended.
async fn serve_until_idle(
    socket: &mut CallerSocket,
    notes: &Mutex<Notes>,
    replay: Replay,
    deadline: Instant,
    mut closing: Pin<&mut MaybeDone<impl Future<Output = ()>>>,
    caller: &Arc<Caller>,
    handler: &impl Handler,
) -> anyhow::Result<Option<Instant>> {
    let last_replayed = replay.last_stream;
    let preface = settings(caller)?.handshake(Watched::new(socket, notes, replay));
    let mut connection = timeout(caller.idle_limit(), preface).await??;
    // h2's answer to a replay is discarded by its length, so it must be written before any frame that is real.
    if let Poll::Ready(closed) = futures::poll!(poll_fn(|cx| connection.poll_closed(cx))) {
        return Ok(closed.map(|()| None)?);
    }
    // Each stream holds a clone while its answer is under way.
    let answering = Arc::new(());
    let mut streams = FuturesUnordered::new();
    let mut phase = Phase::Open { idle_until: deadline };
    loop {
        let may_rest = streams.is_empty()
            && phase.is_open()
            && caller.is_admitted()
            && closing.as_mut().output_mut().is_none()
            && Instant::now() < phase.deadline();
        let next_request = poll_fn(|cx| match connection.poll_accept(cx) {
            Poll::Pending if may_rest && !connection.has_streams() && notes.lock().is_at_rest() => Poll::Ready(None),
            accepted => accepted.map(Some),
        });
        let outcome = tokio::select! {
            accepted = next_request => {
                let Some(accepted) = accepted else { return Ok(Some(phase.deadline())) };
                let Some((request, mut respond)) = accepted.transpose()? else { return Ok(None) };
                match phase {
                    _ if respond.stream_id().as_u32() <= last_replayed => {}
                    Phase::Closing { last_request, .. } if Instant::now() >= last_request => {
                        respond.send_reset(Reason::REFUSED_STREAM);
                    }
                    _ => streams.push(answer(request.map(drop), respond, caller, handler, &answering)),
                }
                continue;
            }
            Some(outcome) = streams.next() => outcome,
            () = sleep_until(deadline), if !caller.is_admitted() => match caller.is_admitted() {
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
