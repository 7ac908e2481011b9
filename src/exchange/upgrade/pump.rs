//! Moves an upgraded stream's bytes, and ends it so that the caller loses none.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use super::inlet::{CallerGone, Inlet};
use super::outlet::Outlet;
use super::{BadFrame, Splice};
use crate::auth::Revocation;
use crate::https::RequestAudit;
use crate::telemetry::{Ending, Traffic};
use crate::tunnel::{Cut, Stream};

const TICK: Duration = Duration::from_secs(5);
/// In time for a runtime that ends a stream after an idle minute, and no sooner: a ping that crosses the command's
/// end on the link can cost the last of its output.
/// With a `stream_idle_timeout` under 50 s in containerd, a quiet command fails.
pub(crate) const KEEPALIVE_AFTER: Duration = Duration::from_secs(40);

/// Decides on each port that a port-forward asks for, before the edge hears of it.
pub(crate) trait PortGuard: Send + Sync {
    /// An error ends the whole port-forward.
    fn admit(&self, port: u16) -> Result<(), Revocation>;
}

/// The edge's side of a stream that has switched protocols.
pub(crate) struct Upgraded {
    pub stream: Stream,
    pub splice: Splice,
    /// Whether kubectl can disconnect unnoticed, as it can when the API server translates WebSocket to SPDY.
    pub hides_its_client: bool,
    /// Set for a port-forward.
    pub ports: Option<Arc<dyn PortGuard>>,
    /// `limits.firstByte`.
    pub first_byte: Duration,
    /// `limits.callerSilence`.
    pub caller_silence: Duration,
}

/// Carries an upgraded stream until it ends, and records how it ended.
pub(crate) async fn carry(caller: impl AsyncRead + AsyncWrite, upgraded: Upgraded, mut audit: RequestAudit) {
    let Upgraded { stream, splice, hides_its_client, ports, first_byte, caller_silence } = upgraded;
    let (reader, writer) = tokio::io::split(caller);
    let inlet = Inlet::new(reader, stream.new_backlog());
    let mut pump = Pump { inlet, outlet: Outlet::new(writer), splice, ports, hides_its_client, said_goodbye: false };
    let cut = match pump.exchange(stream, first_byte, caller_silence, audit.traffic()).await {
        Ok(cut) => cut,
        Err(_) if pump.splice.has_outcome() => return audit.end(Ending::Complete),
        Err(gone) => return audit.end(Ending::Cancelled(gone.to_string())),
    };
    let before = pump.outlet.pending.len();
    let failure = match cut {
        Some(Break::Cut(cut @ Cut::TunnelEnded(_))) if pump.splice.leave_to_caller(&mut pump.outlet.pending) => {
            Some(cut.to_string())
        }
        cut => pump.splice.finish(cut.map(|cut| cut.to_string()), &mut pump.outlet.pending),
    };
    pump.said_goodbye = pump.splice.has_outcome() || pump.outlet.pending.len() > before;
    audit.end(failure.map_or(Ending::Complete, Ending::Cut));
    timeout(caller_silence, pump.linger()).await.ok();
}

/// Why the edge's side of an upgraded stream is over early.
#[derive(Debug, thiserror::Error)]
enum Break {
    #[error(transparent)]
    Cut(Cut),
    #[error("the node sent {0}")]
    Garbled(BadFrame),
    #[error("the node did not start the command within {0:?} (limits.firstByte); its link may be overloaded")]
    NotStarted(Duration),
    #[error("the command neither read its stdin nor wrote for {0:?} (limits.callerSilence)")]
    Stuck(Duration),
}

struct Pump<Io> {
    inlet: Inlet<Io>,
    outlet: Outlet<Io>,
    splice: Splice,
    ports: Option<Arc<dyn PortGuard>>,
    hides_its_client: bool,
    /// Whether the caller has been sent an ending, which makes it close.
    said_goodbye: bool,
}

