//! `edgegate nodes`

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use comfy_table::{Table, presets};
use tokio::net::TcpStream;

use super::{Output, say};
use crate::admin::{NodeStatus, Status};
use crate::net::fetch;
use crate::telemetry::{printable, rounded};

const TIMEOUT: Duration = Duration::from_secs(10);
const NONE: &str = "-";

/// Show each edge node's tunnel and certificate, as the gateway on this host sees them
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  kubectl -n kubeedge exec deploy/edgegate -c edgegate -- edgegate nodes\n  edgegate nodes -o json"
)]
pub(super) struct Arguments {
    /// The gateway's admin listener, on loopback
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:10005")]
    admin: SocketAddr,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let asking = async {
            let (code, text) = fetch(TcpStream::connect(self.admin).await?, "localhost", "/nodes").await?;
            ensure!(code.is_success(), "the admin port answered {code}");
            Ok(serde_json::from_str::<Status>(&text)?)
        };
        let status = (tokio::time::timeout(TIMEOUT, asking).await.map_err(anyhow::Error::from).flatten())
            .with_context(|| {
                format!("no gateway answers at {}; run this in its pod or on its host, or give --admin", self.admin)
            })?;
        match self.output {
            Output::Json => say(serde_json::to_string_pretty(&status)?),
            Output::Text => {
                say(table(&status).trim_fmt());
                // As kubectl's remarks do, these go to standard error.
                let progress = &status.certificates;
                if progress.waiting > 0 {
                    eprintln!("{progress}. One that a request waits for goes first.");
                }
                progress.store_fault.iter().for_each(|fault| eprintln!("Warning: {}", printable(fault)));
            }
        }
        Ok(())
    }
}

fn table(status: &Status) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header([
        "NAME",
        "TUNNEL",
        "SINCE",
        "RTT",
        "STREAMS",
        "PORT",
        "CERT EXPIRES",
        "NOTES",
    ]);
    table.add_rows(status.nodes.iter().map(row));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table
}

fn row(node: &NodeStatus) -> [String; 8] {
    let time = |text: &Option<String>| humantime::parse_rfc3339(text.as_ref()?).ok();
    let until = |expiry: SystemTime| {
        expiry
            .duration_since(SystemTime::now())
            .map_or_else(|_| "expired".into(), |left| format!("in {}", rounded(left)))
    };
    let tunnel = &node.tunnel;
    let notes: Vec<_> = (tunnel.reason.iter().chain(&node.certificate_error).cloned())
        .chain(tunnel.shared_identity.then(|| "shared identity".into()))
        .chain(node.left_out.iter().map(|left| format!("{} is left out: {}", left.name, left.reason)))
        .map(|note| printable(&note))
        .collect();
    [
        Some(node.name.to_string()),
        Some(printable(&tunnel.state)),
        time(&tunnel.since).map(|since| rounded(since.elapsed().unwrap_or_default())),
        tunnel.round_trip_ms.map(|millis| format!("{millis:.1}ms")),
        Some(tunnel.streams.to_string()),
        node.kubelet_port.map(|port| port.to_string()),
        time(&node.certificate_expires).map(until),
        Some(notes.join("\n")),
    ]
    .map(|cell| cell.unwrap_or_else(|| NONE.into()))
}
