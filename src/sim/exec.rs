//! The client's side of exec, over SPDY or WebSocket.

use anyhow::{Context, bail};
use bytes::{Buf, Bytes, BytesMut};
use http::StatusCode;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::{Connection, Page};
use crate::wire::Protocol;
use crate::wire::spdy::{self, PING, RST_STREAM, SYN_REPLY};
use crate::wire::websocket::{self, Frame, Side};

// WebSocket channels.
pub(super) const STDIN: u8 = 0;
pub(super) const STDOUT: u8 = 1;
pub(super) const ERROR: u8 = 3;
pub(super) const STREAM_CLOSE: u8 = 255;

const ERROR_STREAM: u32 = 1;
const STDIN_STREAM: u32 = 3;
const STDOUT_STREAM: u32 = 5;

/// A running command, as its client sees it.
pub struct Exec {
    pub input: ExecInput,
    pub output: ExecOutput,
}

impl Connection {
    /// Runs a command in the container `main` of `default/POD`.
    pub async fn exec(mut self, protocol: Protocol, pod: &str, command: &[&str]) -> anyhow::Result<Exec> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(command.iter().map(|word| ("command", word)))
            .finish();
        let path = format!("/exec/default/{pod}/main?input=1&output=1&{query}");
        let mut headers = vec![("Connection", "Upgrade"), ("Upgrade", protocol.name())];
        headers.extend_from_slice(match protocol {
            Protocol::Spdy => &[("X-Stream-Protocol-Version", "v4.channel.k8s.io")],
            Protocol::WebSocket => &[
                ("Sec-WebSocket-Version", "13"),
                ("Sec-WebSocket-Key", "c2ltdWxhdGVkIGNhbGxlcg=="),
                ("Sec-WebSocket-Protocol", "v5.channel.k8s.io, v4.channel.k8s.io"),
            ],
        });
        let response = self.send(if protocol == Protocol::Spdy { "POST" } else { "GET" }, &path, &headers).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let page = Page::read(response).await?;
            bail!("{}: {}", page.status, page.text);
        }
        let (reader, writer) = tokio::io::split(TokioIo::new(hyper::upgrade::on(response).await?));
        let mut exec = Exec {
            input: ExecInput {
                writer,
                #[cfg(feature = "internals")]
                protocol,
            },
            output: ExecOutput {
                reader,
                protocol,
                buffer: BytesMut::new(),
                spdy: spdy::Decoder::default(),
                websocket: websocket::Decoder::new(Side::Server, 32 << 20),
            },
        };
        if protocol == Protocol::Spdy {
            exec.open_streams().await?;
        }
        Ok(exec)
    }
}

impl Exec {
    /// The runtime drops data on a stream that it has not answered yet.
    async fn open_streams(&mut self) -> anyhow::Result<()> {
        let mut opener = spdy::Opener::default();
        for (stream, kind) in [(ERROR_STREAM, "error"), (STDIN_STREAM, "stdin"), (STDOUT_STREAM, "stdout")] {
            let mut wire = BytesMut::new();
            opener.open(stream, &[("streamtype", kind)]).encode(&mut wire);
            self.input.put(&wire).await?;
            loop {
                match self.output.spdy.decode(&mut self.output.buffer)? {
                    Some(spdy::Frame::Control { kind: SYN_REPLY, .. }) => break,
                    Some(spdy::Frame::Control { kind: RST_STREAM, .. }) => bail!("the {kind} stream was refused"),
                    Some(_) => {}
                    None => self.output.fill().await?,
                }
            }
        }
        Ok(())
    }

    /// Reads the command's output until its outcome.
    pub async fn finish(mut self) -> anyhow::Result<Outcome> {
        self.output.finish().await
    }
}

/// The sending half of an exec.
pub struct ExecInput {
    writer: WriteHalf<TokioIo<Upgraded>>,
    #[cfg(feature = "internals")]
    protocol: Protocol,
}

/// The demo sends no input.
#[cfg(feature = "internals")]
impl ExecInput {
    /// Sends bytes to stdin, as one frame.
    pub async fn write(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        self.put_either(|| data_frame(STDIN_STREAM, 0, bytes), websocket::Opcode::Binary, &[&[STDIN], bytes]).await
    }

    /// Closes stdin.
    pub async fn close(&mut self) -> anyhow::Result<()> {
        self.put_either(
            || data_frame(STDIN_STREAM, spdy::FIN, &[]),
            websocket::Opcode::Binary,
            &[&[STREAM_CLOSE, STDIN]],
        )
        .await
    }

