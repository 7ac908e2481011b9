//! A fleet too large for one process's descriptors: several gateways, each with a driver of its own.

use std::process::Stdio;

use anyhow::Context;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::fleet::Fleet;
use crate::measure::round;
use crate::step::WAITING;

pub(crate) async fn run(fleet: &Fleet) -> anyhow::Result<Value> {
    let mut drivers = Vec::new();
    for share in 0..fleet.replicas {
        let mut child = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .arg(format!("--share={share}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let input = child.stdin.take().unwrap();
        let output = child.stdout.take().unwrap();
        drivers.push((input, BufReader::new(output).lines()));
    }
    loop {
        let mut lines = Vec::new();
        for (_, output) in &mut drivers {
            lines.push(output.next_line().await?.context("a driver failed")?);
        }
        if lines[0] != WAITING {
            return Ok(summary(&lines.iter().map(|line| line.parse()).collect::<Result<Vec<_>, _>>()?));
        }
        for (input, _) in &mut drivers {
            input.write_all(b"\n").await?;
        }
    }
}

fn summary(replicas: &[Value]) -> Value {
    let each = |pointer| replicas.iter().map(move |replica| replica.pointer(pointer).and_then(Value::as_f64).unwrap());
    let sum = |pointer| round(each(pointer).sum());
    let worst = |pointer| each(pointer).fold(0.0, f64::max);
    json!({
        "replicas": replicas,
        "together": {
            "tunnels": sum("/tunnels"),
            "memoryBeforeTunnelsMiB": sum("/memoryBeforeTunnelsMiB"),
            "memoryIdleMiB": sum("/memoryIdleMiB"),
            "memoryWithStreamsMiB": sum("/liveStreams/memoryMiB"),
            "idleCpuPercent": sum("/idleCpuPercent"),
            "cpuWithStreamsPercent": sum("/liveStreams/cpuPercent"),
            "streams": sum("/liveStreams/streams"),
            "echoErrors": sum("/liveStreams/echo/errors"),
            "worstEchoP99Ms": worst("/liveStreams/echo/p99Ms"),
            "edgesBack": sum("/restart/edgesBack"),
            "rollingRestartSeconds": sum("/restart/seconds"),
            "slowestReplicaSeconds": worst("/restart/seconds"),
            "requestsThatWorked": sum("/restart/requests/count"),
            "requestsThatFailed": sum("/restart/requests/errors"),
        },
    })
}
