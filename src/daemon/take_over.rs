//! `edgegate take-over`

use std::path::PathBuf;

use futures::future::OptionFuture;
use tokio::sync::watch;

use super::account::AccountFlags;
use crate::config::Log;
use crate::net::answer_probes;
use crate::takeover::Takeover;
use crate::telemetry::init_logging;
use crate::watches::takeover::Record;

/// For the chart: tell the relays to take the edges over, once a trial has shown that they can be served
#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    account: AccountFlags,
    /// Where cloudcore's pods are [default: --namespace]
    #[arg(long, value_name = "NAMESPACE")]
    cloudcore_namespace: Option<String>,
    /// A label of cloudcore's pods; repeatable
    #[arg(long, value_name = "KEY=VALUE", default_value = "kubeedge=cloudcore")]
    cloudcore_label: Vec<String>,
    /// The Service whose pods are the gateways
    #[arg(long, value_name = "NAME")]
    gateway_service: String,
    /// The DaemonSet that runs the relays
    #[arg(long, value_name = "NAME")]
    daemon_set: String,
    /// The gateways admit edges older than KubeEdge 1.16
    #[arg(long)]
    allow_shared_identity: bool,
    /// For the chart's probes
    #[arg(long)]
    probe_socket: Option<PathBuf>,
    #[command(flatten)]
    log: Log,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        init_logging(self.log);
        let termination = super::termination()?;
        let cluster = self.account.connect()?;
        let (record, known) = watch::channel(None::<Record>);
        let unready = move || match &*known.borrow() {
            Some(record) => (!record.taken_over).then(|| record.why_standing_by()),
            None => Some("the API server has not answered; check the chart's networkPolicy.apiServerPorts".into()),
        };
        let probes = self.probe_socket.as_deref().map(|path| answer_probes(path, unready)).transpose()?;
        let takeover = Takeover {
            cluster: cluster.with_cloudcore_in(self.cloudcore_namespace),
            gateway_service: self.gateway_service,
            daemon_set: self.daemon_set,
            cloudcore_labels: self.cloudcore_label.join(","),
            allows_shared_identity: self.allow_shared_identity,
            record,
        };
        tokio::select! {
            () = takeover.run() => {}
            Some(()) = OptionFuture::from(probes) => {}
            () = termination => {}
        }
        Ok(())
    }
}
