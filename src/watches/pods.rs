//! Keeps a table of pods in step with the cluster.

use std::sync::Arc;

use kube::runtime::watcher::Config;

use crate::kube::{Cluster, Update, follow};
use crate::pods::{Pod, PodTable, REACH_LABEL};

/// Fills `table` with the pods that may be reached, and keeps it current.
pub(crate) async fn feed_labelled_pods(cluster: Cluster, table: Arc<PodTable>) {
    feed(&cluster, Config::default().labels(&format!("{REACH_LABEL}=true")), &table).await;
}

/// Fills `table` with every pod, and keeps it current.
pub(crate) async fn feed_all_pods(cluster: Cluster, table: Arc<PodTable>) {
    feed(&cluster, Config::default(), &table).await;
}

async fn feed(cluster: &Cluster, selection: Config, table: &PodTable) {
    let apply = |update| match update {
        Update::Changed(key, pod) => table.put(&key, pod.as_ref().and_then(Pod::of)),
        Update::Listed => table.mark_complete(),
    };
    follow(cluster.all(), selection, apply).await;
}
