//! One GET on a connection that is already open.

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Body;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

/// The status of 100,000 nodes fits.
const MAX_BODY: usize = 128 << 20;

/// Sends one GET, and returns the status and the text of the answer.
pub(crate) async fn fetch(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    host: &str,
    path: &str,
) -> anyhow::Result<(StatusCode, String)> {
    let (mut requests, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    read_text(requests.send_request(Request::get(path).header("Host", host).body(Empty::<Bytes>::new())?).await?).await
}

/// Reads a response of a bounded size as text.
pub(crate) async fn read_text(
    response: Response<impl Body<Error: std::error::Error + Send + Sync + 'static>>,
) -> anyhow::Result<(StatusCode, String)> {
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_BODY).collect().await.map_err(anyhow::Error::from_boxed)?;
    Ok((status, String::from_utf8_lossy(&body.to_bytes()).into_owned()))
}
