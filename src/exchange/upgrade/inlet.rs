//! What the caller of an upgraded stream sends.
//!
//! When the API server translates kubectl's WebSocket, it sees kubectl close only after it has passed on all the
//! stdin before that. So a command that does not read would keep its stream long after kubectl had gone. To find
//! out, the gateway now and then reads ahead into the spool.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, ReadHalf};

use super::{BadFrame, PIECE};
use crate::tunnel::{Backlog, Cut};

/// How long stdin is stuck before the first read ahead. The wait triples for each further one.
const FIRST_READ_AHEAD: Duration = Duration::from_secs(7);
/// What the sockets between kubectl and the gateway can hold. Linux grows one receive buffer to 32 MiB.
const READ_AHEAD: usize = 48 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum CallerGone {
    #[error("the caller closed the connection")]
    Closed,
    #[error("the caller's connection failed: {0}")]
    Io(#[from] io::Error),
    #[error("the caller sent {0}")]
    Garbled(#[from] BadFrame),
}

pub(super) struct Inlet<Io> {
    reader: ReadHalf<Io>,
    ahead: Backlog,
    /// How many more bytes may be read ahead.
    allowance: usize,
    next_read_ahead: Duration,
}

impl<Io: AsyncRead> Inlet<Io> {
    pub(super) fn new(reader: ReadHalf<Io>, ahead: Backlog) -> Self {
        Self { reader, ahead, allowance: 0, next_read_ahead: FIRST_READ_AHEAD }
    }

    pub(super) fn note_stuck_for(&mut self, stuck_for: Duration) {
        if stuck_for >= self.next_read_ahead {
            self.allowance = READ_AHEAD;
            self.next_read_ahead *= 3;
        }
    }

    /// Adds the next bytes to `input`, or reads ahead if there is no room there. The inner error says that the
    /// spool has lost bytes. Safe to cancel.
    pub(super) async fn advance(&mut self, input: Option<&mut BytesMut>) -> Result<Result<(), Cut>, CallerGone> {
        match input {
            Some(input) if self.ahead.is_empty() => read(&mut self.reader, input).await?,
            Some(input) => return Ok(self.ahead.pop().await.map(|bytes| input.extend_from_slice(&bytes))),
            None if self.allowance == 0 => std::future::pending().await,
            None => {
                let mut bytes = BytesMut::with_capacity(PIECE);
                read(&mut self.reader, &mut bytes).await?;
                self.allowance = self.allowance.saturating_sub(bytes.len());
                if !self.ahead.push(bytes.into()).await {
                    self.allowance = 0;
                }
            }
        }
        Ok(Ok(()))
    }
}

async fn read(reader: &mut (impl AsyncRead + Unpin), input: &mut BytesMut) -> Result<(), CallerGone> {
    // A shell's keystrokes need little room; a buffer that filled up gets more.
    input.reserve(if input.is_empty() { 1024 } else { 2 * PIECE });
    match reader.read_buf(input).await {
        Ok(1..) => Ok(()),
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error.into()),
        _ => Err(CallerGone::Closed),
    }
}
