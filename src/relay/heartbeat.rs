//! Which gateways this relay can reach.
//!
//! A gateway that loses power closes none of its connections, and an edge never gives up on a tunnel by itself. TCP's
//! own timeout cannot tell such a gateway from one that has stopped reading to slow an edge down. So the relay keeps
//! one more connection to each gateway, on which that gateway beats.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::balance::Balance;
use super::hop;
use super::introduction::Introduction;
use crate::nodes::{Replica, Replicas};
use crate::wire::heartbeat::{Line, PADDING};

/// A gateway that has not beaten for this long has lost its connections.
pub(super) const SILENCE: Duration = Duration::from_secs(10);
const GREETING: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(500);
/// How long a tunnel waits for the first beat of a gateway, or of a relay, that has just started.
const FIRST_BEAT: Duration = Duration::from_secs(2);
/// Each report has a tunnel's totals, so one that finds this queue full is made up for by the next.
const USAGE_QUEUE: usize = 4096;
const USAGE_EVERY: Duration = Duration::from_millis(200);
/// Longer than an edge takes to redial, so that each round sees the result of the last.
const EVEN_OUT_EVERY: Duration = Duration::from_secs(5);
/// No tunnel is moved in the middle of a rollout, or to a gateway that keeps crashing.
const STEADY_FOR: Duration = Duration::from_secs(30);

/// A gateway that beats.
#[derive(Clone)]
pub(super) struct Reachable {
    pub tunnel_port: SocketAddr,
    /// Cancelled when it has stopped beating.
    pub silenced: CancellationToken,
    pub lines: mpsc::Sender<Line>,
}

struct Gateway {
    pod: Replica,
    /// `Err` says why it cannot be reached.
    state: Arc<Mutex<Result<Reachable, String>>>,
    removed: CancellationToken,
}

pub(super) struct Heartbeats {
    pub balance: Arc<Balance>,
    tunnel_port: u16,
    introduction: Arc<Introduction>,
    gateways: Mutex<BTreeMap<IpAddr, Gateway>>,
    changed: Notify,
}

impl Heartbeats {
    pub(super) fn new(tunnel_port: u16, introduction: Arc<Introduction>) -> Arc<Self> {
        Arc::new(Self {
            balance: Arc::default(),
            tunnel_port,
            introduction,
            gateways: Mutex::default(),
            changed: Notify::new(),
        })
    }

    /// Keeps a heartbeat with each of `pods`, for ever.
    pub(super) async fn follow(self: Arc<Self>, mut pods: watch::Receiver<Replicas>) {
        pods.mark_changed();
        while pods.changed().await.is_ok() {
            let mut gateways = self.gateways.lock();
            let mut earlier = std::mem::take(&mut *gateways);
            for pod in pods.borrow_and_update().all() {
                let known = earlier.remove(&pod.ip).or_else(|| gateways.remove(&pod.ip));
                let gateway = known.unwrap_or_else(|| self.start(pod));
                gateways.insert(pod.ip, Gateway { pod, ..gateway });
            }
            earlier.values().for_each(|gateway| gateway.removed.cancel());
            self.changed.notify_waiters();
        }
    }

    /// Has the gateways that have too many of this relay's tunnels end some, for ever.
    pub(super) async fn even_out(self: Arc<Self>) {
        let mut steady: (Vec<IpAddr>, Instant) = (Vec::new(), Instant::now());
        loop {
            sleep(EVEN_OUT_EVERY).await;
            let takers = self.takers_now().unwrap_or_default();
            let addresses: Vec<_> = takers.iter().map(|taker| taker.tunnel_port.ip()).collect();
            if addresses != steady.0 || self.gateways.lock().values().any(|it| it.pod.is_stopping()) {
                steady = (addresses, Instant::now());
            }
            let settled = if steady.1.elapsed() >= STEADY_FOR { &steady.0[..] } else { &[] };
            for (address, count) in self.balance.excess(settled) {
                let taker = takers.iter().find(|taker| taker.tunnel_port.ip() == address);
                taker.map(|taker| taker.lines.try_send(Line::Shed(count)));
            }
        }
    }

    /// Returns the gateways that can take a tunnel, or why there is none.
    pub(super) async fn takers(&self) -> Result<Vec<Reachable>, String> {
        let deadline = Instant::now() + FIRST_BEAT;
        loop {
            let changed = self.changed.notified();
            let takers = self.takers_now();
            if takers.is_ok() || timeout_at(deadline, changed).await.is_err() {
                return takers;
            }
        }
    }

