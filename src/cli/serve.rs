//! `edgegate serve`

use std::path::PathBuf;

use crate::app::App;
use crate::config::Config;
use crate::telemetry::init_logging;

/// Run the gateway
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  edgegate serve                          in cloudcore's pod\n  edgegate serve --config edgegate.yaml   anywhere else"
)]
pub struct Arguments {
    /// The settings file; cloudcore's pod needs none
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Arguments {
    pub async fn run(self) -> anyhow::Result<()> {
        let config = Config::load(self.config.as_deref())?;
        init_logging(config.log);
        let termination = super::termination()?;
        App::start(config).await?.run_until(termination).await
    }
}
