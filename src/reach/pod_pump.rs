//! Moves a relayed connection's bytes to and from a pod.
//!
//! A clean end closes the relay's TLS session properly. A cut does not, and the relay then resets its caller.
//!
//! The runtime does not pass a half-close on. It closes the whole connection a second later, even in the middle of
//! an answer. So a caller's half-close is held back until the pod has gone quiet.

use std::time::Duration;

use anyhow::anyhow;
use bytes::BytesMut;
use http::StatusCode;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until};

use super::pod_pipe::PodPipe;
use crate::exchange::{KEEPALIVE_AFTER, Outlet};
use crate::https::RequestAudit;
use crate::net::{OPENING_SIZE, explain_refusal};
use crate::telemetry::{Ending, Traffic};
use crate::tunnel::Flow;
use crate::wire::spdy::PIECE;

const TICK: Duration = Duration::from_secs(5);
const QUIET_AFTER_ANSWER: Duration = Duration::from_secs(2);
const QUIET_WITHOUT_ANSWER: Duration = Duration::from_secs(10);
/// An end this long after the half-close is the runtime's doing, and not the pod's.
const RUNTIME_GRACE: Duration = Duration::from_millis(900);
const ENDED_BY_RUNTIME: &str = "the runtime ended the connection a second after the caller's half-close";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    Open,
    HeldBack,
    Closed(Instant),
}

enum Failure {
    Caller(std::io::Error),
    Edge(anyhow::Error),
    /// The pod was quiet, but nothing shows that its answer was whole.
    HalfClose,
}

struct Pump<Io> {
    reader: ReadHalf<Io>,
    outlet: Outlet<Io>,
    /// The caller's first bytes, which show whether it speaks HTTP.
    opening: Vec<u8>,
}

pub(super) async fn carry(
    caller: impl AsyncRead + AsyncWrite + Unpin,
    pipe: PodPipe,
    place: &str,
    silence: Duration,
    mut audit: RequestAudit,
) {
    let (reader, writer) = tokio::io::split(caller);
    let mut pump = Pump { reader, outlet: Outlet::new(writer), opening: Vec::new() };
    match pump.run(pipe, silence, audit.traffic()).await {
        Ok(()) => {
            audit.end(Ending::Complete);
            pump.outlet.writer.shutdown().await.ok();
        }
        Err(Failure::Caller(error)) => audit.end(Ending::Cancelled(format!("the caller's connection failed: {error}"))),
        Err(Failure::HalfClose) => audit.end(Ending::Cancelled(ENDED_BY_RUNTIME.into())),
        Err(Failure::Edge(problem)) if audit.traffic().has_answered() => {
            audit.end(Ending::Cut(format!("{place}: {problem}")))
        }
        Err(Failure::Edge(problem)) => {
            let reason = format!("{place}: {problem}");
            audit.end(Ending::Failed(reason.clone()));
            let mut caller = pump.reader.unsplit(pump.outlet.writer);
            explain_refusal(&mut caller, pump.opening, StatusCode::BAD_GATEWAY, &reason).await;
        }
    }
}

impl<Io: AsyncRead + AsyncWrite> Pump<Io> {
    async fn run(&mut self, mut pipe: PodPipe, silence: Duration, traffic: &Traffic) -> Result<(), Failure> {
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut input = Input::Open;
        let mut buffer = BytesMut::new();
        let mut last_moved = Instant::now();
        let mut answered_at = None;
        let mut cut = None;
        loop {
            if self.outlet.pending.is_empty() {
                self.outlet.pending = pipe.take_output();
                traffic.count_to_caller(self.outlet.pending.len());
                answered_at = if self.outlet.pending.is_empty() { answered_at } else { Some(Instant::now()) };
            }
            let has_ended = cut.is_some() || pipe.ending().is_some();
            if has_ended && self.outlet.is_idle() {
                cut.map(Err).or_else(|| pipe.ending()).transpose().map_err(Failure::Edge)?;
                return match input {
                    Input::Closed(closed) if closed.elapsed() >= RUNTIME_GRACE => {
                        let was_answering = answered_at.is_some_and(|last| last > closed);
                        Err(if was_answering { Failure::Edge(anyhow!(ENDED_BY_RUNTIME)) } else { Failure::HalfClose })
                    }
                    _ => Ok(()),
                };
            }
            let quiet_at = last_moved + if answered_at.is_some() { QUIET_AFTER_ANSWER } else { QUIET_WITHOUT_ANSWER };
            let has_room = pipe.has_room() && !has_ended;
            let output = if self.outlet.pending.is_empty() { Flow::Free } else { Flow::Blocked };
            // An idle connection needs little room; one that filled the buffer gets more.
            buffer.reserve(1024);
            tokio::select! {
                read = self.reader.read_buf(&mut buffer), if has_room && input == Input::Open => {
                    if read.map_err(Failure::Caller)? == 0 {
                        input = Input::HeldBack;
                    } else {
                        self.opening.extend(buffer.iter().take(OPENING_SIZE - self.opening.len()));
                        traffic.count_to_edge(buffer.len());
                        pipe.write(&buffer);
                        buffer = BytesMut::with_capacity(if buffer.len() >= 1024 { PIECE } else { 0 });
                        answered_at = None;
                    }
                }
                advanced = pipe.advance(output), if !has_ended => cut = advanced.err(),
                written = self.outlet.advance(), if !self.outlet.is_idle() => written.map_err(Failure::Caller)?,
                () = sleep_until(quiet_at), if input == Input::HeldBack && has_room && self.outlet.is_idle() => {
                    pipe.close();
                    input = Input::Closed(Instant::now());
                }
                _ = ticks.tick() => {
                    if pipe.stuck_for() >= silence {
                        return Err(Failure::Edge(anyhow!("it neither read nor wrote for {silence:?} (limits.callerSilence)")));
                    }
                    if last_moved.elapsed() < KEEPALIVE_AFTER {
                        continue;
                    }
                    pipe.keep_alive().map_err(Failure::Edge)?;
                }
            }
            last_moved = Instant::now();
        }
    }
}
