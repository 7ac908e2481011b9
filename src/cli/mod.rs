//! The command line.

mod doctor;
mod gateways;
mod node;
mod nodes;
mod streams;
mod table;

use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::daemon;
use crate::telemetry::{end_logging, say};

/// A TLS gateway that makes KubeEdge nodes behave like any other kubelet
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  edgegate nodes --offline   list the edge nodes that have no tunnel
  edgegate nodes edge-a      show one, with its last breaks
  edgegate doctor edge-a     find out why it is unreachable";

#[derive(Subcommand)]
enum Command {
    Nodes(nodes::Arguments),
    Streams(streams::Arguments),
    Doctor(doctor::Arguments),
    #[command(flatten)]
    Daemon(daemon::Command),
    /// Print shell completions
    #[command(after_help = "Example:\n  edgegate completions bash >/etc/bash_completion.d/edgegate")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Runs the `edgegate` command on the process's arguments. `version` is what `--version` prints.
#[must_use]
pub fn main(version: &'static str) -> ExitCode {
    let name = if is_kubectl_plugin() { "kubectl edgegate" } else { "edgegate" };
    let matches = Arguments::command().bin_name(name).version(version).get_matches();
    let command = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let ran = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let ran = runtime.block_on(command.run());
        runtime.shutdown_timeout(Duration::from_millis(500));
        ran
    });
    end_logging(&ran.as_ref().err().map(|error| format!("edgegate: {error:#}\n")).unwrap_or_default());
    ran.unwrap_or(ExitCode::FAILURE)
}

impl Command {
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Nodes(arguments) => return Box::pin(arguments.run()).await,
            Self::Streams(arguments) => return Box::pin(arguments.run()).await,
            Self::Doctor(arguments) => return arguments.run().await,
            Self::Daemon(command) => Box::pin(command.run()).await?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "edgegate", &mut script);
                say(String::from_utf8_lossy(&script));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// kubectl runs `kubectl edgegate` by looking for a program of this name.
fn is_kubectl_plugin() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|path| std::path::Path::new(&path).file_stem() == Some("kubectl-edgegate".as_ref()))
}
