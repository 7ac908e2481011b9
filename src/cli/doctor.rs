//! `edgegate doctor`

use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};

use super::table::Format;
use crate::config::KUBELET_PORT;
use crate::doctor::{Doctor, Selection};
use crate::kube::ClusterFlags;
use crate::telemetry::say;
use crate::wire::NodeName;

/// Follow a request to an edge node hop by hop, and say what is broken; changes nothing
#[derive(clap::Args)]
#[command(after_help = "Exits 1 on a fault. It sees the most on the API server's host.\n\n\
                        Examples:\n  edgegate doctor edge-a\n  edgegate doctor -l site=plant\n  edgegate doctor -o json")]
pub(super) struct Arguments {
    /// Default: all edge nodes, with the findings grouped by cause
    node: Option<NodeName>,
    /// Only the edge nodes that match this label selector
    #[arg(short = 'l', long, conflicts_with = "node")]
    selector: Option<String>,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// The user whose rights are checked [default: the chart's service account, or else cloudcore's]
    #[arg(long, value_name = "USER")]
    gateway_user: Option<String>,
    /// The kubelet port of the gateways
    #[arg(long, value_name = "PORT", default_value_t = KUBELET_PORT)]
    gateway_port: u16,
    /// The output format; wide gives every hop of every node
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let Self { gateway_user, gateway_port, .. } = self;
        // It is drawn only if standard error is a terminal.
        let progress = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} nodes, {eta} left")?);
        let doctor = Doctor { cluster: self.cluster.connect()?, gateway_user, gateway_port, progress };
        let report =
            Box::pin(doctor.examine(self.node.map_or(Selection::Fleet(self.selector), Selection::One))).await?;
        match self.output {
            Format::Json => say(serde_json::to_string_pretty(&report)?),
            Format::Wide => say(format_args!("{report:#}")),
            Format::Text => say(&report),
        }
        Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
