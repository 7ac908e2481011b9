//! What one gateway keeps for each node, apart from its socket: its entry in the directory and its certificate.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use edgegate::internals::{Authority, CertificateCache, Directory, Live, NamePolicy, Node, Store, TestCa, choose};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::fleet::name;
use crate::measure::{Process, progress, round};

const IDLE: Duration = Duration::from_secs(10);
const LOOK_UPS: u32 = 100_000;
const MOVES: u32 = 1000;

fn address(index: u32) -> Ipv4Addr {
    Ipv4Addr::from(0x0a00_0001 + index)
}

fn node(index: u32, address: Ipv4Addr) -> Node {
    Node::new(name(index as usize).parse().unwrap(), [address.to_string().as_str()])
}

pub(crate) async fn run(nodes: u32) -> anyhow::Result<Value> {
    let process = Process(std::process::id());
    let directory = Arc::new(Directory::new(NamePolicy::default()));
    let issuer = Authority::issuer(Live::new(Some(TestCa::new("ca")?.authority()?)), Duration::from_hours(24));
    let certificates = CertificateCache::new(directory.clone(), issuer, Store::Nowhere, None, Arc::default())?;
    tokio::spawn(certificates.clone().maintain());
    let look_up = async |index| {
        certificates
            .get(
                &choose(None, Some((address(index), 10350).into()), &directory, None).subject,
                Ipv4Addr::LOCALHOST.into(),
            )
            .await
    };
    let mut memory = vec![process.memory_kib()];
    (0..nodes).for_each(|index| directory.upsert(node(index, address(index))));
    directory.mark_complete();
    memory.push(process.memory_kib());
    for index in progress("Minting", nodes as usize).wrap_iter(0..nodes) {
        look_up(index).await?;
    }
    memory.push(process.memory_kib());

    let cpu_while = async |work: &mut dyn FnMut()| {
        let before = process.cpu();
        work();
        sleep(IDLE).await;
        process.cpu().saturating_sub(before)
    };
    cpu_while(&mut || {}).await;
    let idle = cpu_while(&mut || {}).await;
    let began = Instant::now();
    for _ in 0..LOOK_UPS {
        look_up(fastrand::u32(..nodes)).await?;
    }
    let look_up = began.elapsed() / LOOK_UPS;
    let moves =
        cpu_while(&mut || (0..MOVES).for_each(|index| directory.upsert(node(index, address(nodes + index))))).await;

    let bytes_each = |step: usize| (memory[step + 1] - memory[step]) * 1024 / u64::from(nodes);
    Ok(json!({
        "nodes": nodes,
        "memoryMiB": (memory[2] - memory[0]) / 1024,
        "bytesPerNode": { "directory": bytes_each(0), "certificate": bytes_each(1) },
        "idleCpuPercent": round(100.0 * idle.div_duration_f64(IDLE)),
        "certificateLookUpNanos": look_up.as_nanos(),
        "newAddressAndCertificateMicros": (moves.saturating_sub(idle) / MOVES).as_micros(),
    }))
}
