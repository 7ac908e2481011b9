//! The container runtime's streaming server: exec, attach and port-forward, over SPDY and WebSocket.
//!
//! Like the real one it reads frames in order, so unread stdin also holds up the answers to pings.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, mpsc};

use super::commands;
use super::edged::Request;
use super::exec::{ERROR, HeaderBlocks, STDIN, STDOUT, STREAM_CLOSE, data_frame};
use crate::kubelet::upgrade::spdy::{self, FIN, PING, SYN_REPLY, SYN_STREAM};
use crate::tunnel::frame::{self, Frame, Opcode};

const SPDY_QUEUE: usize = 50;

pub async fn serve(node: &str, action: &str, request: &Request, mut socket: DuplexStream) -> anyhow::Result<()> {
    let is_spdy = request.header("Upgrade") == "SPDY/3.1";
    let accepted = match (is_spdy, action) {
        (true, "portForward") => "Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: portforward.k8s.io".into(),
        (true, _) => "Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: v4.channel.k8s.io".into(),
        (false, _) => format!(
            "Upgrade: websocket\r\nSec-WebSocket-Accept: {}\r\nSec-WebSocket-Protocol: {}",
            frame::accept_key(request.header("Sec-Websocket-Key").as_bytes()),
            request.header("Sec-Websocket-Protocol").split(',').next().unwrap_or_default()
        ),
    };
    socket
        .write_all(format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n{accepted}\r\n\r\n").as_bytes())
        .await?;
    let (reader, writer) = tokio::io::split(socket);
    let mut input =
        Input { reader, buffer: BytesMut::new(), spdy: spdy::Decoder::default(), headers: HeaderBlocks::default() };
    let output = Output(Mutex::new(writer));
    // Attaching joins the main process, which is `cat`.
    let command: Vec<_> = if action == "attach" { vec!["cat"] } else { request.parameters("command").collect() };
    match (is_spdy, action) {
        (true, "portForward") => forward_ports(node, &mut input, &output).await,
        (true, _) => exec_spdy(node, &command, request, &mut input, &output).await,
        (false, _) => exec_websocket(node, &command, &mut input, &output).await,
    }
}

async fn exec_spdy(
    node: &str,
    command: &[&str],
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
    let (stdin, process_stdin) = mpsc::channel(SPDY_QUEUE);
    let reading = async {
        let mut stdin = stdin_id.and(Some(stdin));
        loop {
            if let Incoming::Data { stream, fin, body } = input.next_spdy(output).await?
                && Some(stream) == stdin_id
            {
                feed(&mut stdin, body, fin).await;
            }
        }
    };
    let status = run(node, command, process_stdin, reading, output, |bytes| data_frame(stdout, 0, bytes)).await?;
    let endings = ids
        .into_iter()
        .flatten()
        .map(|stream| data_frame(stream, FIN, if stream == error { status.as_bytes() } else { &[] }));
    output.write(&endings.collect::<Vec<_>>().concat()).await
}

async fn exec_websocket(node: &str, command: &[&str], input: &mut Input, output: &Output) -> anyhow::Result<()> {
    let message = |opcode, parts: &[&[u8]]| {
        let mut wire = BytesMut::new();
        frame::encode(&mut wire, opcode, false, parts);
        wire
    };
    output.write(&message(Opcode::Binary, &[&[STDOUT]])).await?;
    let (stdin, process_stdin) = mpsc::channel(1);
    let reading = async {
        let (mut decoder, mut stdin) = (frame::Decoder::new(true, 32 << 20), Some(stdin));
        loop {
            match decoder.decode(&mut input.buffer)? {
                None => input.fill().await?,
                Some(Frame::Ping(payload)) => output.write(&message(Opcode::Pong, &[&payload])).await?,
                Some(Frame::Data(mut bytes)) => match bytes.try_get_u8() {
                    Ok(STDIN) => feed(&mut stdin, bytes, false).await,
                    Ok(STREAM_CLOSE) => stdin = None,
                    _ => {}
                },
                Some(Frame::Pong(_)) => {}
                Some(Frame::Close) => bail!("closed"),
            }
        }
    };
    let status =
        run(node, command, process_stdin, reading, output, |bytes| message(Opcode::Binary, &[&[STDOUT], bytes]))
            .await?;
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

/// Every port answers any request with `page from NODE`.
async fn forward_ports(node: &str, input: &mut Input, output: &Output) -> anyhow::Result<()> {
    let page = format!("HTTP/1.0 200 OK\r\n\r\npage from {node}\n");
    let mut served = HashSet::new();
    loop {
        match input.next_spdy(output).await? {
            Incoming::Data { stream, body, .. } if !body.is_empty() && served.insert(stream) => {
                output.write(&data_frame(stream, FIN, page.as_bytes())).await?;
            }
            Incoming::Data { stream, fin: true, .. } if !served.remove(&stream) => {
                output.write(&data_frame(stream, FIN, &[])).await?
            }
            _ => {}
        }
    }
}

async fn feed(stdin: &mut Option<mpsc::Sender<Bytes>>, bytes: BytesMut, is_last: bool) {
    if let Some(open) = stdin.as_ref().filter(|_| !bytes.is_empty()) {
        open.send(bytes.freeze()).await.ok();
    }
    stdin.take_if(|_| is_last);
}

/// Runs the command while `reading` serves the connection, and returns its `Status`.
async fn run(
    node: &str,
    command: &[&str],
    stdin: mpsc::Receiver<Bytes>,
    reading: impl Future<Output = anyhow::Result<std::convert::Infallible>>,
    output: &Output,
    frame_stdout: impl Fn(&[u8]) -> BytesMut,
) -> anyhow::Result<String> {
    let (stdout, mut printed) = mpsc::channel::<Bytes>(1);
    let copying = async {
        while let Some(bytes) = printed.recv().await {
            output.write(&frame_stdout(&bytes)).await?;
        }
        // Held to the end, so that `reading` is not dropped in the middle of a frame.
        anyhow::Ok(output.0.lock().await)
    };
    let (code, _writer) = tokio::select! {
        ended = reading => match ended? {},
        ran = async { tokio::try_join!(commands::run(node, command, stdin, stdout), copying) } => ran?,
    };
    let details = json!({ "causes": [{ "reason": "ExitCode", "message": code.to_string() }] });
    Ok(match code {
        0 => json!({ "metadata": {}, "status": "Success" }),
        _ => json!({ "metadata": {}, "status": "Failure", "reason": "NonZeroExitCode", "details": details }),
    }
    .to_string())
}

struct Output(Mutex<WriteHalf<DuplexStream>>);

impl Output {
    async fn write(&self, frames: &[u8]) -> anyhow::Result<()> {
        Ok(self.0.lock().await.write_all(frames).await?)
    }
}

struct Input {
    reader: ReadHalf<DuplexStream>,
    buffer: BytesMut,
    spdy: spdy::Decoder,
    headers: HeaderBlocks,
}

enum Incoming {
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
    async fn next_spdy(&mut self, output: &Output) -> anyhow::Result<Incoming> {
        loop {
            let mut answer = BytesMut::new();
            match self.spdy.decode(&mut self.buffer)? {
                None => self.fill().await?,
                Some(spdy::Frame::Data { stream, flags, body }) => {
                    return Ok(Incoming::Data { stream, fin: flags & FIN != 0, body });
                }
                Some(spdy::Frame::Control { kind: SYN_STREAM, mut body, .. }) => {
                    let stream = body.try_get_u32().context("a short SYN_STREAM")?;
                    let mut body = BytesMut::new();
                    body.put_u32(stream);
                    self.headers.put(&mut body, &[])?;
                    spdy::Frame::Control { kind: SYN_REPLY, flags: 0, body }.encode(&mut answer);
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
