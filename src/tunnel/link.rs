//! The task that moves one tunnel's bytes and watches that the edge is alive.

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

use super::frame::{self, Decoder, Frame, FrameError, Opcode};
use super::inbox::{Cut, Inbox};
use super::message::{Kind, MAX_PREFIX, Message, MessageError};
use super::mux::NeverOpened;
use super::session::Session;
use super::socket::EdgeSocket;
use crate::telemetry::printable;

const READ_BATCH: usize = 128 << 10;
/// About one TLS record: the most that a keystroke waits behind in this process.
const WRITE_BATCH: usize = 16 << 10;
const PINGS_PER_SILENCE: u32 = 5;
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the edge closed the connection")]
    Closed,
    #[error("the edge closed the tunnel: {0}")]
    ClosedWith(String),
    #[error("the edge did not answer for {0:?}")]
    Silent(Duration),
    #[error("{0}")]
    Io(io::Error),
    #[error("the edge broke the protocol: {0}")]
    Frame(#[from] FrameError),
    #[error("the edge broke the protocol: {0}")]
    Message(#[from] MessageError),
    #[error("the edge broke the protocol: {0}")]
    Stream(#[from] NeverOpened),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

pub struct Link {
    io: TlsStream<EdgeSocket>,
    session: Arc<Session>,
    decoder: Decoder,
    // Both buffers are freed when empty: most tunnels are idle.
    input: BytesMut,
    output: BytesMut,
    pong: Option<Vec<u8>>,
    ping_sent: Option<Instant>,
    next_ping: Instant,
    last_heard: Instant,
    /// A stream whose backlog has no room left. While it is alone, the socket is not read.
    full: Option<(u64, Arc<Inbox>)>,
}

impl Link {
    pub fn new(io: TlsStream<EdgeSocket>, session: Arc<Session>) -> Self {
        let max_message = session.context.limits.tunnel_message.in_memory() + MAX_PREFIX;
        Self {
            io,
            decoder: Decoder::new(true, max_message),
            session,
            input: BytesMut::new(),
            output: BytesMut::new(),
            pong: None,
            ping_sent: None,
            next_ping: Instant::now(),
            last_heard: Instant::now(),
            full: None,
        }
    }

    /// Runs until the tunnel ends, and returns why it did.
    pub async fn run(&mut self) -> Arc<str> {
        match self.serve().await {
            Err(error) => self.session.end(&error.to_string()),
            Ok(reason) => {
                // Without their removes, idle streams would stay open on the edge.
                let farewell = async {
                    poll_fn(|cx| self.poll_write(cx)).await?;
                    self.io.shutdown().await
                };
                timeout(FAREWELL, farewell).await.ok();
                reason
            }
        }
    }

    async fn serve(&mut self) -> Result<Arc<str>, LinkError> {
        let session = self.session.clone();
        let mut alarm = pin!(sleep_until(self.next_ping));
        loop {
            if let Some((id, inbox)) = self.full.take() {
                self.make_room(id, inbox).await;
            }
            if self.full.is_none() {
                self.digest_input().await?;
            }
            if let Some(reason) = &session.state.lock().ended {
                return Ok(reason.clone());
            }
            let deadline = self.keep_time()?;
            if deadline < alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(deadline);
            }
            let full = self.full.as_ref().map(|(_, inbox)| inbox.clone());
            tokio::select! {
                read = poll_fn(|cx| self.poll_exchange(cx)) => read?,
                () = session.changed.notified() => {}
                () = &mut alarm => {}
                Some(()) = async { full?.progress().await; Some(()) } => {}
            }
        }
    }

    /// Does what is due, and returns when something next will be.
    fn keep_time(&mut self) -> Result<Instant, LinkError> {
        let (now, silence) = (Instant::now(), self.session.context.limits.tunnel_silence);
        let mut state = self.session.state.lock();
        state.pushing_back = self.full.is_some();
        if state.pushing_back {
            // Nothing is read or written meanwhile, so only TCP's own probes can find the edge gone.
            self.io.get_ref().0.check()?;
            self.last_heard = now;
        } else if now >= self.last_heard + silence {
            return Err(LinkError::Silent(silence));
        }
        if now >= self.next_ping {
            state.ping_wanted = true;
            self.next_ping = now + silence / PINGS_PER_SILENCE;
        }
        state.mux.expire(now);
        Ok(self.next_ping.min(self.last_heard + silence).min(state.mux.next_deadline().unwrap_or(self.next_ping)))
    }

    /// Writes what it can, and is ready when it has read something.
    fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _ = self.poll_write(cx)?;
        match self.full {
            None => self.poll_read(cx),
            Some(_) => Poll::Pending,
        }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let before = self.input.len();
        while self.input.len() - before < READ_BATCH {
            let size = match Pin::new(&mut self.io).poll_fill_buf(cx) {
                Poll::Ready(Ok(bytes @ [_, ..])) => {
                    self.input.extend_from_slice(bytes);
                    bytes.len()
                }
                // An end or an error shows again on the next call, after these bytes are digested.
                _ if self.input.len() > before => break,
                Poll::Ready(end) => return Poll::Ready(end.and(Err(io::ErrorKind::UnexpectedEof.into()))),
                Poll::Pending => return Poll::Pending,
            };
            Pin::new(&mut self.io).consume(size);
        }
        Poll::Ready(Ok(()))
    }

    /// Ready when there is nothing left to write.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while !self.output.is_empty() {
                let written = ready!(Pin::new(&mut self.io).poll_write(cx, &self.output))?;
                self.output.advance(written);
            }
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            self.gather_output();
            if self.output.is_empty() {
                self.output = BytesMut::new();
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn gather_output(&mut self) {
        if let Some(payload) = self.pong.take() {
            frame::encode(&mut self.output, Opcode::Pong, false, &[&payload]);
        }
        let mut state = self.session.state.lock();
        // A pong that times out inside a blocked write would break the edge's connection.
        if self.full.is_none() && std::mem::take(&mut state.ping_wanted) {
            frame::encode(&mut self.output, Opcode::Ping, false, &[]);
            self.ping_sent = Some(Instant::now());
        }
        while self.output.len() < WRITE_BATCH
            && let Some(message) = state.mux.next_message()
        {
            message.encode(&mut self.output, false);
        }
    }

    async fn digest_input(&mut self) -> Result<(), LinkError> {
        let mut heard = false;
        // The edge sends 256 bytes a message; joined, they cost one delivery and one wake-up.
        let mut run: Option<(u64, Vec<u8>)> = None;
        while let Some(frame) = self.decoder.decode(&mut self.input)? {
            let message = match frame {
                Frame::Data(bytes) => Message::decode(bytes.freeze())?,
                // The edge's pings go on while its reader is stuck, so they prove nothing.
                Frame::Ping(payload) => {
                    self.pong = Some(payload.to_vec());
                    continue;
                }
                Frame::Pong(_) => {
                    heard = true;
                    if let Some(sent) = self.ping_sent.take() {
                        self.session.state.lock().round_trip = Some(sent.elapsed());
                    }
                    continue;
                }
                Frame::Close => return self.deliver(run).await.and(Err(LinkError::Closed)),
            };
            heard = true;
            if let (Kind::Data, Some((id, joined))) = (message.kind, &mut run)
                && *id == message.id
            {
                joined.extend_from_slice(&message.payload);
                continue;
            }
            self.deliver(run.take()).await?;
            match message.kind {
                Kind::Data => run = Some((message.id, message.payload.to_vec())),
                Kind::Remove => {
                    let inbox = self.session.state.lock().mux.remove_from_edge(message.id)?;
                    self.full.take_if(|(id, _)| *id == message.id);
                    inbox.inspect(|(inbox, _)| inbox.finish(Ok(())));
                }
                Kind::Close => {
                    return Err(LinkError::ClosedWith(printable(&String::from_utf8_lossy(&message.payload))));
                }
                Kind::Open => return Err(MessageError::UnexpectedKind(Kind::Open as u64).into()),
            }
        }
        self.deliver(run).await?;
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        if heard {
            self.last_heard = Instant::now();
            self.session.answered.notify_waiters();
        }
        Ok(())
    }

    async fn deliver(&mut self, run: Option<(u64, Vec<u8>)>) -> Result<(), LinkError> {
        let Some((id, data)) = run else { return Ok(()) };
        let inbox = self.session.state.lock().mux.data_from_edge(id)?.map(|(inbox, _)| inbox.clone());
        if let Some(inbox) = inbox.filter(|inbox| inbox.put(data)) {
            self.make_room(id, inbox).await;
        }
        Ok(())
    }

    async fn make_room(&mut self, id: u64, inbox: Arc<Inbox>) {
        match inbox.spill().await {
            Ok(()) => {}
            Err(Cut::Overflow(_)) if self.session.state.lock().mux.attached() == 1 => self.full = Some((id, inbox)),
            Err(cut) => {
                inbox.discard(Err(cut));
                self.session.abandon(id);
            }
        }
    }
}
