//! The load driver. It runs the real binary in another process, on loopback.
//!
//! `cargo bench --bench load` measures everything; `-- --help` lists the parts.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a benchmark fails by panicking")]
#![allow(clippy::cast_precision_loss, reason = "counts become figures")]

mod bookkeeping;
mod delay;
mod fleet;
mod handshakes;
mod lab;
mod measure;
mod plot;
mod replicas;
mod rolling;
mod scrape;
mod soak;
mod step;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support/mod.rs"]
mod support;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use serde_json::{Value, json};

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    scenario: Option<Scenario>,
    /// Where the JSON and the plot go
    #[arg(long, global = true, default_value = "target/load")]
    out: PathBuf,
    /// `cargo bench` passes this
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Scenario {
    /// Many tunnels, live streams, and a restart
    Fleet(fleet::Fleet),
    /// One gateway's records of a whole fleet, with no sockets
    Bookkeeping {
        #[arg(long, default_value_t = 100_000)]
        nodes: u32,
    },
    /// Handshake storms, beside plain rustls
    Handshakes,
    /// Mixed, checksummed streams while edges reconnect and certificates renew; fails on a wrong byte or a leak
    Soak(soak::Soak),
    #[command(hide = true)]
    PlainRustls { folder: PathBuf },
    #[command(flatten)]
    Lab(lab::Tool),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { scenario, out, .. } = Arguments::parse();
    edgegate::internals::raise_descriptor_limit();
    let (name, results) = match scenario {
        None => ("load", everything().await?),
        Some(Scenario::Fleet(fleet)) if fleet.share.is_some() => return fleet.run().await.map(|own| println!("{own}")),
        Some(Scenario::Fleet(fleet)) if fleet.replicas > 1 => ("replicas", replicas::run(&fleet).await?),
        Some(Scenario::Bookkeeping { nodes }) => ("bookkeeping", bookkeeping::run(nodes).await?),
        Some(Scenario::Fleet(fleet)) => ("fleet", json!({ "fleets": [fleet.run().await?] })),
        Some(Scenario::Handshakes) => ("handshakes", handshakes::run().await?),
        Some(Scenario::Soak(soak)) => ("soak", soak.run().await?),
        Some(Scenario::PlainRustls { folder }) => return handshakes::serve_plain(&folder).await,
        Some(Scenario::Lab(tool)) => return tool.run().await,
    };
    std::fs::create_dir_all(&out)?;
    std::fs::write(out.join(format!("{name}.json")), format!("{results:#}\n"))?;
    if let Some(largest) = results["fleets"].as_array().and_then(|fleets| fleets.last()) {
        std::fs::write(out.join(format!("{name}.svg")), plot::fleet(largest))?;
    }
    println!("{:#}\nWritten to {}", without_curves(results.clone()), out.display());
    match results["failures"].as_array().filter(|failures| !failures.is_empty()) {
        Some(failures) => anyhow::bail!("{failures:?}"),
        None => Ok(()),
    }
}

async fn everything() -> anyhow::Result<Value> {
    let mut fleets = Vec::new();
    for nodes in [1000, 10_000] {
        fleets.push(fleet::Fleet { nodes, streams: nodes / 10, seconds: 10, replicas: 1, share: None }.run().await?);
    }
    Ok(json!({ "fleets": fleets, "handshakes": handshakes::run().await? }))
}

fn without_curves(value: Value) -> Value {
    match value {
        Value::Object(map) => map
            .into_iter()
            .filter(|(key, _)| !key.ends_with("Curve"))
            .map(|(key, value)| (key, without_curves(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_curves).collect(),
        other => other,
    }
}
