//! The flags by which a long-running command names its cluster.

use std::path::PathBuf;

use crate::config::KUBEEDGE_NAMESPACE;
use crate::kube::Cluster;

#[derive(clap::Args)]
pub(super) struct AccountFlags {
    /// Default: the pod's service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// KubeEdge's namespace
    #[arg(long, default_value = KUBEEDGE_NAMESPACE)]
    namespace: String,
}

impl AccountFlags {
    pub(super) fn connect(&self) -> anyhow::Result<Cluster> {
        Cluster::connect(self.kubeconfig.as_deref(), &self.namespace)
    }
}
