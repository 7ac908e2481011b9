//! `edgegate relay`

use super::account::AccountFlags;
use crate::config::Log;
use crate::relay::Relay;
use crate::telemetry::init_logging;

/// Send this host's connections to edge nodes to the right gateway, with their original destination
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  edgegate relay --kubeconfig relay.kubeconfig\n  edgegate relay --capture-10250   for prometheus-operator\n  edgegate relay --reach-port 9100 --reach-pods --reach-range 192.168.0.0/16   for node-exporter and labelled pods"
)]
pub(crate) struct Arguments {
    #[command(flatten)]
    account: AccountFlags,
    /// Where cloudcore's pods, Services and ConfigMap are [default: --namespace]
    #[arg(long, value_name = "NAMESPACE")]
    cloudcore_namespace: Option<String>,
    #[command(flatten)]
    relay: Relay,
    #[command(flatten)]
    log: Log,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        init_logging(self.log);
        let termination = super::termination()?;
        let cluster = self.account.connect()?;
        self.relay.run_until(cluster.with_cloudcore_in(self.cloudcore_namespace), termination).await
    }
}
