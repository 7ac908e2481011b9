//! The command line.

mod account;
mod approve;
mod check;
mod cluster;
mod demo;
mod doctor;
mod gateways;
mod nodes;
mod probe;
mod relay;
mod remove_rules;
mod serve;
mod streams;
mod table;
mod take_over;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::telemetry::end_logging;

/// A TLS gateway that makes KubeEdge nodes behave like any other kubelet
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  edgegate demo                           see it work, with no cluster
  edgegate doctor edge-a                  find out why a node is unreachable
  edgegate nodes --unreachable            list the Ready nodes that have no tunnel
  edgegate serve --config edgegate.yaml   run the gateway";

#[derive(Subcommand)]
enum Command {
    Serve(serve::Arguments),
    Check(check::Arguments),
    Demo(demo::Arguments),
    Doctor(doctor::Arguments),
    Nodes(nodes::Arguments),
    Streams(streams::Arguments),
    Approve(approve::Arguments),
    Relay(Box<relay::Arguments>),
    RemoveRules(remove_rules::Arguments),
    #[command(hide = true)]
    TakeOver(take_over::Arguments),
    #[command(hide = true)]
    Probe(probe::Arguments),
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
            Self::Serve(arguments) => arguments.run().await?,
            Self::Check(arguments) => arguments.run()?,
            Self::Demo(arguments) => arguments.run().await?,
            Self::Doctor(arguments) => return arguments.run().await,
            Self::Nodes(arguments) => return Box::pin(arguments.run()).await,
            Self::Streams(arguments) => return Box::pin(arguments.run()).await,
            Self::Relay(arguments) => Box::pin(arguments.run()).await?,
            Self::RemoveRules(arguments) => Box::pin(arguments.run()).await?,
            Self::TakeOver(arguments) => Box::pin(arguments.run()).await?,
            Self::Probe(arguments) => arguments.run().await?,
            Self::Approve(arguments) => Box::pin(arguments.run()).await?,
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
    std::env::args_os().next().is_some_and(|path| std::path::Path::new(&path).ends_with("kubectl-edgegate"))
}

/// A reader that has gone, as `head` does, is no reason to panic.
fn say(text: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{text}").ok();
}

/// Resolves on SIGTERM or SIGINT. Both are caught from this call on.
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
