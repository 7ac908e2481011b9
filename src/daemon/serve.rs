//! `edgegate serve`

use std::path::PathBuf;

use crate::app::App;
use crate::config::Config;
use crate::telemetry::init_logging;

/// Run the gateway
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  edgegate serve   in a pod, with every default\n  edgegate serve --config edgegate.yaml"
)]
pub(crate) struct Arguments {
    /// The settings file [default: every setting's default, with the pod's service account]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// For the chart's probes
    #[arg(long, hide = true)]
    probe_socket: Option<PathBuf>,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let termination = super::termination()?;
        let config = Config::load(self.config.as_deref())?;
        init_logging(config.log);
        App::start(config, self.config, self.probe_socket.as_deref())?.run_until(termination).await
    }
}
