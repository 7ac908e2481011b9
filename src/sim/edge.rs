//! edgecore's end of the tunnel, faults included: 256-byte reads, text frames, a queue of 128
//! messages that blocks the reader, data dropped before registration, silence on a failed dial,
//! and output lost when bytes follow a command's end.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, WriteHalf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::{Identity, Request};
use crate::tls::inspecting_client;
use crate::wire::tunnel::{CONNECT_PATH, Kind, MAX_PREFIX, Message, NAME_HEADER};
use crate::wire::websocket::{self, Decoder, Frame, Opcode, Side};

const READ_SIZE: usize = 256;
const QUEUE: usize = 128;
const MAX_PAYLOAD: usize = 1 << 20;
/// What the sockets between edgecore and the runtime hold.
const SOCKET_BUFFER: usize = 256 << 10;
const PING_EVERY: Duration = Duration::from_secs(5);

/// Answers one request on the socket, for the node with that name.
pub(crate) type Kubelet = fn(String, Request, DuplexStream) -> BoxFuture<'static, anyhow::Result<()>>;

/// The settings with which a simulated edge dials.
#[derive(Clone)]
pub struct Dialler {
    pub gateway: SocketAddr,
    /// The address to dial from, if not the kernel's choice.
    pub source: Option<Ipv4Addr>,
    pub name: String,
    pub edged_port: u16,
    /// The ports that accept a dial at any address but loopback.
    pub open_ports: Vec<u16>,
    pub redial: Duration,
    tls: TlsConnector,
}

impl Dialler {
    /// Makes a dialler for the node `name`.
    pub fn new(gateway: SocketAddr, name: &str, identity: &Identity) -> anyhow::Result<Self> {
        let (chain, key) = identity.parse()?;
        let mut config = inspecting_client()?.with_client_auth_cert(chain, key)?;
        config.resumption = rustls::client::Resumption::disabled();
        Ok(Self {
            gateway,
            source: None,
            name: name.into(),
            edged_port: 10350,
            open_ports: Vec::new(),
            redial: Duration::from_secs(2),
            tls: Arc::new(config).into(),
        })
    }

    /// Connects to the tunnel port, and completes TLS.
    pub async fn handshake(&self) -> anyhow::Result<TlsStream<TcpStream>> {
        let socket = connect_from(self.source, self.gateway).await?;
        Ok(self.tls.connect(self.gateway.ip().into(), socket).await?)
    }

    /// Opens a tunnel that nothing serves yet.
    pub async fn dial(&self) -> anyhow::Result<TlsStream<TcpStream>> {
        let mut tls = self.handshake().await?;
        let request = format!(
            "GET {CONNECT_PATH} HTTP/1.1\r\nHost: {}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
             Sec-WebSocket-Key: c2ltdWxhdGVkIGVkZ2UuLg==\r\n{NAME_HEADER}: {}\r\nSessionInternalIP: 192.0.2.1\r\n\r\n",
            self.gateway, self.name
        );
        tls.write_all(request.as_bytes()).await?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(tls.read_u8().await?);
        }
        ensure!(
            head.starts_with(b"HTTP/1.1 101"),
            "refused: {}",
            String::from_utf8_lossy(&head).lines().next().unwrap_or_default()
        );
        Ok(tls)
    }

    /// Starts an edge that dials, serves with `kubelet`, and dials again when its tunnel ends.
    pub fn start(self, kubelet: Kubelet) -> Edge {
        let observed = Arc::new(Observed::default());
        let running = (Arc::new(self), observed.clone());
        let task = tokio::spawn(async move {
            let (dialler, observed) = running;
            loop {
                if let Ok(Ok(tls)) = timeout(Duration::from_secs(30), dialler.dial()).await {
                    observed.connected.store(true, Relaxed);
                    serve_tunnel(tls, kubelet, &dialler, &observed).await.ok();
                    observed.connected.store(false, Relaxed);
                }
                sleep(dialler.redial).await;
            }
        });
        Edge { observed, _task: AbortOnDropHandle::new(task) }
    }
}