impl<Io: AsyncRead + AsyncWrite> Pump<Io> {
    /// Runs until the edge's side is over, and returns why if it was cut.
    async fn exchange(
        &mut self,
        mut stream: Stream,
        patience: Duration,
        caller_silence: Duration,
        traffic: &Traffic,
    ) -> Result<Option<Break>, CallerGone> {
        let sender = stream.sender();
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut message = None;
        let mut count: fn(&Traffic, usize) = Traffic::count_to_edge;
        let mut last_sent = Instant::now();
        let mut arrived = Some(Bytes::new());
        let mut opening_since = None;
        loop {
            if let Some(bytes) = arrived.take() {
                let before = self.outlet.pending.len();
                if let Err(garbled) = self.splice.take_from_edge(bytes, &mut self.outlet.pending) {
                    return Ok(Some(Break::Garbled(garbled)));
                }
                traffic.count_to_caller(self.outlet.pending.len() - before);
                if self.splice.has_ended_early() {
                    return Ok(None);
                }
            }
            if message.is_none() {
                (message, count) = (self.splice.next_for_edge()?, Traffic::count_to_edge);
                for port in self.splice.take_ports() {
                    traffic.note_port(port);
                    if let Some(Err(revocation)) = self.ports.as_ref().map(|guard| guard.admit(port)) {
                        return Ok(Some(Break::Cut(Cut::Revoked(revocation))));
                    }
                }
            }
            if self.outlet.pending.is_empty() {
                self.splice.take_answers(&mut self.outlet.pending);
            }
            let held_up = message.is_some() || self.splice.is_out_of_credit();
            stream.note_input(self.splice.input_flow());
            tokio::select! {
                () = sender.send(message.clone().unwrap_or_default()), if message.is_some() => {
                    count(traffic, message.take().map_or(0, |sent| sent.len()));
                    last_sent = Instant::now();
                }
                read = self.inlet.advance((!held_up).then_some(&mut self.splice.from_caller)) => {
                    if let Err(cut) = read? {
                        return Ok(Some(Break::Cut(cut)));
                    }
                }
                received = stream.recv(), if self.outlet.pending.is_empty() => match received {
                    Ok(Some(bytes)) => arrived = Some(bytes),
                    Ok(None) => return Ok(None),
                    Err(cut) => return Ok(Some(Break::Cut(cut))),
                },
                written = self.outlet.advance(), if !self.outlet.is_idle() => written?,
                _ = ticks.tick() => {
                    // A runtime that has given up on a command's streams neither answers nor closes.
                    if self.splice.is_opening() && opening_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                        return Ok(Some(Break::NotStarted(patience)));
                    }
                    if self.hides_its_client && stream.stuck_for() >= caller_silence {
                        return Ok(Some(Break::Stuck(caller_silence)));
                    }
                    if self.hides_its_client {
                        self.inlet.note_stuck_for(stream.stuck_for());
                    }
                    if held_up {
                        // We are not reading from the caller, so we would not see it close. A write finds out.
                        self.splice.probe_caller();
                    } else if stream.quiet_for().min(last_sent.elapsed()) >= KEEPALIVE_AFTER {
                        (message, count) = (self.splice.keepalive(), Traffic::count_keepalive);
                    }
                }
            }
        }
    }

    /// Waits for the caller to close first. When we do, the API server closes toward its client,
    /// whose next ping draws a reset there and discards what the client has not read.
    async fn linger(&mut self) -> Result<(), CallerGone> {
        loop {
            self.splice.discard_from_caller(&mut self.outlet.pending)?;
            if self.outlet.is_idle() && (self.splice.caller_closed() || !self.said_goodbye) {
                return Ok(self.outlet.writer.shutdown().await?);
            }
            tokio::select! {
                read = self.inlet.advance(Some(&mut self.splice.from_caller)) => read?.map_err(std::io::Error::other)?,
                written = self.outlet.advance(), if !self.outlet.is_idle() => written?,
            }
        }
    }
}
