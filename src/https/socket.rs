//! A caller's connection, closed so that the caller loses no bytes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::server::TlsStream;

/// Closing with unread input sends a reset, which would discard the answer on its way.
const LINGER: Duration = Duration::from_secs(2);

/// After a failed handshake, so that the peer reads the alert and not a reset.
pub(super) async fn linger(mut socket: TcpStream) {
    socket.shutdown().await.ok();
    timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await.ok();
}

/// Whether the caller closed without ending TLS, as a killed process does. If so, dropping the socket resets it.
/// A FIN in answer would leave the relay's port in TIME_WAIT, and a scraper that exits leaves one for every node.
pub(super) fn resets_after(error: &io::Error, socket: &TcpStream) -> bool {
    error.kind() == io::ErrorKind::UnexpectedEof && socket.set_zero_linger().is_ok()
}

pub(super) struct CallerSocket {
    tls: TlsStream<TcpStream>,
    /// Bytes that were read ahead, and are read again first.
    pub read_ahead: Bytes,
    /// Notified whenever everything written so far has gone out.
    pub flushed: Arc<Notify>,
    linger: Option<Pin<Box<Sleep>>>,
    resets: bool,
}

impl CallerSocket {
    pub(super) fn new(tls: TlsStream<TcpStream>) -> Self {
        Self { tls, read_ahead: Bytes::new(), flushed: Arc::default(), linger: None, resets: false }
    }
}

impl AsyncRead for CallerSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.read_ahead.is_empty() {
            let read = ready!(Pin::new(&mut self.tls).poll_read(cx, buffer));
            self.resets |= read.as_ref().is_err_and(|error| resets_after(error, self.tls.get_ref().0));
            return Poll::Ready(read);
        }
        let size = self.read_ahead.len().min(buffer.remaining());
        buffer.put_slice(&self.read_ahead.split_to(size));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CallerSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tls).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tls).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.tls).poll_flush(cx))?;
        self.flushed.notify_waiters();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.resets {
            return Poll::Ready(Ok(()));
        }
        if self.linger.is_none() {
            ready!(Pin::new(&mut self.tls).poll_shutdown(cx))?;
        }
        let mut discarded = [0; 4096];
        while self.linger.get_or_insert_with(|| Box::pin(sleep(LINGER))).as_mut().poll(cx).is_pending() {
            let mut buffer = ReadBuf::new(&mut discarded);
            if ready!(Pin::new(self.tls.get_mut().0).poll_read(cx, &mut buffer)).is_err() || buffer.filled().is_empty()
            {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
