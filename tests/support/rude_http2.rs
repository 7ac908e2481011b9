//! An HTTP/2 caller that misbehaves: it answers no PING, ignores GOAWAY, opens no window, and resets what it likes.

use bytes::BufMut;
use edgegate::internals::{Caller, Dial};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const END_STREAM_AND_HEADERS: u8 = 0b101;
const INITIAL_WINDOW_SIZE: u16 = 4;
const CANCEL: u32 = 8;

pub(crate) struct RudeHttp2 {
    tls: TlsStream<TcpStream>,
    next_stream: u32,
}

impl RudeHttp2 {
    /// Every stream's window is zero, so no answer's body can be sent.
    pub(crate) async fn connect(caller: &Caller, host: &str) -> anyhow::Result<Self> {
        let mut tls = caller.clone().offering(&["h2"]).handshake(Dial::Host(host)).await?;
        tls.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await?;
        let mut connection = Self { tls, next_stream: 1 };
        connection.send(SETTINGS, 0, 0, &[&INITIAL_WINDOW_SIZE.to_be_bytes()[..], &[0; 4]].concat()).await?;
        Ok(connection)
    }

    /// Returns the stream, without waiting for its answer.
    pub(crate) async fn get(&mut self, path: &str, token: &str) -> anyhow::Result<u32> {
        let mut block = Vec::new();
        let bearer = format!("Bearer {token}");
        for (name, value) in [(":method", "GET"), (":scheme", "https"), (":path", path), ("authorization", &bearer)] {
            // A literal field, of which both parts are under 127 bytes.
            block.push(0);
            for text in [name, value] {
                block.push(text.len().try_into()?);
                block.put(text.as_bytes());
            }
        }
        self.ask(&block).await
    }

    pub(crate) async fn ask(&mut self, header_block: &[u8]) -> anyhow::Result<u32> {
        let stream = self.next_stream;
        self.next_stream += 2;
        self.send(HEADERS, END_STREAM_AND_HEADERS, stream, header_block).await.map(|()| stream)
    }

    pub(crate) async fn reset(&mut self, stream: u32) -> anyhow::Result<()> {
        self.send(RST_STREAM, 0, stream, &CANCEL.to_be_bytes()).await
    }

    /// Waits for the head of that stream's answer, and returns its first byte, or `None` for a reset.
    pub(crate) async fn answered(&mut self, stream: u32) -> anyhow::Result<Option<u8>> {
        loop {
            let mut head = [0; 9];
            self.tls.read_exact(&mut head).await?;
            let [high, middle, low, kind, _, id @ ..] = head;
            let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]).try_into()?];
            self.tls.read_exact(&mut payload).await?;
            if [HEADERS, RST_STREAM].contains(&kind) && u32::from_be_bytes(id) == stream {
                return Ok((kind == HEADERS).then(|| payload[0]));
            }
        }
    }

    async fn send(&mut self, kind: u8, flags: u8, stream: u32, body: &[u8]) -> anyhow::Result<()> {
        let mut frame = Vec::new();
        frame.put_uint(body.len() as u64, 3);
        frame.extend([kind, flags].iter().chain(&stream.to_be_bytes()).chain(body));
        self.tls.write_all(&frame).await?;
        Ok(self.tls.flush().await?)
    }
}
