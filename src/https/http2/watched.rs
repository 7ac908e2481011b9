//! The socket as h2 sees it: a replay comes first, and all that really passes is noted in the memo.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::memo::{Memo, Replay};
use crate::https::socket::CallerSocket;

/// What has passed on a connection, and whether h2 is holding any of it.
#[derive(Default)]
pub(super) struct Notes {
    pub memo: Memo,
    has_read_all: bool,
    has_flushed: bool,
}

impl Notes {
    pub(super) fn is_at_rest(&self) -> bool {
        self.has_read_all && self.has_flushed && self.memo.can_replay()
    }
}

pub(super) struct Watched<'a> {
    socket: &'a mut CallerSocket,
    notes: &'a Mutex<Notes>,
    replay: Bytes,
    to_discard: usize,
}

impl<'a> Watched<'a> {
    pub(super) fn new(socket: &'a mut CallerSocket, notes: &'a Mutex<Notes>, replay: Replay) -> Self {
        Self { socket, notes, replay: replay.frames.into(), to_discard: replay.answer_size }
    }
}

impl AsyncRead for Watched<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut notes = self.notes.lock();
        notes.has_read_all = false;
        if !self.replay.is_empty() {
            let size = self.replay.len().min(buffer.remaining());
            buffer.put_slice(&self.replay.split_to(size));
            return Poll::Ready(Ok(()));
        }
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(cx, buffer);
        notes.has_read_all = read.is_pending();
        notes.memo.note_inbound(buffer.filled().split_at(before).1);
        read
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut notes = self.notes.lock();
        notes.has_flushed = false;
        if self.to_discard > 0 {
            let discarded = self.to_discard.min(slices.iter().map(|slice| slice.len()).sum());
            self.to_discard -= discarded;
            return Poll::Ready(Ok(discarded));
        }
        let written = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, slices))?;
        slices.iter().fold(written, |left, slice| {
            let size = left.min(slice.len());
            notes.memo.note_outbound(slice.split_at(size).0);
            left - size
        });
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.socket).poll_flush(cx);
        self.notes.lock().has_flushed = flushed.is_ready();
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.notes.lock().has_flushed = false;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
