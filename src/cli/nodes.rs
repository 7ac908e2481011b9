//! `edgegate nodes`

use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;

use super::gateways::Gateways;
use super::table::{Column, Format, age, size, table};
use super::{node, streams};
use crate::status::{NodeStatus, Status};
use crate::telemetry::{printable, say};
use crate::wire::NodeName;

/// List the edge nodes with their tunnels, or show one with its last breaks, rules and streams
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  edgegate nodes --offline\n  edgegate nodes edge-a\n  \
                        edgegate nodes -l site=plant -o wide")]
pub(super) struct Arguments {
    /// The node to show
    #[arg(conflicts_with_all = ["selector", "offline", "flapping", "unreachable"])]
    name: Option<NodeName>,
    /// Only the nodes that match this label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Only the nodes that have no tunnel, or one that answers no ping
    #[arg(long)]
    offline: bool,
    /// Only the nodes with three breaks or more in the last half hour
    #[arg(long)]
    flapping: bool,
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
    ("NAME", Format::Text, |it| Some(it.name.to_string())),
    ("READY", Format::Text, node::ready),
    ("TUNNEL", Format::Text, |it| Some(node::state(it))),
    ("SINCE", Format::Text, |it| age(it.tunnel.since.as_ref()?)),
    ("RTT", Format::Text, node::round_trip),
    ("STREAMS", Format::Text, |it| Some(it.tunnel.streams.to_string())),
    ("BREAKS", Format::Text, |it| Some(it.totals.breaks.to_string())),
    ("ALLOWS", Format::Text, |it| Some(node::allows(it))),
    ("PORT", Format::Wide, |it| it.kubelet_port.map(|port| port.to_string())),
    ("CERT EXPIRES", Format::Wide, node::expiry),
    ("TO EDGE", Format::Wide, |it| size(it.totals.link_bytes_to_edge)),
    ("FROM EDGE", Format::Wide, |it| size(it.totals.link_bytes_from_edge)),
    ("PEER", Format::Wide, |it| it.tunnel.peer.map(|peer| peer.ip().to_string())),
    ("GATEWAY", Format::Wide, |it| it.tunnel.gateway.map(|ip| ip.to_string())),
    ("NOTES", Format::Text, |it| Some(node::short_notes(it))),
];

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let path = match &self.name {
            Some(name) => format!("/nodes?ping=true&node={name}"),
            None => format!("/nodes?ping={}", self.offline),
        };
        let ((pages, code), selected) =
            tokio::try_join!(self.gateways.ask(&path), self.gateways.selected(self.selector.as_deref()))?;
        let mut status = pages.into_iter().map(|it| it.1).reduce(Status::merge).context("no gateway answered")?;
        status.nodes.retain(|node| selected.as_ref().is_none_or(|names| names.contains(node.name.as_str())));
        match &self.name {
            Some(name) => self.show(&mut status, name).await?,
            None => self.list(&mut status)?,
        }
        if self.output != Format::Json {
            remark_on(&status);
        }
        Ok(code)
    }

    async fn show(&self, status: &mut Status, name: &NodeName) -> anyhow::Result<()> {
        status.nodes.retain(|node| node.name == *name);
        let node = status
            .nodes
            .first()
            .with_context(|| format!("there is no edge node {name}; `edgegate nodes` lists them"))?;
        let (open, _) = streams::list(&self.gateways).await?;
        let open: Vec<_> = open.into_iter().map(|it| it.1).filter(|stream| stream["node"] == name.as_str()).collect();
        if self.output == Format::Json {
            let mut whole = json!(status);
            whole.as_object_mut().map(|whole| whole.insert("streams".into(), open.into()));
            say(format_args!("{whole:#}"));
        } else {
            say(node::describe(node, &open, self.output));
        }
        Ok(())
    }

    fn list(&self, status: &mut Status) -> anyhow::Result<()> {
        let all = status.nodes.len();
        let not_ready = status.nodes.iter().filter(|node| node.is_offline() && !node.is_unreachable()).count();
        status.nodes.retain(|node| {
            (!self.offline || node.is_offline())
                && (!self.flapping || node.is_flapping())
                && (!self.unreachable || node.is_unreachable())
        });
        // As kubectl's remarks do, these go to standard error.
        match self.output {
            Format::Json => say(serde_json::to_string_pretty(&status)?),
            _ if all == 0 => eprintln!("No edge nodes found."),
            _ if status.nodes.is_empty() => eprintln!("None of the {all} edge nodes is {}.", self.conditions()),
            format => {
                say(table(COLUMNS, &status.nodes, format));
                if status.nodes.len() < all {
                    eprintln!("{} of {all} edge nodes. `edgegate nodes NAME` says more of each.", status.nodes.len());
                }
            }
        }
        if self.unreachable && not_ready > 0 && self.output != Format::Json {
            eprintln!("Not listed, because they are not Ready either: {not_ready}. --offline lists them too.");
        }
        Ok(())
    }

    fn conditions(&self) -> String {
        let all = [(self.offline, "offline"), (self.flapping, "flapping"), (self.unreachable, "Ready with no tunnel")];
        all.into_iter().filter_map(|(is_asked, words)| is_asked.then_some(words)).collect::<Vec<_>>().join(" and ")
    }
}

fn remark_on(Status { certificates, rules, lacks_stored_breaks, .. }: &Status) {
    if *lacks_stored_breaks {
        eprintln!("Warning: the gateways cannot read the stored breaks, so earlier ones are left out");
    }
    if certificates.waiting > 0 {
        eprintln!("{certificates}. One that a request waits for goes first.");
    }
    for fault in certificates.store_fault.iter().chain(&rules.fault) {
        eprintln!("Warning: {}", printable(fault));
    }
    for rule in &rules.covering_no_node {
        eprintln!("Warning: the access rule \"{}\" covers no node", printable(rule));
    }
}
