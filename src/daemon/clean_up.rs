//! `edgegate clean-up`

use anyhow::{Context, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::DeleteParams;

use crate::kube::{ClusterFlags, call};
use crate::publish::erase_from_nodes;
use crate::status::GATEWAY;
use crate::telemetry::say;

const TEST_POD: &str = "edgegate-doctor";

/// After an uninstall, remove edgegate's condition and annotation from the Nodes, and the pod of `helm test`
#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    cluster: ClusterFlags,
    /// For the chart's hook, which a tool that knows no hooks also runs at the install
    #[arg(long, hide = true)]
    if_uninstalled: bool,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let cluster = self.cluster.connect()?;
        let chart = call(cluster.own::<Deployment>().get_opt(GATEWAY)).await.context("cannot look for the chart")?;
        if chart.is_some_and(|chart| chart.metadata.deletion_timestamp.is_none()) {
            ensure!(
                self.if_uninstalled,
                "edgegate is still installed, and needs what this would remove; uninstall it first"
            );
            return Ok(());
        }
        match call(cluster.own::<Pod>().delete(TEST_POD, &DeleteParams::default())).await {
            Err(error) if error.code() != Some(404) => return Err(error).context("cannot delete the test's pod"),
            _ => {}
        }
        let count = erase_from_nodes(&cluster).await.context("cannot clean the Nodes; run this again")?;
        say(format_args!("Nodes that were cleaned: {count}."));
        Ok(())
    }
}
