//! The task that reads and writes one tunnel's socket.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncBufRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::server::TlsStream;

use super::TunnelEnd;
use super::delivery::Delivery;
use super::liveness::Liveness;
use super::meter::LinkMeter;
use super::session::Session;
use crate::net::{BatchedSocket, LinkBytes, MEASURE_BUSY, MEASURE_IDLE};
use crate::telemetry::printable;
use crate::wire::tunnel::{Kind, MAX_PREFIX, Message, MessageError};
use crate::wire::websocket::{self, Decoder, Frame, Opcode, Side};

const READ_BATCH: usize = 128 << 10;
/// About one TLS record: the most that a keystroke waits behind in this process.
const WRITE_BATCH: usize = 16 << 10;
/// The Node can name the edge's old release for a moment after an upgrade.
const RELEASE_CHECK: Duration = Duration::from_mins(1);
const FAREWELL: Duration = Duration::from_millis(500);

pub(super) struct Link {
    tls: TlsStream<BatchedSocket>,
    session: Arc<Session>,
    decoder: Decoder,
    // Both buffers are freed when empty: most tunnels are idle.
    input: BytesMut,
    output: BytesMut,
    pong: Option<Vec<u8>>,
    needs_no_pong_until: Instant,
    liveness: Liveness,
    delivery: Delivery,
    /// `None` where a relay measures the edge's link.
    meter: Option<Arc<LinkMeter>>,
    bytes: LinkBytes,
    measure_at: Instant,
}

impl Link {
    pub(super) fn new(tls: TlsStream<BatchedSocket>, session: Arc<Session>, meter: Option<Arc<LinkMeter>>) -> Self {
        let max_message = session.context.limits.tunnel_message.in_memory() + MAX_PREFIX;
        // The first ping measures the round trip.
        session.state.lock().ping_wanted = true;
        Self {
            tls,
            decoder: Decoder::new(Side::Client, max_message),
            liveness: Liveness::new(session.context.limits.tunnel_silence, Instant::now()),
            delivery: Delivery::new(session.clone()),
            meter,
            bytes: LinkBytes::new(session.peer),
            measure_at: Instant::now(),
            session,
            input: BytesMut::new(),
            output: BytesMut::new(),
            pong: None,
            needs_no_pong_until: Instant::now(),
        }
    }

    /// Runs until the tunnel ends, and returns why it did.
    pub(super) async fn run(&mut self) -> TunnelEnd {
        let reason = match self.serve().await {
            Err(error) => self.session.end(error),
            Ok(reason) => {
                // Send the queued remove messages first, or idle streams would stay open on the edge.
                let farewell = async {
                    poll_fn(|cx| self.poll_write(cx)).await?;
                    self.tls.shutdown().await
                };
                timeout(FAREWELL, farewell).await.ok();
                reason
            }
        };
        self.measure();
        reason
    }

    fn measure(&mut self) {
        self.meter.iter().for_each(|meter| meter.add(self.tls.get_ref().0.measure(&mut self.bytes)));
    }

