//! N tunnels, M live streams, then the gateway restarts and every edge redials at once.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use edgegate::internals::{Caller, Dial, Dialler, Edge, Exec, Protocol, Received, Setup};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::measure::{Latencies, Process, progress, round};
use crate::rolling;
use crate::step::keep_step;
use crate::support::Gateway;

const ECHO_SIZE: usize = 1024;
const ECHO_EVERY: Duration = Duration::from_millis(500);
const RESTART_PATIENCE: Duration = Duration::from_mins(1);
const REQUESTS: usize = 5000;

#[derive(clap::Args)]
pub(crate) struct Fleet {
    #[arg(long, default_value_t = 10_000)]
    pub nodes: usize,
    /// Each echoes 1 KiB of random bytes twice a second, which is compared
    #[arg(long, default_value_t = 1000)]
    pub streams: usize,
    #[arg(long, default_value_t = 10)]
    pub seconds: u64,
    /// Divides the tunnels and streams among this many gateways, each of which knows every node. They restart in turn
    #[arg(long, default_value_t = 1)]
    pub replicas: usize,
    /// Which of the replicas this process drives
    #[arg(long, hide = true)]
    pub share: Option<usize>,
}

pub(crate) fn name(index: usize) -> String {
    format!("edge-{index}")
}

pub(crate) fn setup(nodes: usize) -> anyhow::Result<Setup> {
    let mut setup = Setup::new(&[])?;
    let node = |(index, address): (usize, u32)| json!({ "name": name(index), "addresses": [Ipv4Addr::from(address)] });
    setup.settings["nodes"] = (0..nodes).zip(0x0a00_0001..).map(node).collect();
    Ok(setup)
}

/// Sends `size` random bytes to `cat`, and checks that exactly they come back.
pub(crate) async fn echo(exec: &mut Exec, size: usize) -> anyhow::Result<()> {
    let mut sent = vec![0; size];
    let mut received = Vec::new();
    fastrand::fill(&mut sent);
    exec.input.write(&sent).await?;
    while received.len() < size {
        match exec.output.next().await? {
            Received::Stdout(bytes) => received.extend_from_slice(&bytes),
            Received::Pong => {}
            Received::Ended(exit) => bail!("ended early: {exit:?}"),
        }
    }
    assert!(received == sent, "a wrong byte");
    Ok(())
}

/// The part of `total` that falls to one of several replicas.
fn portion(total: usize, share: usize, replicas: usize) -> Range<usize> {
    total * share / replicas..total * (share + 1) / replicas
}

impl Fleet {
    fn own(&self, total: usize) -> Range<usize> {
        portion(total, self.share.unwrap_or(0), self.replicas)
    }

    async fn keep_step(&self) -> anyhow::Result<()> {
        if self.share.is_some() { keep_step().await } else { Ok(()) }
    }

    pub(crate) async fn run(self) -> anyhow::Result<Value> {
        let tunnels = self.own(self.nodes).len();
        ensure!(tunnels >= 10, "give at least 10 nodes for each replica");
        let mut setup = setup(self.nodes)?;
        // The tests shorten this default.
        setup.settings["limits"]["redialWait"] = "8s".into();
        let began = Instant::now();
        let gateway = Gateway::start(setup).await;
        let start_up = began.elapsed();
        let process = Process(gateway.pid());
        let caller = gateway.caller();
        let diallers: Vec<_> = self.own(self.nodes).map(|index| dialler(&gateway, index)).collect::<Result<_, _>>()?;

        let bare = process.memory_kib();
        let mut edges = Vec::new();
        let mut memory_curve = Vec::new();
        let bar = progress("Connecting the edges", tunnels);
        for step in diallers.chunks(tunnels / 10) {
            memory_curve.push(json!([edges.len(), process.memory_kib() / 1024]));
            edges.extend(
                stream::iter(step).map(connect).buffered(100).inspect(|_| bar.inc(1)).try_collect::<Vec<_>>().await?,
            );
        }
        self.keep_step().await?;
        let idle = process.memory_kib();
        memory_curve.push(json!([edges.len(), idle / 1024]));
        let idle_cpu = cpu_share(process, tokio::time::sleep(Duration::from_secs(15))).await.1;
        self.keep_step().await?;

        let request_cpu = self.request_cost(&caller, process, idle_cpu).await?;
        let live = self.live_streams(&caller, process).await?;
        let lost = gateway.metric("tunnel_events_total{event=\"lost\"}").await;
        let peak = process.peak_memory_kib();
        ensure!(lost == 0, "{lost} tunnels were lost");
        self.keep_step().await?;
        let (restart, _still_connected) = match self.share {
            None => restart(gateway, edges, &diallers).await?,
            Some(share) => {
                let (report, gateway) =
                    rolling::run(gateway, &edges, self.own(self.nodes), (share, self.replicas)).await?;
                (report, (gateway, edges))
            }
        };
        self.keep_step().await?;
        Ok(json!({
            "nodes": self.nodes,
            "tunnels": tunnels,
            "startUpMs": start_up.as_millis(),
            "memoryBeforeTunnelsMiB": bare / 1024,
            "memoryIdleMiB": idle / 1024,
            "memoryPerIdleTunnelKiB": round((idle - bare) as f64 / tunnels as f64),
            "idleCpuPercent": idle_cpu,
            "cpuPerRequestMicros": request_cpu.as_micros(),
            "liveStreams": live,
            "restart": restart,
            "peakMemoryMiB": peak / 1024,
            "memoryCurve": memory_curve,
        }))
    }

