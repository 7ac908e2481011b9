//! A tunnel's socket, which reads bulk data in batches.
//!
//! The edge writes 256 bytes at a time, and being woken for each costs far more than the bytes
//! do. So during a bulk transfer the socket leaves the poller and is read on a timer. Any write
//! ends that for a while, since it may be a keystroke whose echo must not wait.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use super::LinkBytes;

const NAP: Duration = Duration::from_millis(8);
/// Reads are not batched for this long after a write, so that an echo is not delayed. On a link with a longer
/// round trip, the delay hardly matters.
const ALERT_AFTER_WRITE: Duration = Duration::from_millis(100);
/// This much within `BULK_WINDOW` is a bulk transfer.
const BULK_BYTES: usize = 16 << 10;
const BULK_WINDOW: Duration = Duration::from_millis(40);
const BATCH: usize = 128 << 10;
/// Keeps an upload from queueing in the kernel ahead of other streams' messages.
pub(crate) const UNSENT_LIMIT: u32 = 32 << 10;

/// The socket on which an edge's messages arrive.
pub(crate) struct BatchedSocket {
    mode: Mode,
    /// Exists only during a bulk transfer; `unread` is the part not yet handed on.
    batch: Vec<u8>,
    unread: std::ops::Range<usize>,
    last_write: Instant,
    window: (Instant, usize),
}

enum Mode {
    Alert(TcpStream),
    Napping(std::net::TcpStream, Pin<Box<Sleep>>),
    /// Changing modes failed.
    Broken,
}

impl BatchedSocket {
    /// Wraps a socket.
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self {
            mode: Mode::Alert(socket),
            batch: Vec::new(),
            unread: 0..0,
            last_write: Instant::now(),
            window: (Instant::now(), 0),
        }
    }

    /// The error that the next read or write would meet.
    pub(crate) fn check(&self) -> io::Result<()> {
        let pending = match &self.mode {
            Mode::Alert(socket) => socket.take_error()?,
            Mode::Napping(socket, _) => socket.take_error()?,
            Mode::Broken => Some(io::ErrorKind::NotConnected.into()),
        };
        pending.map_or(Ok(()), Err)
    }

    /// Returns the bytes sent and received since `bytes` was last brought up to date.
    pub(crate) fn measure(&self, bytes: &mut LinkBytes) -> [u64; 2] {
        match &self.mode {
            Mode::Alert(socket) => bytes.advance(socket),
            Mode::Napping(socket, _) => bytes.advance(socket),
            Mode::Broken => [0; 2],
        }
    }

    /// Whether a read would find the end at once. It is only asked during the handshake, before any nap.
    pub(crate) fn peer_has_closed(&self) -> bool {
        let Mode::Alert(socket) = &self.mode else { return false };
        matches!(SockRef::from(socket).peek(&mut [MaybeUninit::uninit()]), Ok(0))
    }

    fn alert(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        if !matches!(self.mode, Mode::Alert(_))
            && let Mode::Napping(socket, _) = std::mem::replace(&mut self.mode, Mode::Broken)
        {
            self.mode = Mode::Alert(TcpStream::from_std(socket)?);
        }
        match &mut self.mode {
            Mode::Alert(socket) => Ok(Pin::new(socket)),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn for_writing(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        self.last_write = Instant::now();
        self.alert()
    }

    fn nap_if_bulk(&mut self, just_read: usize) -> io::Result<()> {
        let now = Instant::now();
        if now > self.window.0 + BULK_WINDOW {
            self.window = (now, 0);
        }
        self.window.1 += just_read;
        if self.window.1 >= BULK_BYTES
            && now > self.last_write + ALERT_AFTER_WRITE
            && let Mode::Alert(socket) = std::mem::replace(&mut self.mode, Mode::Broken)
        {
            self.mode = Mode::Napping(socket.into_std()?, Box::pin(sleep(NAP)));
        }
        Ok(())
    }

    /// Ready once the nap has given a batch, or has ended because there was nothing to read.
    fn poll_nap(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Mode::Napping(socket, timer) = &mut self.mode else { return Poll::Ready(Ok(())) };
        ready!(timer.as_mut().poll(cx));
        self.batch.resize(BATCH, 0);
        match socket.read(&mut self.batch) {
            Ok(size @ 1..) => {
                self.unread = 0..size;
                if size < BATCH {
                    timer.as_mut().reset(Instant::now() + NAP);
                }
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Poll::Ready(Err(error)),
            _ => _ = self.alert()?,
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for BatchedSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            ready!(self.poll_nap(cx))?;
        }
        let size = self.unread.len().min(buffer.remaining());
        if let Some(bytes @ [_, ..]) = self.batch.get(self.unread.start..self.unread.start + size) {
            buffer.put_slice(bytes);
            self.unread.start += size;
            return Poll::Ready(Ok(()));
        }
        self.batch = Vec::new();
        let before = buffer.filled().len();
        ready!(self.alert()?.poll_read(cx, buffer))?;
        Poll::Ready(self.nap_if_bulk(buffer.filled().len() - before))
    }
}

impl AsyncWrite for BatchedSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.for_writing()?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// TCP has nothing to flush, and this must not end a nap.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.for_writing()?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn bulk_data_starts_a_nap_a_write_ends_it_and_no_byte_is_lost() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut edge = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut socket = BatchedSocket::new(listener.accept().await.unwrap().0);
        let sent = (0..800_000).flat_map(u32::to_be_bytes).collect::<Vec<_>>();
        let mut received = vec![0; 2 * BATCH + 1];
        let reading = async {
            socket.last_write -= ALERT_AFTER_WRITE * 2;
            let mut napped = false;
            for byte in received.chunks_mut(1000) {
                socket.read_exact(byte).await.unwrap();
                napped |= matches!(socket.mode, Mode::Napping(..));
            }
            socket.write_all(b"k").await.unwrap();
            assert!(napped && matches!(socket.mode, Mode::Alert(_)));
            socket.read_to_end(&mut received).await.unwrap();
        };
        let writing = async {
            edge.write_all(&sent).await.unwrap();
            edge.shutdown().await.unwrap();
        };
        tokio::join!(reading, writing);
        assert!(received == sent);
    }
}
