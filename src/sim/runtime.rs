//! The container runtime's streaming server: exec and attach, over SPDY and WebSocket.
//!
//! Like the real one it reads frames in order, so unread stdin also holds up the answers to pings.

use anyhow::{Context, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, mpsc};

use super::Request;
use super::exec::{ERROR, STDIN, STDOUT, STREAM_CLOSE, data_frame};
use crate::wire::spdy::{self, FIN, PING, SYN_STREAM};
use crate::wire::websocket::{self, Frame, Opcode, Side};

const SPDY_QUEUE: usize = 50;

fn is_spdy(request: &Request) -> bool {
    request.header("Upgrade") == "SPDY/3.1"
}

/// Accepts an upgrade, and returns the stream's two halves.
pub async fn upgrade(
    request: &Request,
    mut socket: DuplexStream,
    spdy_version: &str,
) -> anyhow::Result<(Input, Output)> {
    let accepted = match is_spdy(request) {
        true => format!("Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {spdy_version}"),
        false => format!(
            "Upgrade: websocket\r\nSec-WebSocket-Accept: {}\r\nSec-WebSocket-Protocol: {}",
            websocket::accept_key(request.header("Sec-Websocket-Key").as_bytes()),
            request.header("Sec-Websocket-Protocol").split(',').next().unwrap_or_default()
        ),
    };
    socket
        .write_all(format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n{accepted}\r\n\r\n").as_bytes())
        .await?;
    let (reader, writer) = tokio::io::split(socket);
    let input =
        Input { reader, buffer: BytesMut::new(), spdy: spdy::Decoder::default(), opener: spdy::Opener::default() };
    Ok((input, Output(Mutex::new(writer))))
}

/// Serves one exec. `process` is given its stdin and its stdout, and returns its exit code.
pub async fn exec<Running: Future<Output = anyhow::Result<u8>>>(
    request: &Request,
    socket: DuplexStream,
    process: impl FnOnce(mpsc::Receiver<Bytes>, mpsc::Sender<Bytes>) -> Running,
) -> anyhow::Result<()> {
    let (mut input, output) = upgrade(request, socket, "v4.channel.k8s.io").await?;
    let (stdin, process_stdin) = mpsc::channel(if is_spdy(request) { SPDY_QUEUE } else { 1 });
    let (stdout, printed) = mpsc::channel(1);
    let process = Process { running: process(process_stdin, stdout), printed };
    match is_spdy(request) {
        true => exec_spdy(process, stdin, request, &mut input, &output).await,
        false => exec_websocket(process, stdin, &mut input, &output).await,
    }
}

struct Process<Running> {
    running: Running,
    printed: mpsc::Receiver<Bytes>,
}

async fn exec_spdy(
    process: Process<impl Future<Output = anyhow::Result<u8>>>,
    stdin: mpsc::Sender<Bytes>,
    request: &Request,
    input: &mut Input,
    output: &Output,
) -> anyhow::Result<()> {
    // Clients open their streams in this order, which saves decompressing the headers.
    let mut ids = [None; 5];
    for (id, wanted) in ids.iter_mut().zip([
        true,
        request.flag("input"),
        request.flag("output"),
        request.flag("error"),
        request.flag("tty"),
    ]) {
        while wanted && id.is_none() {
            *id = input.next_spdy(output).await?.opened();
        }
    }
    let [Some(error), stdin_id, Some(stdout), ..] = ids else { bail!("no stdout") };
    let reading = async {
        let mut stdin = stdin_id.and(Some(stdin));
        loop {
            if let Incoming::Data { stream, fin, body } = input.next_spdy(output).await?
                && Some(stream) == stdin_id
            {
                feed(stdin.as_ref(), body).await;
                stdin.take_if(|_| fin);
            }
        }
    };
    let status = run(process, reading, output, |bytes| data_frame(stdout, 0, bytes)).await?;
    let endings = ids
        .into_iter()
        .flatten()
        .map(|stream| data_frame(stream, FIN, if stream == error { status.as_bytes() } else { &[] }));
    output.write(&endings.collect::<Vec<_>>().concat()).await
}

async fn exec_websocket(
    process: Process<impl Future<Output = anyhow::Result<u8>>>,
    stdin: mpsc::Sender<Bytes>,
    input: &mut Input,
    output: &Output,
) -> anyhow::Result<()> {
    let message = |opcode, parts: &[&[u8]]| {
        let mut wire = BytesMut::new();
        websocket::encode(&mut wire, opcode, Side::Server, parts);
        wire
    };
    output.write(&message(Opcode::Binary, &[&[STDOUT]])).await?;
    let reading = async {
        let mut decoder = websocket::Decoder::new(Side::Client, 32 << 20);
        let mut stdin = Some(stdin);
        loop {
            match decoder.decode(&mut input.buffer)? {
                None => input.fill().await?,
                Some(Frame::Ping(payload)) => output.write(&message(Opcode::Pong, &[&payload])).await?,
                Some(Frame::Data(mut bytes)) => match bytes.try_get_u8() {
                    Ok(STDIN) => feed(stdin.as_ref(), bytes).await,
                    Ok(STREAM_CLOSE) => stdin = None,
                    _ => {}
                },
                Some(Frame::Pong(_)) => {}
                Some(Frame::Close) => bail!("closed"),
            }
        }
    };
    let status = run(process, reading, output, |bytes| message(Opcode::Binary, &[&[STDOUT], bytes])).await?;
    output
        .write(
            &[
                message(Opcode::Binary, &[&[ERROR], status.as_bytes()]),
                message(Opcode::Close, &[&1000u16.to_be_bytes()]),
            ]
            .concat(),
        )
        .await
}

async fn feed(stdin: Option<&mpsc::Sender<Bytes>>, bytes: BytesMut) {
    if let Some(open) = stdin.filter(|_| !bytes.is_empty()) {
        open.send(bytes.freeze()).await.ok();
    }
}

/// Runs the command while `reading` serves the connection, and returns its `Status`.
async fn run(
    Process { running, mut printed }: Process<impl Future<Output = anyhow::Result<u8>>>,
    reading: impl Future<Output = anyhow::Result<std::convert::Infallible>>,
    output: &Output,
    frame_stdout: impl Fn(&[u8]) -> BytesMut,
) -> anyhow::Result<String> {
    let copying = async {
        while let Some(bytes) = printed.recv().await {
            output.write(&frame_stdout(&bytes)).await?;
        }
        // Held to the end, so that `reading` is not dropped in the middle of a frame.
        anyhow::Ok(output.0.lock().await)
    };
    let (code, _writer) = tokio::select! {
        ended = reading => match ended? {},
        ran = async { tokio::try_join!(running, copying) } => ran?,
    };
    let details = json!({ "causes": [{ "reason": "ExitCode", "message": code.to_string() }] });
    Ok(match code {
        0 => json!({ "metadata": {}, "status": "Success" }),
        _ => json!({ "metadata": {}, "status": "Failure", "reason": "NonZeroExitCode", "details": details }),
    }
    .to_string())
}

/// The runtime's sending half.
pub struct Output(Mutex<WriteHalf<DuplexStream>>);

impl Output {
    /// Sends whole frames.
    pub async fn write(&self, frames: &[u8]) -> anyhow::Result<()> {
        Ok(self.0.lock().await.write_all(frames).await?)
    }
}

/// The runtime's receiving half.
pub struct Input {
    reader: ReadHalf<DuplexStream>,
    buffer: BytesMut,
    spdy: spdy::Decoder,
    opener: spdy::Opener,
}

/// One thing that the runtime receives.
pub enum Incoming {
    Opened(u32),
    Data { stream: u32, fin: bool, body: BytesMut },
}

impl Incoming {
    fn opened(self) -> Option<u32> {
        if let Self::Opened(stream) = self { Some(stream) } else { None }
    }
}

impl Input {
    async fn fill(&mut self) -> anyhow::Result<()> {
        self.buffer.reserve(4096);
        ensure!(self.reader.read_buf(&mut self.buffer).await? > 0, "closed");
        Ok(())
    }

    /// Answers pings and accepts streams on the way.
    pub async fn next_spdy(&mut self, output: &Output) -> anyhow::Result<Incoming> {
        loop {
            let mut answer = BytesMut::new();
            match self.spdy.decode(&mut self.buffer)? {
                None => self.fill().await?,
                Some(spdy::Frame::Data { stream, flags, body }) => {
                    return Ok(Incoming::Data { stream, fin: flags & FIN != 0, body });
                }
                Some(spdy::Frame::Control { kind: SYN_STREAM, mut body, .. }) => {
                    let stream = body.try_get_u32().context("a short SYN_STREAM")?;
                    self.opener.reply(stream).encode(&mut answer);
                    return output.write(&answer).await.map(|()| Incoming::Opened(stream));
                }
                Some(ping @ spdy::Frame::Control { kind: PING, .. }) => {
                    ping.encode(&mut answer);
                    output.write(&answer).await?;
                }
                Some(spdy::Frame::Control { .. }) => {}
            }
        }
    }
}
