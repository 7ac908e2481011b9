//! The real binary in a process of its own. The tests and the load driver share this.

pub(crate) mod api_server;
pub(crate) mod cable;
pub(crate) mod http2;
pub(crate) mod kubelet;
pub(crate) mod rude_http2;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use edgegate::internals::{Caller, Edge, Setup};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_edgegate");
/// Only a test that is failing waits this long.
const PATIENCE: Duration = Duration::from_mins(1);

pub(crate) async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(crate) struct Gateway {
    /// Dropped first, while its log is still there.
    process: Process,
    pub setup: Setup,
    pub kubelet: SocketAddr,
    pub tunnel: SocketAddr,
    pub admin: SocketAddr,
    pub health: SocketAddr,
}

/// With the path of its log.
struct Process(Child, PathBuf);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
        let log = fs::read_to_string(&self.1).unwrap_or_default();
        assert!(!log.contains("panicked at") || std::thread::panicking(), "the gateway panicked: {log}");
    }
}

impl Gateway {
    pub(crate) async fn start(setup: Setup) -> Self {
        Self::start_after(setup, "true").await
    }

    /// `shell` runs first in the same process, to set its limits.
    pub(crate) async fn start_after(mut setup: Setup, shell: &str) -> Self {
        setup.settings["log"]["format"] = "json".into();
        // Most scenarios want an absent node's error, and not the wait before it.
        if setup.settings["limits"]["redialWait"].is_null() {
            setup.settings["limits"]["redialWait"] = "100ms".into();
        }
        let log = setup.path("gateway.log");
        let mut process = Process(
            Command::new("sh")
                .args(["-c", &format!("{shell} && exec \"$0\" serve --config \"$1\""), BINARY])
                .arg(setup.write_settings().unwrap())
                .stdout(Stdio::null())
                .stderr(fs::File::create(&log).unwrap())
                .spawn()
                .unwrap(),
            log.clone(),
        );
        let listening = eventually("the gateway to listen", async || {
            let log = fs::read_to_string(&log).unwrap();
            assert!(process.0.try_wait().unwrap().is_none(), "the gateway exited: {log}");
            json_lines(&log).into_iter().find(|line| line["message"] == "listening")
        })
        .await;
        let address = |name: &str| listening[name].as_str().unwrap().parse().unwrap();
        Self {
            kubelet: address("kubelet"),
            tunnel: address("tunnel"),
            admin: address("admin"),
            health: address("health"),
            setup,
            process,
        }
    }

    /// Kills it, and starts it again on the same ports.
    pub(crate) async fn restart(self) -> Self {
        let Self { mut setup, kubelet, tunnel, process, .. } = self;
        drop(process);
        setup.settings["listen"]["kubelet"] = kubelet.to_string().into();
        setup.settings["listen"]["tunnel"] = tunnel.to_string().into();
        Self::start(setup).await
    }

    pub(crate) async fn edge(&self, name: &str) -> Edge {
        let mut dialler = self.setup.dialler(self.tunnel, name).unwrap();
        dialler.redial = Duration::from_millis(200);
        dialler.open_ports = kubelet::ports::OPEN.into();
        let edge = dialler.start(kubelet::serve);
        edge.connected().await.unwrap();
        edge
    }

    /// With the API server's certificate.
    pub(crate) fn caller(&self) -> Caller {
        self.setup.caller(self.kubelet, Some(&self.setup.api_server)).unwrap()
    }

    pub(crate) fn anonymous(&self) -> Caller {
        self.setup.caller(self.kubelet, None).unwrap()
    }

    /// Waits for one log line that holds every part.
    pub(crate) async fn logs(&self, parts: &[&str]) {
        self.has_line("gateway.log", parts).await;
    }

    /// Waits for one audit line that holds every part.
    pub(crate) async fn audited(&self, parts: &[&str]) {
        self.has_line("audit.log", parts).await;
    }

    async fn has_line(&self, file: &str, parts: &[&str]) {
        let matches = |line: &str| parts.iter().all(|part| line.contains(part));
        let found = async || self.read(file).lines().any(matches).then_some(());
        eventually(&format!("a line with {parts:?} in {file}"), found).await;
    }

    pub(crate) fn read(&self, file: &str) -> String {
        fs::read_to_string(self.setup.path(file)).unwrap()
    }

    /// The sum of every series whose name and labels start with `edgegate_{prefix}`.
    pub(crate) async fn metric(&self, prefix: &str) -> u64 {
        let page = plain_get(self.admin, "/metrics").await;
        let series = page.lines().filter(|line| line.starts_with(&format!("edgegate_{prefix}")));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    pub(crate) async fn metric_becomes(&self, prefix: &str, wanted: impl Fn(u64) -> bool) {
        eventually(&format!("the metric {prefix}"), async || wanted(self.metric(prefix).await).then_some(())).await;
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub(crate) fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.0), signal).unwrap();
    }

    pub(crate) async fn exited(&mut self) -> ExitStatus {
        eventually("the gateway to exit", async || self.process.0.try_wait().unwrap()).await
    }
}

pub(crate) fn json_lines(text: &str) -> Vec<Value> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// The whole response, head included.
pub(crate) async fn plain_get(address: SocketAddr, path: &str) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).await.unwrap();
    let mut response = Vec::new();
    socket.read_to_end(&mut response).await.ok();
    String::from_utf8_lossy(&response).into()
}
