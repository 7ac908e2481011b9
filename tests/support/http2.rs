//! A caller that speaks HTTP/2, as the API server does for logs and the node proxy.

use bytes::Bytes;
use edgegate::internals::{Caller, Dial, Page};
use h2::RecvStream;
use h2::client::{Builder, SendRequest};
use http::{Request, Response};
use tokio::task::JoinHandle;

/// Go's client uses the same windows.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;

pub(crate) struct Http2 {
    host: String,
    pub requests: SendRequest<Bytes>,
    /// Finishes when the connection ends.
    pub connection: JoinHandle<Result<(), h2::Error>>,
}

impl Http2 {
    pub(crate) async fn connect(caller: &Caller, host: &str) -> anyhow::Result<Self> {
        Self::with_window(caller, host, CONNECTION_WINDOW).await
    }

    pub(crate) async fn with_window(caller: &Caller, host: &str, window: u32) -> anyhow::Result<Self> {
        let tls = caller.clone().offering(&["h2", "http/1.1"]).handshake(Dial::Host(host)).await?;
        anyhow::ensure!(tls.get_ref().1.alpn_protocol() == Some(b"h2"), "the gateway did not choose HTTP/2");
        let mut settings = Builder::new();
        settings.initial_window_size(STREAM_WINDOW).initial_connection_window_size(window);
        let (requests, connection) = settings.handshake(tls).await?;
        Ok(Self { host: host.into(), requests, connection: tokio::spawn(connection) })
    }

    pub(crate) async fn send(&self, path: &str, headers: &[(&str, &str)]) -> anyhow::Result<Response<RecvStream>> {
        let request = Request::get(format!("https://{}:10350{path}", self.host));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let (response, _) = self.requests.clone().ready().await?.send_request(request.body(())?, true)?;
        Ok(response.await?)
    }

    pub(crate) async fn get(&self, path: &str, headers: &[(&str, &str)]) -> anyhow::Result<Page> {
        let (head, body) = self.send(path, headers).await?.into_parts();
        let (text, ending) = read_to_end(body).await;
        Ok(ending.map(|()| Page { status: head.status, headers: head.headers, text })?)
    }
}

/// What arrived, and how the stream ended.
pub(crate) async fn read_to_end(mut body: RecvStream) -> (String, Result<(), h2::Error>) {
    let mut bytes = Vec::new();
    let reading = async {
        while let Some(data) = body.data().await.transpose()? {
            bytes.extend_from_slice(&data);
            body.flow_control().release_capacity(data.len())?;
        }
        Ok(())
    };
    let ending = reading.await;
    (String::from_utf8_lossy(&bytes).into(), ending)
}

impl Drop for Http2 {
    fn drop(&mut self) {
        self.connection.abort();
    }
}
