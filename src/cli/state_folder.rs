//! `edgegate own-state-folder`

use std::path::PathBuf;

use crate::pki::Store;

/// The chart's init container: gives a host's state folder to the gateway's user
#[derive(clap::Args)]
pub(super) struct Arguments {
    folder: PathBuf,
    user: u32,
}

impl Arguments {
    pub(super) fn run(self) -> anyhow::Result<()> {
        Store::hand_to(&self.folder, self.user)
    }
}
