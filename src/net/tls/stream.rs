//! A TLS connection that can be read and written.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustls::CommonState;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::records::{Outbound, Records, consume, invalid_data};

/// Two whole records.
const READ_SIZE: usize = 33 << 10;
/// The most that one write encrypts, and so the most that waits here for a slow peer.
const WRITE_SIZE: usize = 64 << 10;

/// The server's end of a TLS connection. What the socket does not take at once goes out with the next write or flush.
pub(crate) struct TlsStream<Io> {
    pub io: Io,
    pub(super) records: Box<Records>,
    has_closed: bool,
}

impl<Io: AsyncRead + AsyncWrite + Unpin> TlsStream<Io> {
    pub(super) async fn handshake(io: Io, mut records: Box<Records>, hello: Vec<u8>) -> Result<Self, (io::Error, Io)> {
        records.receive(&hello);
        drop(hello);
        let mut stream = Self { io, records, has_closed: false };
        match poll_fn(|cx| stream.poll_handshake(cx)).await {
            Ok(()) => Ok(stream),
            Err(error) => Err((error, stream.io)),
        }
    }

    /// Returns what the handshake agreed on.
    pub(crate) fn session(&self) -> &CommonState {
        self.records.session()
    }

    fn poll_handshake(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_send(cx))?;
            if !self.session().is_handshaking() {
                return Poll::Ready(Ok(()));
            }
            if self.records.has_peer_closed {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            ready!(self.poll_receive(cx))?;
        }
    }

    /// Reads the socket once. An end without TLS's own closing message is an error, since it may be a cut.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(failure) = self.records.failure.clone() {
            // The peer gets the alert if the socket has room for it.
            let _ = self.poll_send(cx);
            return Poll::Ready(Err(invalid_data(failure)));
        }
        #[expect(clippy::large_stack_arrays, reason = "on the heap, an idle connection would hold it")]
        let mut space = [MaybeUninit::uninit(); READ_SIZE];
        let mut received = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.io).poll_read(cx, &mut received))?;
        if received.filled().is_empty() {
            let cause = "the peer closed the connection without ending TLS";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause)));
        }
        self.records.receive(received.filled());
        Poll::Ready(Ok(()))
    }

    /// Ready when the socket has taken everything that is encrypted.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outgoing = &mut self.records.outgoing;
        while !outgoing.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, outgoing))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => consume(outgoing, written),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<Io: AsyncRead + AsyncWrite + Unpin> AsyncBufRead for TlsStream<Io> {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let stream = self.get_mut();
        while stream.records.plain.is_empty() && !stream.records.has_peer_closed {
            ready!(stream.poll_receive(cx))?;
        }
        Poll::Ready(Ok(&stream.records.plain))
    }

    fn consume(mut self: Pin<&mut Self>, size: usize) {
        consume(&mut self.records.plain, size);
    }
}

impl<Io: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<Io> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let plain = ready!(self.as_mut().poll_fill_buf(cx))?;
        let size = plain.len().min(buffer.remaining());
        buffer.put_slice(plain.split_at(size).0);
        self.consume(size);
        Poll::Ready(Ok(()))
    }
}

impl<Io: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TlsStream<Io> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        let taken = bytes.get(..WRITE_SIZE).unwrap_or(bytes);
        self.records.send(Outbound::Data(taken))?;
        let _ = self.poll_send(cx)?;
        Poll::Ready(Ok(taken.len()))
    }

    /// The slices are joined, so that a frame's head shares a record and a packet with its payload.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        let mut joined = Vec::with_capacity(slices.iter().map(|slice| slice.len()).sum::<usize>().min(WRITE_SIZE));
        for slice in slices {
            joined.extend_from_slice(slice.get(..WRITE_SIZE - joined.len()).unwrap_or(slice));
        }
        self.poll_write(cx, &joined)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // After a failure, the alert takes the place of the closing message.
        if !std::mem::replace(&mut self.has_closed, true) && self.records.failure.is_none() {
            self.records.send(Outbound::Close)?;
        }
        ready!(self.poll_send(cx))?;
        Poll::Ready(match ready!(Pin::new(&mut self.io).poll_shutdown(cx)) {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            closed => closed,
        })
    }
}
