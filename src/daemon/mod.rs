//! The commands that run in the cloud, and so only on Linux.

mod account;
mod approve;
mod check;
mod clean_up;
mod demo;
mod probe;
mod relay;
mod remove_rules;
mod serve;
mod take_over;

use tokio::signal::unix::{SignalKind, signal};

/// One such command, with its arguments.
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Serve(serve::Arguments),
    Check(check::Arguments),
    Demo(demo::Arguments),
    Approve(approve::Arguments),
    Relay(Box<relay::Arguments>),
    RemoveRules(remove_rules::Arguments),
    CleanUp(clean_up::Arguments),
    #[command(hide = true)]
    TakeOver(take_over::Arguments),
    #[command(hide = true)]
    Probe(probe::Arguments),
}

impl Command {
    /// Runs it to its end.
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(arguments) => arguments.run().await,
            Self::Check(arguments) => arguments.run(),
            Self::Demo(arguments) => arguments.run().await,
            Self::Approve(arguments) => Box::pin(arguments.run()).await,
            Self::Relay(arguments) => Box::pin(arguments.run()).await,
            Self::RemoveRules(arguments) => Box::pin(arguments.run()).await,
            Self::CleanUp(arguments) => Box::pin(arguments.run()).await,
            Self::TakeOver(arguments) => Box::pin(arguments.run()).await,
            Self::Probe(arguments) => arguments.run().await,
        }
    }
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
