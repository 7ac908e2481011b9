//! `edgegate approve`

use std::sync::Arc;

use futures::future::OptionFuture;
use ipnet::IpNet;
use tracing::info;

use super::account::AccountFlags;
use crate::config::{KUBELET_SERVING_SIGNER, Log};
use crate::kube::CLOUDCORE;
use crate::nodes::{Directory, NamePolicy};
use crate::pki::{ApprovalPolicy, CloudNodes, approve_forever};
use crate::publish::watch_for_no_gateway;
use crate::telemetry::init_logging;
use crate::watches::feed_directory;

/// Approve or deny the gateway's certificate requests, under a separate account
#[derive(clap::Args)]
#[command(after_help = "Example:\n  edgegate approve --kubeconfig approver.kubeconfig --address-range 192.168.0.0/16")]
pub(crate) struct Arguments {
    #[command(flatten)]
    account: AccountFlags,
    /// The gateway's user name; nobody else's requests are touched [default: the service account NAMESPACE/cloudcore]
    #[arg(long, value_name = "USER")]
    requester: Option<String>,
    /// Only requests to this signer are decided
    #[arg(long, value_name = "NAME", default_value = KUBELET_SERVING_SIGNER)]
    signer_name: String,
    /// Requests for longer are denied
    #[arg(long, value_name = "DURATION", default_value = "30d")]
    max_lifetime: humantime::Duration,
    /// Deny IP addresses outside these ranges; repeatable
    #[arg(long, value_name = "CIDR", value_parser = crate::config::address_range)]
    address_range: Vec<IpNet>,
    /// The chart's Service, whose pods are the gateways [default: they are in the tunnelport record]
    #[arg(long, value_name = "NAME")]
    gateway_service: Option<String>,
    /// A ConfigMap in which the cloud's nodes are remembered across restarts [default: only while this runs]
    #[arg(long, value_name = "NAME")]
    cloud_nodes: Option<String>,
    /// Set the Nodes' condition EdgeTunnelUnavailable to Unknown while no gateway runs
    #[arg(long, requires = "gateway_service")]
    tunnel_conditions: bool,
    #[command(flatten)]
    log: Log,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        init_logging(self.log);
        let termination = super::termination()?;
        let cluster = self.account.connect()?;
        let directory = Arc::new(Directory::new(NamePolicy { address_ranges: self.address_range }));
        let requester = self.requester.unwrap_or_else(|| cluster.service_account(CLOUDCORE));
        info!("deciding the requests of {requester} to {}", self.signer_name);
        let policy = ApprovalPolicy { requester, signer: self.signer_name, max_lifetime: self.max_lifetime.into() };
        let approving = async {
            let cloud_nodes = CloudNodes::new(directory.clone());
            let maps = cluster.own();
            let stored = self.cloud_nodes.as_deref();
            OptionFuture::from(stored.map(|name| cloud_nodes.load(&maps, name))).await;
            let marking = self.tunnel_conditions.then(|| watch_for_no_gateway(cluster.clone(), directory.clone()));
            tokio::join!(
                OptionFuture::from(marking),
                feed_directory(cluster.clone(), self.gateway_service, directory.clone(), vec![cloud_nodes.clone()]),
                OptionFuture::from(stored.map(|name| cloud_nodes.keep_stored(&maps, name))),
                approve_forever(cluster.clone(), policy, directory),
            )
        };
        tokio::select! {
            _ = approving => {}
            () = termination => {}
        }
        Ok(())
    }
}
