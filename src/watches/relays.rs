//! Whether a relay runs beside each API server.

use std::sync::Arc;

use kube::runtime::watcher::Config;
use parking_lot::Mutex;

use super::gateways::ServiceEndpoints;
use crate::kube::{Cluster, Update, follow};
use crate::nodes::Directory;

/// The pods behind the chart's Service for the relays.
#[derive(Default)]
pub(crate) struct Relays(Mutex<ServiceEndpoints>);

impl Relays {
    /// Watches the Service for ever.
    pub(crate) async fn follow(self: Arc<Self>, cluster: Cluster, service: String) {
        let apply = |update| {
            if let Update::Changed(key, slice) = update {
                self.0.lock().put(key, slice);
            }
        };
        follow(cluster.own(), Config::default().labels(&ServiceEndpoints::selector(&service)), apply).await;
    }

    /// Counts the Nodes that run an API server and no ready relay. Without the Service none is known to.
    pub(crate) fn api_servers_without(&self, directory: &Directory) -> usize {
        let endpoints = self.0.lock();
        let lacks_one = |node: &String| !endpoints.pods(|it| it == node).iter().any(|pod| pod.is_ready());
        directory.api_server_nodes().iter().filter(|node| endpoints.exists() && lacks_one(node)).count()
    }
}
