//! Which node a pod runs on.

use k8s_openapi::api::core::v1::Pod;
use kube::api::GetParams;
use kube::{Api, Client};
use tokio::sync::Semaphore;

use crate::kube::{ApiError, call_retrying};
use crate::wire::NodeName;

const CONCURRENT_LOOKUPS: usize = 32;

pub(crate) struct Pods {
    client: Client,
    turns: Semaphore,
}

impl Pods {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, turns: Semaphore::new(CONCURRENT_LOOKUPS) }
    }

    /// From the API server's cache, and never kept: a pod's name can come back on another node.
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
