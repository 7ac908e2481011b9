//! Serving HTTP/2, which the API server prefers for logs and for the node proxy.
//!
//! This uses h2 without hyper, which would drop a cut body's last bytes along with its stream,
//! and has no deadline for a stream that is not read.

mod answer;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use h2::Reason;
use h2::server::Builder;
use tokio::time::{Instant, sleep_until, timeout};

use self::answer::{Outcome, answer};
use super::socket::CallerSocket;
use super::{Caller, Handler};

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

pub(super) async fn serve(socket: CallerSocket, caller: Arc<Caller>, handler: Arc<impl Handler>) -> anyhow::Result<()> {
    let first_request_by = Instant::now() + caller.idle_limit();
    // Boxed, so that the task keeps no room for the handshake once that is over.
    let mut connection = Box::pin(timeout(caller.idle_limit(), settings(&caller)?.handshake(socket))).await??;
    let mut closing = pin!(caller.closing());
    // Each stream holds a clone while its answer is under way.
    let answering = Arc::new(());
    let mut streams = FuturesUnordered::new();
    let mut phase = Phase::Open { idle_until: first_request_by };
    loop {
        let outcome = tokio::select! {
            accepted = connection.accept() => {
                let Some((request, mut respond)) = accepted.transpose()? else { return Ok(()) };
                match phase {
                    Phase::Closing { last_request, .. } if Instant::now() >= last_request => {
                        respond.send_reset(Reason::REFUSED_STREAM);
                    }
                    // Boxed, because the set keeps room for one stream even when it is empty.
                    _ => streams.push(Box::pin(answer(request.map(drop), respond, &caller, &*handler, &answering))),
                }
                continue;
            }
            Some(outcome) = streams.next() => outcome,
            () = sleep_until(first_request_by), if !caller.is_admitted() => match caller.is_admitted() {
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
