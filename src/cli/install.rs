//! `edgegate install`

use std::path::PathBuf;

use anyhow::Context;

use super::say;
use crate::app::Files;
use crate::config::{Config, KUBEEDGE_NAMESPACE, KUBELET_PORT, RELAY_PORT};
use crate::doctor::Doctor;
use crate::install::{Check, Installer, Wanted, clean_host, own_state_folder, verify};
use crate::kube::Cluster;
use crate::net::answer_probes;

/// The steps that the Helm chart runs around an install and an uninstall
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  edgegate install prepare --dry-run   what would stop an install, and what it would change"
)]
pub(super) struct Arguments {
    #[command(subcommand)]
    step: Step,
    /// Default: as kubectl finds it
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// KubeEdge's namespace
    #[arg(long, global = true, default_value = KUBEEDGE_NAMESPACE)]
    namespace: String,
}

#[derive(clap::Subcommand)]
enum Step {
    /// Check the cluster, then turn cloudStream off and record what was there
    Prepare {
        /// The gateway's settings file
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The gateway will be behind its own Service, and not on cloudcore's host
        #[arg(long)]
        behind_service: bool,
        /// Leave out a check; repeatable
        #[arg(long, value_enum, value_name = "CHECK")]
        skip: Vec<Check>,
        /// Print the plan, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// tunnel.caFile is the copy that this step makes
        #[arg(long, hide = true)]
        copy_ca: bool,
    },
    /// Wait for the chart's pods, then have the API server reach a connected edge
    Verify {
        /// The kubelet port of the gateways
        #[arg(long, value_name = "PORT", default_value_t = KUBELET_PORT)]
        gateway_port: u16,
    },
    /// Put back what `prepare` recorded
    Restore {
        /// Print the plan, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    #[command(hide = true)]
    OwnStateFolder { folder: PathBuf, user: u32 },
    /// A DaemonSet's pod must not exit, so the process keeps running and reports through its probe.
    #[command(hide = true)]
    CleanHost {
        state_folder: PathBuf,
        #[arg(long, default_value_t = RELAY_PORT)]
        relay_port: u16,
        #[arg(long)]
        probe_socket: PathBuf,
    },
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let cluster = || Cluster::connect_as_kubectl(self.kubeconfig.as_deref(), &self.namespace);
        let installer = |dry_run| anyhow::Ok(Installer { cluster: cluster()?, dry_run, say: |line| say(line) });
        match self.step {
            Step::Prepare { config: file, behind_service, skip, dry_run, copy_ca } => {
                let mut config =
                    Config::load(file.as_deref()).context("the settings are refused, and nothing was changed")?;
                config.tunnel.ca_file.take_if(|_| copy_ca);
                Files::load(&config).context("a file in the settings is unusable, and nothing was changed")?;
                let wanted = Wanted {
                    settings: file.map(std::fs::read_to_string).transpose()?.unwrap_or_else(|| "{}".into()),
                    is_behind_service: behind_service,
                    copies_ca: config.tunnel.ca_file.is_none(),
                    skipped: skip,
                    config,
                };
                installer(dry_run)?.prepare(&wanted).await
            }
            Step::Verify { gateway_port } => {
                verify(&Doctor { cluster: cluster()?, gateway_user: None, gateway_port }).await.map(say)
            }
            Step::Restore { dry_run } => installer(dry_run)?.restore().await,
            Step::OwnStateFolder { folder, user } => own_state_folder(&folder, user),
            Step::CleanHost { state_folder, relay_port, probe_socket } => {
                let termination = super::termination()?;
                let cleaning = async {
                    let fault = clean_host(&state_folder, relay_port).await.err().map(|fault| format!("{fault:#}"));
                    say(fault.as_deref().unwrap_or("This node is clean."));
                    answer_probes(&probe_socket, || fault.clone())?.await;
                    Ok(())
                };
                tokio::select! {
                    ended = cleaning => ended,
                    () = termination => Ok(()),
                }
            }
        }
    }
}
