//! The little that the install needs to know of each edge node.

use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::doctor::workloads::release;
use crate::kube::{ApiError, Cluster, call};
use crate::nodes::{EDGE_LABEL, HOLDER_ANNOTATION};

const PAGE_SIZE: u32 = 250;

#[derive(Clone, Debug)]
pub(super) struct Edge {
    pub name: String,
    /// The minor number of its KubeEdge release.
    pub release: Option<u32>,
    pub is_ready: bool,
    /// Whether a gateway has held its tunnel.
    pub has_holder: bool,
}

impl Edge {
    pub(super) fn of(node: &Node) -> Self {
        let status = node.status.as_ref();
        let version = status.and_then(|status| status.node_info.as_ref()?.kubelet_version.split_once("-kubeedge-"));
        let mut conditions = status.and_then(|status| status.conditions.as_ref()).into_iter().flatten();
        Self {
            name: node.name_any(),
            release: version.and_then(|(_, kubeedge)| release(kubeedge)).map(|(minor, _)| minor),
            is_ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            has_holder: node.annotations().contains_key(HOLDER_ANNOTATION),
        }
    }

    /// Those likeliest to have a tunnel come first.
    pub(super) async fn list(cluster: &Cluster) -> Result<Vec<Self>, ApiError> {
        let (api, mut edges) = (Api::<Node>::all(cluster.client.clone()), Vec::new());
        let mut params = ListParams::default().labels(EDGE_LABEL).limit(PAGE_SIZE);
        loop {
            let page = call(api.list(&params)).await?;
            edges.extend(page.items.iter().map(Self::of));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                edges.sort_by_key(|edge| (!edge.is_ready, !edge.has_holder));
                return Ok(edges);
            }
        }
    }
}