    /// Sends a ping.
    pub async fn ping(&mut self) -> anyhow::Result<()> {
        let spdy = || {
            let mut wire = BytesMut::new();
            spdy::Frame::ping(1).encode(&mut wire);
            wire
        };
        self.put_either(spdy, websocket::Opcode::Ping, &[b"ping"]).await
    }

    async fn put_either(
        &mut self,
        spdy: impl FnOnce() -> BytesMut,
        opcode: websocket::Opcode,
        websocket: &[&[u8]],
    ) -> anyhow::Result<()> {
        let mut wire = BytesMut::new();
        match self.protocol {
            Protocol::Spdy => wire = spdy(),
            Protocol::WebSocket => websocket::encode(&mut wire, opcode, Side::Client, websocket),
        }
        self.put(&wire).await
    }
}

impl ExecInput {
    async fn put(&mut self, wire: &[u8]) -> anyhow::Result<()> {
        self.writer.write_all(wire).await?;
        Ok(self.writer.flush().await?)
    }
}

/// The receiving half of an exec.
pub struct ExecOutput {
    reader: ReadHalf<TokioIo<Upgraded>>,
    protocol: Protocol,
    buffer: BytesMut,
    spdy: spdy::Decoder,
    websocket: websocket::Decoder,
}

/// One thing that an exec's client receives.
#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    Stdout(Bytes),
    Pong,
    /// The exit code, or the message of any other failure.
    Ended(Result<u8, String>),
}

/// A command's output, and how it ended.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub stdout: Vec<u8>,
    pub exit: Result<u8, String>,
}

impl ExecOutput {
    /// Returns the next thing received. A connection that ends without a status is an error.
    pub async fn next(&mut self) -> anyhow::Result<Received> {
        loop {
            let (channel, bytes) = match self.protocol {
                Protocol::Spdy => match self.spdy.decode(&mut self.buffer)? {
                    Some(spdy::Frame::Data { stream: STDOUT_STREAM, body, .. }) => (STDOUT, body),
                    Some(spdy::Frame::Data { stream: ERROR_STREAM, body, .. }) => (ERROR, body),
                    Some(spdy::Frame::Control { kind: PING, .. }) => return Ok(Received::Pong),
                    Some(_) => continue,
                    None => (STDIN, BytesMut::new()),
                },
                Protocol::WebSocket => match self.websocket.decode(&mut self.buffer)? {
                    Some(Frame::Data(mut bytes)) => (bytes.try_get_u8()?, bytes),
                    Some(Frame::Pong(_)) => return Ok(Received::Pong),
                    Some(_) => bail!("closed without a status"),
                    None => (STDIN, BytesMut::new()),
                },
            };
            match channel {
                STDIN => self.fill().await?,
                _ if bytes.is_empty() => {}
                ERROR => return Ok(Received::Ended(exit_of(&serde_json::from_slice(&bytes)?))),
                _ => return Ok(Received::Stdout(bytes.freeze())),
            }
        }
    }

    /// Reads the rest of the output, and the outcome.
    pub async fn finish(&mut self) -> anyhow::Result<Outcome> {
        let mut stdout = Vec::new();
        loop {
            match self.next().await? {
                Received::Stdout(bytes) => stdout.extend_from_slice(&bytes),
                Received::Pong => {}
                Received::Ended(exit) => return Ok(Outcome { stdout, exit }),
            }
        }
    }

    async fn fill(&mut self) -> anyhow::Result<()> {
        self.buffer.reserve(if self.buffer.is_empty() { 1024 } else { 32 << 10 });
        Some(self.reader.read_buf(&mut self.buffer).await?)
            .filter(|size| *size > 0)
            .map(drop)
            .context("closed without a status")
    }
}

fn exit_of(status: &Value) -> Result<u8, String> {
    let text = |pointer| status.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    match text("/status") {
        "Success" => Ok(0),
        _ => text("/details/causes/0/message").parse().map_err(|_| text("/message").to_owned()),
    }
}

/// Returns a SPDY data frame.
pub fn data_frame(stream: u32, flags: u8, bytes: &[u8]) -> BytesMut {
    let mut wire = BytesMut::new();
    spdy::Frame::Data { stream, flags, body: bytes.into() }.encode(&mut wire);
    wire
}
