//! `edgegate nodes`

use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::Context;

use super::gateways::{Answers, Gateways};
use super::say;
use super::table::{Column, Format, age, size, table};
use crate::admin::{NodeStatus, Status};
use crate::telemetry::{printable, rounded};

/// Show each edge node's tunnel and certificate
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  edgegate nodes --unreachable\n  edgegate nodes -l site=plant -o wide\n  \
                        kubectl -n kubeedge exec deploy/edgegate -- edgegate nodes")]
pub(super) struct Arguments {
    /// Only the nodes that match this label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Only the nodes that are Ready and have no tunnel
    #[arg(long)]
    unreachable: bool,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    gateways: Gateways,
}

const COLUMNS: &[Column<NodeStatus>] = &[
    ("NAME", Format::Text, |node| Some(node.name.to_string())),
    ("READY", Format::Text, |node| node.ready.map(|is_ready| if is_ready { "True" } else { "False" }.into())),
    ("TUNNEL", Format::Text, |node| Some(node.tunnel.state.to_string())),
    ("SINCE", Format::Text, |node| age(node.tunnel.since.as_ref()?)),
    ("RTT", Format::Text, |node| node.tunnel.round_trip_ms.map(|millis| format!("{millis:.1}ms"))),
    ("STREAMS", Format::Text, |node| Some(node.tunnel.streams.to_string())),
    ("PORT", Format::Text, |node| node.kubelet_port.map(|port| port.to_string())),
    ("CERT EXPIRES", Format::Text, expiry),
    ("BREAKS", Format::Wide, |node| Some(node.totals.breaks.to_string())),
    ("TO EDGE", Format::Wide, |node| size(node.totals.link_bytes_to_edge)),
    ("FROM EDGE", Format::Wide, |node| size(node.totals.link_bytes_from_edge)),
    ("PEER", Format::Wide, |node| node.tunnel.peer.map(|peer| peer.ip().to_string())),
    ("GATEWAY", Format::Wide, |node| node.tunnel.gateway.map(|ip| ip.to_string())),
    ("NOTES", Format::Text, |node| Some(notes(node))),
];

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let (Answers { pages, code }, selected) =
            tokio::try_join!(self.gateways.ask("/nodes"), self.gateways.selected(self.selector.as_deref()))?;
        let mut status = pages.into_iter().reduce(Status::merge).context("no gateway answered")?;
        status.nodes.retain(|node| selected.as_ref().is_none_or(|names| names.contains(node.name.as_str())));
        status.nodes.retain(|node| !self.unreachable || node.is_unreachable());
        if self.output == Format::Json {
            say(serde_json::to_string_pretty(&status)?);
            return Ok(code);
        }
        // As kubectl's remarks do, these go to standard error.
        match status.nodes.is_empty() {
            true => eprintln!("No such edge nodes found."),
            false => say(table(COLUMNS, &status.nodes, self.output)),
        }
        let progress = &status.certificates;
        if progress.waiting > 0 {
            eprintln!("{progress}. One that a request waits for goes first.");
        }
        progress.store_fault.iter().for_each(|fault| eprintln!("Warning: {}", printable(fault)));
        Ok(code)
    }
}

fn expiry(node: &NodeStatus) -> Option<String> {
    let left = humantime::parse_rfc3339(node.certificate_expires.as_ref()?).ok()?.duration_since(SystemTime::now());
    Some(left.map_or_else(|_| "expired".into(), |left| format!("in {}", rounded(left))))
}

fn notes(node: &NodeStatus) -> String {
    let notes: Vec<_> = (node.tunnel.reason.iter().chain(&node.certificate_error).cloned())
        .chain(node.tunnel.shared_identity.then(|| "shared identity".into()))
        .chain(node.left_out.iter().map(|left| format!("{} is left out: {}", left.name, left.reason)))
        .collect();
    notes.join("; ")
}
