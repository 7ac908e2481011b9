//! `edgegate serve`

use std::path::PathBuf;

use crate::app::{App, run_as_sidecar};
use crate::config::Config;
use crate::telemetry::init_logging;

/// Run the gateway
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  edgegate serve                          in cloudcore's pod\n  edgegate serve --config edgegate.yaml   anywhere else"
)]
pub(super) struct Arguments {
    /// The settings file; cloudcore's pod needs none
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Run in cloudcore's pod: never exit on a fault, stop within a second, and reload the settings
    #[arg(long, env = "EDGEGATE_SIDECAR")]
    sidecar: bool,
    /// For the chart's probes
    #[arg(long, hide = true, conflicts_with = "sidecar")]
    probe_socket: Option<PathBuf>,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let termination = super::termination()?;
        if self.sidecar {
            run_as_sidecar(self.config, termination).await;
            return Ok(());
        }
        let config = Config::load(self.config.as_deref())?;
        init_logging(config.log);
        App::start(config, self.probe_socket.as_deref())?.run_until(termination).await
    }
}
