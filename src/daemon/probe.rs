//! `edgegate probe`

use std::path::PathBuf;

use anyhow::bail;

use crate::net::ask_readiness;

/// The chart's probe: succeeds if the process behind the socket is ready
#[derive(clap::Args)]
pub(crate) struct Arguments {
    socket: PathBuf,
    /// Succeed as long as it answers
    #[arg(long)]
    alive: bool,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match ask_readiness(&self.socket).await? {
            Some(reason) if !self.alive => bail!("{reason}"),
            _ => Ok(()),
        }
    }
}
