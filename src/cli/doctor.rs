//! `edgegate doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use super::{Output, say};
use crate::config::{KUBEEDGE_NAMESPACE, KUBELET_PORT};
use crate::doctor::Doctor;
use crate::kube::Cluster;
use crate::wire::NodeName;

/// Follow a request to an edge node hop by hop, and say what is broken; changes nothing
#[derive(clap::Args)]
#[command(after_help = "Exits 1 on a fault. It sees the most on the API server's host.\n\n\
                        Examples:\n  edgegate doctor edge-a\n  edgegate doctor -o json")]
pub(super) struct Arguments {
    /// Default: the first 20 edge nodes
    node: Option<NodeName>,
    /// Default: as kubectl finds it
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// KubeEdge's namespace
    #[arg(long, default_value = KUBEEDGE_NAMESPACE)]
    namespace: String,
    /// The user whose rights are checked [default: the chart's service account, or else cloudcore's]
    #[arg(long, value_name = "USER")]
    gateway_user: Option<String>,
    /// The kubelet port of the gateways
    #[arg(long, value_name = "PORT", default_value_t = KUBELET_PORT)]
    gateway_port: u16,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let cluster = Cluster::connect_as_kubectl(self.kubeconfig.as_deref(), &self.namespace)?;
        let report = Doctor { cluster, gateway_user: self.gateway_user, gateway_port: self.gateway_port }
            .examine(self.node)
            .await?;
        match self.output {
            Output::Json => say(serde_json::to_string_pretty(&report)?),
            Output::Text => say(&report),
        }
        Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