pub(super) async fn connect_from(source: Option<Ipv4Addr>, gateway: SocketAddr) -> std::io::Result<TcpStream> {
    let socket = match source {
        Some(source) => {
            let socket = TcpSocket::new_v4()?;
            socket.bind((source, 0).into())?;
            socket.connect(gateway).await?
        }
        None => TcpStream::connect(gateway).await?,
    };
    socket.set_nodelay(true).map(|()| socket)
}

/// A running simulated edge. Dropping it pulls the plug.
pub struct Edge {
    pub observed: Arc<Observed>,
    _task: AbortOnDropHandle<()>,
}

/// What a simulated edge has seen.
#[derive(Default)]
pub struct Observed {
    pub connected: AtomicBool,
    pub requests: AtomicU64,
    pub open_streams: AtomicU64,
    pub last_request: Mutex<Value>,
    /// What would have panicked or wedged edgecore, or slipped past the gateway's checks.
    pub violations: Mutex<Vec<String>>,
}

impl Edge {
    /// Waits until the edge has a tunnel.
    pub async fn connected(&self) -> anyhow::Result<()> {
        let wait = async {
            while !self.observed.connected.load(Relaxed) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(Duration::from_secs(30), wait).await.context("the simulated edge did not connect")
    }
}

struct Tunnel {
    kubelet: Kubelet,
    dialler: Arc<Dialler>,
    observed: Arc<Observed>,
    writer: tokio::sync::Mutex<WriteHalf<TlsStream<TcpStream>>>,
    streams: Mutex<HashMap<u64, Registered>>,
}

struct Registered {
    queue: mpsc::Sender<Message>,
    address: SocketAddr,
    answered: bool,
    upgraded: bool,
    removed: bool,
}

async fn serve_tunnel(
    tls: TlsStream<TcpStream>,
    kubelet: Kubelet,
    dialler: &Arc<Dialler>,
    observed: &Arc<Observed>,
) -> anyhow::Result<()> {
    let (mut reader, writer) = tokio::io::split(tls);
    let tunnel = Arc::new(Tunnel {
        kubelet,
        dialler: dialler.clone(),
        observed: observed.clone(),
        writer: writer.into(),
        streams: Mutex::default(),
    });
    let mut tasks = JoinSet::new();
    tasks.spawn(tunnel.clone().ping());
    let mut decoder = Decoder::new(Side::Server, MAX_PAYLOAD + MAX_PREFIX);
    let mut input = BytesMut::new();
    let mut last_id = 0;
    loop {
        while tasks.try_join_next().is_some() {}
        match decoder.decode(&mut input).inspect_err(|error| tunnel.violation(error))? {
            None => {
                input.reserve(if input.is_empty() { 512 } else { 32 << 10 });
                ensure!(reader.read_buf(&mut input).await? > 0, "closed");
            }
            Some(Frame::Close) => bail!("closed"),
            Some(Frame::Pong(_)) => {}
            Some(Frame::Ping(payload)) => drop(tunnel.control(Opcode::Pong, &payload).await),
            Some(Frame::Data(bytes)) => {
                match Message::decode(bytes.freeze()).inspect_err(|error| tunnel.violation(error))? {
                    Message { kind: Kind::Close, .. } => bail!("closed"),
                    Message { kind: Kind::Open, id, payload } => {
                        if std::mem::replace(&mut last_id, id) >= id {
                            tunnel.violation(format!("the id {id} is used again"));
                        }
                        tasks.spawn(tunnel.clone().serve_stream(id, payload));
                    }
                    message => tunnel.enqueue(message).await,
                }
            }
        }
    }
}

impl Tunnel {
    fn violation(&self, what: impl std::fmt::Display) {
        self.observed.violations.lock().push(what.to_string());
    }

    async fn ping(self: Arc<Self>) -> anyhow::Result<()> {
        loop {
            sleep(PING_EVERY).await;
            self.control(Opcode::Ping, b"ping you").await?;
        }
    }

    async fn control(&self, opcode: Opcode, payload: &[u8]) -> anyhow::Result<()> {
        let mut wire = BytesMut::new();
        websocket::encode(&mut wire, opcode, Side::Client, &[payload]);
        let mut writer = timeout(Duration::from_secs(1), self.writer.lock()).await?;
        writer.write_all(&wire).await?;
        Ok(writer.flush().await?)
    }