    fn takers_now(&self) -> Result<Vec<Reachable>, String> {
        let gateways = self.gateways.lock();
        let ready: Vec<_> = gateways.values().filter(|gateway| gateway.pod.is_ready()).collect();
        let takers: Vec<_> = ready.iter().filter_map(|gateway| gateway.state.lock().as_ref().ok().cloned()).collect();
        if takers.is_empty() {
            let fault = ready.first().and_then(|gateway| gateway.state.lock().as_ref().err().cloned());
            return Err(fault.unwrap_or_else(|| "no gateway is ready".into()));
        }
        Ok(takers)
    }

    /// Returns the token that is cancelled when this gateway stops beating, if it beats now.
    pub(super) fn silence_of(&self, gateway: IpAddr) -> Option<CancellationToken> {
        Some(self.gateways.lock().get(&gateway)?.state.lock().as_ref().ok()?.silenced.clone())
    }

    /// Says whether a gateway that should take connections does not beat. One that drains takes no new heartbeat.
    pub(super) fn is_silent(&self, gateway: IpAddr) -> bool {
        self.gateways.lock().get(&gateway).is_some_and(|it| it.pod.is_ready() && it.state.lock().is_err())
    }

    fn start(self: &Arc<Self>, pod: Replica) -> Gateway {
        let address = SocketAddr::new(pod.ip, self.tunnel_port);
        let state = Arc::new(Mutex::new(Err(format!("the gateway at {address} has not answered yet"))));
        let removed = CancellationToken::new();
        tokio::spawn(self.clone().listen_to(address, state.clone(), removed.clone()));
        Gateway { pod, state, removed }
    }

    /// A pod that is deleted by force can still drain, so this goes on until the gateway is silent too.
    async fn listen_to(
        self: Arc<Self>,
        address: SocketAddr,
        state: Arc<Mutex<Result<Reachable, String>>>,
        removed: CancellationToken,
    ) {
        let (lines, mut reports) = mpsc::channel(USAGE_QUEUE);
        let mut silenced = CancellationToken::new();
        // When the connections to it are given up, unless it beats before.
        let mut deadline = None;
        while !removed.is_cancelled() || deadline.is_some() {
            let greeted = timeout_at(deadline.unwrap_or(Instant::now() + SILENCE), self.greet(address)).await;
            let fault = match greeted.unwrap_or_else(|late| Err(late.into())) {
                Ok(socket) => {
                    *state.lock() =
                        Ok(Reachable { tunnel_port: address, silenced: silenced.clone(), lines: lines.clone() });
                    self.changed.notify_waiters();
                    deadline = Some(exchange(socket, &mut reports).await + SILENCE);
                    format!("the gateway at {address} has stopped answering")
                }
                Err(error) => format!("{error:#}"),
            };
            *state.lock() = Err(fault);
            if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                std::mem::take(&mut silenced).cancel();
            }
            sleep(RETRY).await;
        }
    }

    async fn greet(&self, address: SocketAddr) -> anyhow::Result<TcpStream> {
        let mut socket = hop::connect(&[address], &self.introduction.of_relay().encode()?).await?;
        let mut padding = vec![0; PADDING];
        let greeting = async {
            socket.write_all(&padding).await?;
            socket.read_exact(&mut padding).await
        };
        let greeted = timeout(GREETING, greeting).await.with_context(|| {
            format!("the gateway at {address} takes a connection and then stays silent, as when large packets are lost")
        })?;
        greeted.with_context(|| format!("the gateway at {address} hangs up on this relay, and its log says why"))?;
        Ok(socket)
    }
}

/// Reads beats and writes reports until either fails, and returns the time of the last beat.
async fn exchange(mut socket: TcpStream, reports: &mut mpsc::Receiver<Line>) -> Instant {
    let (mut reader, mut writer) = socket.split();
    let mut last_beat = Instant::now();
    let listening = async {
        while let Ok(Ok(_)) = timeout(SILENCE, reader.read_u8()).await {
            last_beat = Instant::now();
        }
    };
    let reporting = async {
        let mut batch = Vec::new();
        while reports.recv_many(&mut batch, USAGE_QUEUE).await > 0 {
            let lines: String = batch.drain(..).map(|line| serde_json::json!(line).to_string() + "\n").collect();
            if writer.write_all(lines.as_bytes()).await.is_err() {
                break;
            }
            sleep(USAGE_EVERY).await;
        }
    };
    tokio::select! {
        () = listening => {}
        () = reporting => {}
    }
    last_beat
}
