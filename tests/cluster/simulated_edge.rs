//! The simulated edge as a process, for the cluster tests.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use edgegate::internals::{Dialler, Identity};

#[derive(Parser)]
struct Arguments {
    name: String,
    gateway: SocketAddr,
    certificate: PathBuf,
    key: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { name, gateway, certificate, key } = Arguments::parse();
    let identity = Identity { certificate: std::fs::read_to_string(certificate)?, key: std::fs::read_to_string(key)? };
    let edge = Dialler::new(gateway, &name, &identity)?.start();
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        if let Some(violation) = edge.observed.violations.lock().first() {
            anyhow::bail!("panic: {violation}");
        }
    }
}
