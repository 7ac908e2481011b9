//! Carries one edge's tunnel to a gateway. TLS runs through untouched.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::time::Duration;

use anyhow::bail;
use futures::FutureExt;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::{Instant, timeout};
use tracing::debug;

use super::heartbeat::{Reachable, SILENCE};
use crate::net::{BatchedSocket, LinkBytes, MEASURE_BUSY, MEASURE_IDLE, UNSENT_LIMIT, detect_dead_peer, poll_piece};
use crate::wire::heartbeat::{Line, Usage};

/// The gateway gives a silent edge up sooner, unless it has stopped reading from it.
const EDGE_SILENCE: Duration = Duration::from_secs(50);
/// How often the edge's socket is checked while the gateway reads nothing.
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// Closing with unread input sends a reset, which would discard the gateway's last messages on their way.
const LINGER: Duration = Duration::from_secs(2);
/// A ping in its TLS record is shorter.
const LONGEST_PING: usize = 48;

struct Tunnel<'a> {
    /// Both directions use it, in one task.
    edge: Mutex<BatchedSocket>,
    gateway: &'a Reachable,
    meter: Mutex<Meter>,
}

struct Meter {
    bytes: LinkBytes,
    total: Usage,
    due: Instant,
}

/// Carries the tunnel until either end closes it, or the gateway falls silent.
pub(super) async fn carry(
    edge: TcpStream,
    peer: SocketAddr,
    mut socket: TcpStream,
    gateway: &Reachable,
) -> anyhow::Result<()> {
    detect_dead_peer(&edge, EDGE_SILENCE);
    SockRef::from(&edge).set_tcp_notsent_lowat(UNSENT_LIMIT).ok();
    SockRef::from(&socket).set_recv_buffer_size(UNSENT_LIMIT as usize).ok();
    let total = Usage { peer, to_edge: 0, from_edge: 0 };
    let meter = Mutex::new(Meter { bytes: LinkBytes::new(peer), total, due: Instant::now() });
    let tunnel = Tunnel { edge: Mutex::new(BatchedSocket::new(edge)), gateway, meter };
    let ended = tokio::select! {
        ended = tunnel.exchange(&mut socket) => Some(ended),
        () = gateway.silenced.cancelled() => None,
    };
    tunnel.report(&mut tunnel.meter.lock());
    if !matches!(ended, Some(Ok(()))) {
        // A gateway that has stopped reading would not see an orderly close.
        SockRef::from(&socket).set_linger(Some(Duration::ZERO)).ok();
    }
    match ended {
        None => bail!("the tunnel is ended, because the gateway at {} was silent for {SILENCE:?}", gateway.tunnel_port),
        Some(Err(error)) => debug!(%peer, "a tunnel ended: {error}"),
        Some(Ok(())) => {}
    }
    Ok(())
}

impl Tunnel<'_> {
    async fn exchange(&self, socket: &mut TcpStream) -> io::Result<()> {
        let (from_gateway, to_gateway) = socket.split();
        let mut down = pin!(self.to_edge(from_gateway));
        let mut up = pin!(self.to_gateway(to_gateway).fuse());
        // A write makes the socket forget who waits to read it, so the reader is always polled after the writer.
        loop {
            tokio::select! {
                biased;
                sent = &mut down => break sent?,
                received = &mut up => received?,
            }
        }
        if !futures::future::FusedFuture::is_terminated(&*up) {
            Box::pin(timeout(LINGER, up)).await.ok();
        }
        Ok(())
    }

    async fn to_edge(&self, mut gateway: ReadHalf<'_>) -> io::Result<()> {
        loop {
            let piece = poll_fn(|cx| poll_piece(Pin::new(&mut gateway), cx)).await?;
            if piece.is_empty() {
                return poll_fn(|cx| Pin::new(&mut *self.edge.lock()).poll_shutdown(cx)).await;
            }
            let mut sent = 0;
            while let Some(rest @ [_, ..]) = piece.get(sent..) {
                sent += poll_fn(|cx| Pin::new(&mut *self.edge.lock()).poll_write(cx, rest)).await?;
            }
            self.note(piece.len());
        }
    }

    async fn to_gateway(&self, mut gateway: WriteHalf<'_>) -> io::Result<()> {
        loop {
            let piece = poll_fn(|cx| poll_piece(Pin::new(&mut *self.edge.lock()), cx)).await?;
            if piece.is_empty() {
                return gateway.shutdown().await;
            }
            let mut writing = pin!(gateway.write_all(&piece));
            loop {
                match timeout(CHECK_EVERY, &mut writing).await {
                    Ok(written) => break written?,
                    Err(_) => self.edge.lock().check()?,
                }
            }
            self.note(piece.len());
        }
    }

    /// The edge's pings wake this task, so measuring needs no timer.
    fn note(&self, size: usize) {
        let now = Instant::now();
        let mut meter = self.meter.lock();
        if now >= meter.due {
            self.report(&mut meter);
            meter.due = now + MEASURE_IDLE;
        }
        if size > LONGEST_PING {
            meter.due = meter.due.min(now + MEASURE_BUSY);
        }
    }

    fn report(&self, meter: &mut Meter) {
        let [to_edge, from_edge] = self.edge.lock().measure(&mut meter.bytes);
        meter.total.to_edge += to_edge;
        meter.total.from_edge += from_edge;
        self.gateway.lines.try_send(Line::Usage(meter.total)).ok();
    }
}
