//! What waits to be written to the caller of an upgraded stream.

use std::io;

use bytes::BytesMut;
use tokio::io::{AsyncWrite, AsyncWriteExt, WriteHalf};

/// The writing half of a caller's connection, with its buffer.
pub(crate) struct Outlet<Io> {
    pub writer: WriteHalf<Io>,
    pub pending: BytesMut,
    flushed: bool,
}

impl<Io: AsyncWrite> Outlet<Io> {
    /// Wraps the writing half.
    pub(crate) fn new(writer: WriteHalf<Io>) -> Self {
        Self { writer, pending: BytesMut::new(), flushed: true }
    }

    /// Says whether everything has been written and flushed.
    pub(crate) fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.flushed
    }

    /// Writes or flushes some of what waits. Safe to cancel.
    pub(crate) async fn advance(&mut self) -> io::Result<()> {
        if !self.pending.is_empty() {
            self.flushed = false;
            self.writer.write_all_buf(&mut self.pending).await?;
            self.pending = BytesMut::new();
        }
        self.writer.flush().await?;
        self.flushed = true;
        Ok(())
    }
}