    /// Returns the reason if the gateway ended the tunnel, and fails if the edge or the link did.
    async fn serve(&mut self) -> Result<TunnelEnd, TunnelEnd> {
        let session = self.session.clone();
        let mut alarm = pin!(sleep_until(self.liveness.next_deadline()));
        loop {
            self.delivery.retry().await;
            if !self.delivery.is_blocked() {
                self.digest_input().await?;
            }
            if let Some(reason) = &session.state.lock().ended {
                return Ok(reason.clone());
            }
            let deadline = self.keep_time()?;
            if deadline != alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(deadline);
            }
            let full = self.delivery.blocked_by();
            tokio::select! {
                read = poll_fn(|cx| self.poll_exchange(cx)) => read?,
                () = session.changed.notified() => {}
                () = &mut alarm => {}
                Some(()) = async { full?.progress().await; Some(()) } => {}
            }
        }
    }

    /// Does what is due, and returns when something next will be.
    fn keep_time(&mut self) -> Result<Instant, TunnelEnd> {
        let now = Instant::now();
        // The edge's pings wake this task, so measuring needs no timer.
        if now >= self.measure_at {
            self.measure();
            self.measure_at = now + MEASURE_IDLE;
        }
        let mut state = self.session.state.lock();
        state.pushing_back = self.delivery.is_blocked();
        if state.pushing_back {
            // Nothing is read or written meanwhile, so only TCP's own probes can find the edge gone.
            self.tls.get_ref().0.check()?;
            self.liveness.heard_answer(now);
        } else if self.liveness.is_dead(now) {
            return Err(TunnelEnd::Silent(self.liveness.silence));
        }
        state.ping_wanted |= self.liveness.take_due_ping(now);
        if state.ping_wanted {
            self.liveness.wants_ping(now);
        }
        state.pinged_in_vain_since = self.liveness.pinged_in_vain_since;
        state.awaiting_since = self.liveness.awaiting_since;
        state.last_heard = Some(self.liveness.last_heard);
        state.mux.expire(now);
        Ok(state.mux.next_deadline().into_iter().fold(self.liveness.next_deadline(), Instant::min))
    }

    /// Writes what it can, and is ready when it has read something.
    fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _ = self.poll_write(cx)?;
        if self.delivery.is_blocked() { Poll::Pending } else { self.poll_read(cx) }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let before = self.input.len();
        while self.input.len() - before < READ_BATCH {
            let size = match Pin::new(&mut self.tls).poll_fill_buf(cx) {
                Poll::Ready(Ok(bytes @ [_, ..])) => {
                    self.input.extend_from_slice(bytes);
                    bytes.len()
                }
                // An end or an error shows again on the next call, after these bytes are digested.
                _ if self.input.len() > before => break,
                Poll::Ready(end) => return Poll::Ready(end.and(Err(io::ErrorKind::UnexpectedEof.into()))),
                Poll::Pending => return Poll::Pending,
            };
            Pin::new(&mut self.tls).consume(size);
        }
        Poll::Ready(Ok(()))
    }

    /// Ready when there is nothing left to write.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while !self.output.is_empty() {
                let written = ready!(Pin::new(&mut self.tls).poll_write(cx, &self.output))?;
                self.output.advance(written);
            }
            ready!(Pin::new(&mut self.tls).poll_flush(cx))?;
            self.gather_output();
            if self.output.is_empty() {
                self.output = BytesMut::new();
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn gather_output(&mut self) {
        if let Some(payload) = self.pong.take() {
            websocket::encode(&mut self.output, Opcode::Pong, Side::Server, &[&payload]);
        }
        let mut state = self.session.state.lock();
        // A pong that times out inside a blocked write would break the edge's connection.
        if !self.delivery.is_blocked() && std::mem::take(&mut state.ping_wanted) {
            websocket::encode(&mut self.output, Opcode::Ping, Side::Server, &[]);
            self.liveness.sent_ping(Instant::now());
        }
        while self.output.len() < WRITE_BATCH
            && let Some(message) = state.mux.next_message()
        {
            message.encode(&mut self.output, Side::Server);
            self.liveness.sent_message(Instant::now());
        }
        state.awaiting_since = self.liveness.awaiting_since;
    }

    async fn digest_input(&mut self) -> Result<(), TunnelEnd> {
        let mut has_answered = false;
        while let Some(frame) = self.decoder.decode(&mut self.input)? {
            has_answered |= !matches!(frame, Frame::Ping(_));
            match frame {
                Frame::Data(bytes) => self.take_message(Message::decode(bytes.freeze())?).await?,
                Frame::Ping(payload) => self.take_ping(&payload),
                Frame::Pong(_) => {
                    if let Some(round_trip) = self.liveness.got_pong() {
                        self.session.state.lock().round_trip = Some(round_trip);
                    }
                }
                Frame::Close => return self.fail(TunnelEnd::Closed).await,
            }
        }
        self.delivery.flush().await?;
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        if has_answered {
            let now = Instant::now();
            self.liveness.heard_answer(now);
            self.measure_at = self.measure_at.min(now + MEASURE_BUSY);
            self.session.state.lock().awaiting_since = None;
            self.session.answered.notify_waiters();
        }
        Ok(())
    }

    /// A pong and its acknowledgement are over a third of what an idle edge pays for.
    fn take_ping(&mut self, payload: &[u8]) {
        let now = Instant::now();
        self.liveness.heard_ping(now);
        if now >= self.needs_no_pong_until {
            match self.session.context.directory.node(self.session.node.as_str()) {
                Some(node) if node.ignores_pongs() => self.needs_no_pong_until = now + RELEASE_CHECK,
                _ => self.pong = Some(payload.to_vec()),
            }
        }
    }

    async fn take_message(&mut self, Message { id, kind, payload }: Message) -> Result<(), TunnelEnd> {
        match kind {
            Kind::Data => Ok(self.delivery.data(id, &payload).await?),
            Kind::Remove => Ok(self.delivery.end(id).await?),
            Kind::Close => self.fail(TunnelEnd::ClosedWith(printable(&String::from_utf8_lossy(&payload)).into())).await,
            Kind::Open => self.fail(MessageError::UnexpectedKind(Kind::Open as u64).into()).await,
        }
    }

    /// The data that came before the error is still delivered.
    async fn fail(&mut self, error: TunnelEnd) -> Result<(), TunnelEnd> {
        self.delivery.flush().await?;
        Err(error)
    }
}
