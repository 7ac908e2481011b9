//! Stands in for `daemon` on macOS and Windows, where the program only looks at a cluster.

/// There is no such command here.
#[derive(clap::Subcommand)]
pub(crate) enum Command {}

impl Command {
    /// Cannot be called.
    pub(crate) fn run(self) -> std::future::Ready<anyhow::Result<()>> {
        match self {}
    }
}
