//! Which node a pod runs on.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{GetParams, ListParams};
use kube::{Api, Client};
use tokio::sync::Semaphore;

use crate::kube::{ApiError, call, call_retrying};
use crate::wire::NodeName;

const CONCURRENT_LOOKUPS: usize = 32;

/// Asks the API server about single pods.
pub(crate) struct Pods {
    client: Client,
    turns: Semaphore,
}

impl Pods {
    /// Wraps a client.
    pub(crate) fn new(client: Client) -> Self {
        Self { client, turns: Semaphore::new(CONCURRENT_LOOKUPS) }
    }

    /// Returns the nodes of the running pods that have `ip` as their first address, which is all that can be selected
    /// by.
    pub(crate) async fn nodes_at(&self, ip: IpAddr) -> Result<Vec<String>, ApiError> {
        let selection = format!("status.podIP={ip},status.phase!=Succeeded,status.phase!=Failed");
        let pods =
            call(Api::<Pod>::all(self.client.clone()).list(&ListParams::default().fields(&selection).match_any()))
                .await?;
        Ok(pods.into_iter().filter_map(|pod| pod.spec?.node_name).collect())
    }

    /// Returns the node that a pod runs on. The answer is from the API server's cache, and is never kept, since a pod's
    /// name can come back on another node.
    pub(crate) async fn node_of(&self, namespace: &str, name: &str) -> Result<Option<NodeName>, ApiError> {
        let found = Box::pin(call_retrying(|| async {
            let _turn = self.turns.acquire().await;
            Api::<Pod>::namespaced(self.client.clone(), namespace).get_with(name, &GetParams::any()).await
        }));
        match found.await {
            Ok(pod) => Ok(pod.spec.and_then(|spec| spec.node_name?.parse().ok())),
            Err(error) if error.code() == Some(404) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
