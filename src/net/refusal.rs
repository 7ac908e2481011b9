//! Telling a caller that dialled an edge's real address why it is refused, whatever protocol it speaks.

use std::time::Duration;

use http::StatusCode;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::time::timeout;

/// Enough for the longest usual method and the start of a path.
pub(crate) const OPENING_SIZE: usize = 12;
/// An HTTP client speaks first, and at once.
const OPENING_WAIT: Duration = Duration::from_millis(500);
/// Closing with unread input sends a reset, which would discard the answer on its way.
const LINGER: Duration = Duration::from_secs(2);

/// Answers a caller that speaks plain HTTP, and says whether it did. Any other caller must be reset. `opening` is
/// what has been read from it already.
pub(crate) async fn explain_refusal(
    caller: &mut (impl AsyncRead + AsyncWrite + Unpin),
    mut opening: Vec<u8>,
    status: StatusCode,
    reason: &str,
) -> bool {
    if opening.is_empty() {
        timeout(OPENING_WAIT, caller.read_buf(&mut opening)).await.ok();
    }
    let method = opening.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    if method == 0 || opening.get(method..method + 2) != Some(b" /") {
        return false;
    }
    let text = format!("edgegate: {reason}\n");
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n\
         Connection: close\r\nContent-Length: {}\r\n\r\n{text}",
        text.len()
    );
    let answering = async {
        caller.write_all(response.as_bytes()).await?;
        caller.shutdown().await?;
        copy(caller, &mut sink()).await
    };
    timeout(LINGER, answering).await.ok();
    true
}
