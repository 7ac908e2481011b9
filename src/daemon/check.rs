//! `edgegate check`

use std::path::PathBuf;

use crate::app::{Files, connect, static_nodes};
use crate::config::Config;
use crate::nodes::{Directory, NamePolicy};
use crate::telemetry::say;

/// Validate the settings and the certificates they name, without serving
#[derive(clap::Args)]
#[command(after_help = "Example:\n  edgegate check --config edgegate.yaml")]
pub(crate) struct Arguments {
    /// The settings file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Arguments {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let config = Config::load(self.config.as_deref())?;
        let files = Files::load(&config)?;
        // A file meant for a pod is checked outside it.
        if config.kubeconfig.is_some() {
            connect(&config)?;
        }
        let otherwise = if config.nodes.is_some() { "self-signed" } else { "from the cluster" };
        for (what, description) in files.describe() {
            say(format_args!("{what}: {}", description.as_deref().unwrap_or(otherwise)));
        }
        let directory = Directory::new(NamePolicy::of(&config));
        static_nodes(&config, &directory);
        for listing in directory.names().iter().filter_map(|name| directory.listing(name.as_str())) {
            let names: Vec<_> = listing.addresses.iter().map(ToString::to_string).collect();
            say(format_args!("node {}: {}", listing.node.name, names.join(", ")));
            for (address, reason) in listing.left_out {
                say(format_args!("  {address} is left out: {reason}"));
            }
        }
        say("The settings are valid.");
        Ok(())
    }
}
