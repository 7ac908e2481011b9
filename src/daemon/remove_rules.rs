//! `edgegate remove-rules`

use crate::relay::remove_rules;

/// Remove the packet rules that a relay has left on this host; a relay that runs writes them again
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo edgegate remove-rules")]
pub(crate) struct Arguments {}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        remove_rules().await?;
        crate::telemetry::say("This host has no rules of edgegate's.");
        Ok(())
    }
}
