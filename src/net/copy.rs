//! Copying from one connection to another, with no buffer while nothing flows.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

const READ_SIZE: usize = 64 << 10;

/// Copies until `from` ends. `tokio::io::copy` would hold its buffer for the connection's whole life.
pub(crate) async fn copy(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    loop {
        let piece = poll_fn(|cx| poll_piece(Pin::new(from), cx)).await?;
        if piece.is_empty() {
            return Ok(());
        }
        to.write_all(&piece).await?;
        to.flush().await?;
    }
}

/// Reads what has arrived, which is nothing at the end.
pub(crate) fn poll_piece(from: Pin<&mut impl AsyncRead>, cx: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
    #[expect(clippy::large_stack_arrays, reason = "on the heap, an idle connection would hold it")]
    let mut space = [MaybeUninit::uninit(); READ_SIZE];
    let mut piece = ReadBuf::uninit(&mut space);
    ready!(from.poll_read(cx, &mut piece))?;
    Poll::Ready(Ok(piece.filled().into()))
}
