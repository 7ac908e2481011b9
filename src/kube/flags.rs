//! The flags by which a person names a cluster, as kubectl has them.

use std::path::PathBuf;

use super::Cluster;
use crate::config::KUBEEDGE_NAMESPACE;

/// Where the cluster is, and edgegate in it.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ClusterFlags {
    /// Default: as kubectl finds it
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// KubeEdge's namespace [default: kubeedge]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
}

impl ClusterFlags {
    /// Says whether any was given.
    pub(crate) fn are_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some() || self.namespace.is_some()
    }

    /// Makes the client.
    pub(crate) fn connect(&self) -> anyhow::Result<Cluster> {
        let namespace = self.namespace.as_deref().unwrap_or(KUBEEDGE_NAMESPACE);
        Cluster::connect_as_kubectl(self.kubeconfig.as_deref(), self.context.as_deref(), namespace)
    }
}