    /// One pooled connection, each request to another node. The tunnels' pings meanwhile are subtracted.
    async fn request_cost(&self, caller: &Caller, process: Process, idle_percent: f64) -> anyhow::Result<Duration> {
        let mut connection = caller.connect(Dial::Host("10.0.0.1")).await?;
        let bar = progress("Timing requests", REQUESTS);
        let before = process.cpu();
        let began = Instant::now();
        for _ in bar.wrap_iter(0..REQUESTS) {
            let node = name(fastrand::usize(self.own(self.nodes)));
            let page = connection
                .get("/healthz", &[("X-Forwarded-Uri", &format!("/api/v1/nodes/{node}/proxy/healthz"))])
                .await?;
            ensure!(page.text == "ok", "{page:?}");
        }
        Ok(process.cpu().saturating_sub(before + began.elapsed().mul_f64(idle_percent / 100.0))
            / u32::try_from(REQUESTS)?)
    }

    async fn live_streams(&self, caller: &Caller, process: Process) -> anyhow::Result<Value> {
        let nodes = self.own(self.nodes);
        let streams = self.own(self.streams).len();
        let bar = progress("Running live streams", streams);
        let open = async |index: usize| {
            let protocol = [Protocol::Spdy, Protocol::WebSocket][index % 2];
            caller
                .connect(Dial::Host(&name(nodes.start + index % nodes.len())))
                .await?
                .exec(protocol, "web", &["cat"])
                .await
        };
        let shells: Vec<_> =
            stream::iter(0..streams).map(open).buffer_unordered(50).inspect(|_| bar.inc(1)).try_collect().await?;
        self.keep_step().await?;
        let end = Instant::now() + Duration::from_secs(self.seconds);
        let memory = Cell::new(0);
        let echoing = shells.into_iter().map(async |mut shell| {
            let latencies =
                Latencies::on_schedule(ECHO_EVERY, || Instant::now() < end, async || echo(&mut shell, ECHO_SIZE).await)
                    .await;
            if memory.get() == 0 {
                memory.set(process.memory_kib());
            }
            latencies
        });
        let (latencies, cpu) = cpu_share(process, join_all(echoing)).await;
        Ok(
            json!({ "streams": streams, "memoryMiB": memory.get() / 1024, "cpuPercent": cpu, "echo": Latencies::merge(latencies).report() }),
        )
    }
}

/// Each edge has an address of its own. With one for all, the kernel's search for a free port takes most of the time.
fn dialler(gateway: &Gateway, index: usize) -> anyhow::Result<Dialler> {
    let mut dialler = gateway.setup.dialler(gateway.tunnel, &name(index))?;
    dialler.source = Some(Ipv4Addr::from(0x7f01_0001 + u32::try_from(index)?));
    Ok(dialler)
}

async fn connect(dialler: &Dialler) -> anyhow::Result<Edge> {
    let edge = dialler.clone().start(crate::support::kubelet::serve);
    edge.connected().await.map(|()| edge)
}

/// In percent of one core.
async fn cpu_share<T>(process: Process, work: impl Future<Output = T>) -> (T, f64) {
    let began = Instant::now();
    let before = process.cpu();
    (work.await, round(100.0 * process.cpu().saturating_sub(before).div_duration_f64(began.elapsed())))
}

/// The first edge is back before the others, and serves execs meanwhile.
async fn restart(
    gateway: Gateway,
    edges: Vec<Edge>,
    diallers: &[Dialler],
) -> anyhow::Result<(Value, (Gateway, Vec<Edge>))> {
    let began = Instant::now();
    drop(edges);
    let gateway = gateway.restart().await;
    let over = CancellationToken::new();
    let caller = gateway.caller();
    let first = diallers[0].clone();
    let _end_on_error = over.clone().drop_guard();
    let until = over.clone();
    // On a runtime of its own, or it would measure this process's queue of handshakes.
    let execs = tokio::task::spawn_blocking(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(probe(caller, first, until))
    });
    gateway.metric_becomes("tunnels ", |tunnels| tunnels == 1).await;

    let bar = progress("Redialling all at once", diallers.len());
    let edges: Vec<_> =
        diallers[1..].iter().cloned().map(|dialler| dialler.start(crate::support::kubelet::serve)).collect();
    let back = || 1 + edges.iter().filter(|edge| edge.observed.connected.load(Relaxed)).count();
    while back() < diallers.len() && began.elapsed() < RESTART_PATIENCE {
        bar.set_position(back() as u64);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let edges_back = back();
    let took = began.elapsed();
    over.cancel();
    let report = json!({ "edgesBack": edges_back, "seconds": round(took.as_secs_f64()), "execMeanwhile": execs.await??.report() });
    Ok((report, (gateway, edges)))
}

async fn probe(caller: Caller, dialler: Dialler, over: CancellationToken) -> anyhow::Result<Latencies> {
    let _edge = connect(&dialler).await?;
    let exec = async || {
        let outcome = caller
            .connect(Dial::Host(&dialler.name))
            .await?
            .exec(Protocol::Spdy, "web", &["echo"])
            .await?
            .finish()
            .await?;
        outcome.exit.map(drop).map_err(anyhow::Error::msg)
    };
    Ok(Latencies::on_schedule(Duration::from_millis(100), || !over.is_cancelled(), exec).await)
}
