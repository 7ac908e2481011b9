//! Finding the chart's pods. An edge can create pods with any labels on itself, so only those on cloud nodes count.

use k8s_openapi::api::core::v1::{ContainerStatus, Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::config::Config;
use crate::kube::{ApiError, Cluster, call, node_of};
use crate::nodes::{EDGE_LABEL, Role};
use crate::watches::role_of;

/// The chart's Deployment, Service and account, and the gateway's container.
pub(crate) const GATEWAY: &str = "edgegate";
/// The annotation in which the chart gives each gateway's pod its settings file.
pub(crate) const SETTINGS_ANNOTATION: &str = "edgegate/settings";
pub(crate) const COMPONENT: &str = "app.kubernetes.io/name=edgegate,app.kubernetes.io/component";

/// The gateways that run. Those that drain still have streams, so they are included.
pub(super) struct GatewayPods {
    /// Each with its admin port.
    pub running: Vec<(String, u16)>,
    /// A pod on an edge that has the gateways' labels, and so is behind their Service.
    pub impostor: Option<String>,
}

impl GatewayPods {
    pub(super) async fn list(cluster: &Cluster) -> Result<Self, ApiError> {
        let (cloud, _) = other_nodes(cluster).await?;
        let labelled =
            call(cluster.own::<Pod>().list(&ListParams::default().labels(&format!("{COMPONENT}=gateway")))).await?;
        let (pods, impostors): (Vec<_>, Vec<_>) = labelled.into_iter().partition(|pod| is_in_cloud(pod, &cloud));
        let with_port = |pod: &Pod| {
            let settings = pod.annotations().get(SETTINGS_ANNOTATION).and_then(|it| Config::parse(it.as_bytes()).ok());
            (pod.name_any(), settings.unwrap_or_default().listen.admin.port())
        };
        Ok(Self {
            running: pods.iter().filter(|pod| is_running(pod, GATEWAY)).map(with_port).collect(),
            impostor: impostors.first().map(ResourceExt::name_any),
        })
    }
}

/// Returns the cloud's nodes, and the edges that lack their label.
pub(crate) async fn other_nodes(cluster: &Cluster) -> Result<(Vec<Node>, Vec<Node>), ApiError> {
    let others = call(cluster.all::<Node>().list(&ListParams::default().labels(&format!("!{EDGE_LABEL}")))).await?;
    Ok(others.into_iter().partition(|node| role_of(node) == Role::Cloud))
}

/// Returns the pods with these labels that are on one of the `cloud` nodes, or on none yet.
pub(crate) async fn cloud_pods(
    cluster: &Cluster,
    cloud: &[Node],
    namespace: &str,
    labels: &str,
) -> Result<Vec<Pod>, ApiError> {
    let api = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
    let mut pods = call(api.list(&ListParams::default().labels(labels))).await?.items;
    pods.retain(|pod| is_in_cloud(pod, cloud));
    Ok(pods)
}

fn is_in_cloud(pod: &Pod, cloud: &[Node]) -> bool {
    node_of(pod).is_none_or(|name| cloud.iter().any(|node| node.name_any() == name))
}

/// Returns the status of one of a pod's containers.
pub(crate) fn container_status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == name)
}

/// Says whether that container runs.
pub(crate) fn is_running(pod: &Pod, container: &str) -> bool {
    container_status(pod, container).and_then(|status| status.state.as_ref()?.running.as_ref()).is_some()
}