    async fn send(&self, id: u64, kind: Kind, payload: &[u8]) -> std::io::Result<()> {
        let mut wire = BytesMut::new();
        Message { id, kind, payload: Bytes::copy_from_slice(payload) }.encode(&mut wire, Side::Client);
        let mut writer = self.writer.lock().await;
        writer.write_all(&wire).await?;
        writer.flush().await
    }

    async fn enqueue(&self, message: Message) {
        let queue = self.streams.lock().get_mut(&message.id).map(|stream| {
            let problem = match message.kind {
                _ if stream.removed => Some("follows a remove"),
                _ if !stream.answered && stream.address.ip().is_loopback() => Some("precedes the stream's first data"),
                _ if stream.queue.capacity() == 0 => Some("finds the queue full, and blocks the tunnel"),
                Kind::Data if !stream.upgraded => Some("would reach edged as a second request"),
                _ => None,
            };
            problem.inspect(|problem| self.violation(format!("{:?} on stream {} {problem}", message.kind, message.id)));
            stream.removed |= message.kind == Kind::Remove;
            stream.queue.clone()
        });
        if let Some(queue) = queue {
            queue.send(message).await.ok();
        }
    }

    async fn serve_stream(self: Arc<Self>, id: u64, payload: Bytes) -> anyhow::Result<()> {
        let described: Value = serde_json::from_slice(&payload)?;
        let request = Request::deserialize_from(&described, id).inspect_err(|error| self.violation(error))?;
        self.observed.requests.fetch_add(1, Relaxed);
        *self.observed.last_request.lock() = described;
        let address: SocketAddr = request.host.parse()?;
        let is_to_edged = address.ip().is_loopback();
        let is_open = if is_to_edged {
            address.port() == self.dialler.edged_port
        } else {
            self.dialler.open_ports.contains(&address.port())
        };
        ensure!(is_open, "a failed dial gets no reply");

        let (queue, mut queued) = mpsc::channel::<Message>(QUEUE);
        self.streams.lock().insert(id, Registered { queue, address, answered: false, upgraded: false, removed: false });
        let _open = OpenStream::new(&self, id);
        let (near, far) = tokio::io::duplex(SOCKET_BUFFER);
        let _edged = AbortOnDropHandle::new(tokio::spawn((self.kubelet)(self.dialler.name.clone(), request, far)));
        let (mut from_edged, mut to_edged) = tokio::io::split(near);
        let stop = AtomicBool::new(false);
        let inbound = async {
            // A write to a closed socket draws a reset, which also discards what it had sent.
            while let Some(Message { kind: Kind::Data, payload, .. }) = queued.recv().await
                && to_edged.write_all(&payload).await.is_ok()
            {}
            stop.store(true, Relaxed);
        };
        let mut inbound = std::pin::pin!(futures::FutureExt::fuse(inbound));
        let mut buffer = [0; READ_SIZE];
        while !stop.load(Relaxed) {
            let size = tokio::select! {
                () = &mut inbound => break,
                size = from_edged.read(&mut buffer) => size?,
            };
            let Some(bytes) = buffer.get(..size).filter(|bytes| !bytes.is_empty()) else { break };
            if let Some(stream) = self.streams.lock().get_mut(&id).filter(|stream| !stream.answered) {
                stream.answered = true;
                stream.upgraded = bytes.starts_with(b"HTTP/1.1 101");
            }
            // A message is never abandoned halfway, and the queue drains meanwhile.
            let mut sending = std::pin::pin!(self.send(id, Kind::Data, bytes));
            tokio::select! {
                sent = &mut sending => sent?,
                () = &mut inbound => sending.await?,
            }
        }
        self.streams.lock().remove(&id);
        Ok(self.send(id, Kind::Remove, &[]).await?)
    }
}

struct OpenStream<'a>(&'a Tunnel, u64);

impl<'a> OpenStream<'a> {
    fn new(tunnel: &'a Tunnel, id: u64) -> Self {
        tunnel.observed.open_streams.fetch_add(1, Relaxed);
        Self(tunnel, id)
    }
}

impl Drop for OpenStream<'_> {
    fn drop(&mut self) {
        self.0.streams.lock().remove(&self.1);
        self.0.observed.open_streams.fetch_sub(1, Relaxed);
    }
}
