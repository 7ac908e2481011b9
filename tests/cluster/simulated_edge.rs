//! The simulated edge as a process, for the cluster tests.

#[path = "../support/kubelet/mod.rs"]
mod kubelet;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use edgegate::internals::{Dialler, Identity};

#[derive(Parser)]
struct Arguments {
    name: String,
    gateway: SocketAddr,
    /// Without `.crt` and `.key`
    identity: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { name, gateway, identity } = Arguments::parse();
    let mut dialler = Dialler::new(gateway, &name, &Identity::read(&identity)?)?;
    dialler.open_ports = kubelet::ports::OPEN.into();
    let edge = dialler.start(kubelet::serve);
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        if let Some(violation) = edge.observed.violations.lock().first() {
            anyhow::bail!("panic: {violation}");
        }
    }
}
