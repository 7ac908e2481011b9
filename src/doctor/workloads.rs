//! The pods and settings of cloudcore, the gateway and the relay. The install reads them too.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Container, ContainerStatus, Node, Pod, PodSpec};
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::kube::{ApiError, CLOUDCORE, CloudcoreSettings, Cluster, call};
use crate::nodes::EDGE_LABEL;

/// The chart's Deployment and account, the gateway's container, and the sidecar's ConfigMap.
pub(crate) const GATEWAY: &str = "edgegate";
pub(crate) const SETTINGS_FILE: &str = "edgegate.yaml";
const CHART_SETTINGS: &str = "edgegate-settings";
const OLDEST_MINOR: u32 = 22;

#[derive(Clone, Debug, Default)]
pub(crate) struct Workloads {
    pub namespace: String,
    /// As in `v1.34.3+k3s1`.
    pub kubernetes: String,
    pub cloud_nodes: Vec<Node>,
    pub cloudcore: Option<Deployment>,
    pub cloudcore_config: Option<ConfigMap>,
    pub cloudcore_pods: Vec<Pod>,
    pub chart: Option<Deployment>,
    pub chart_pods: Vec<Pod>,
    pub chart_settings: Option<String>,
    pub sidecar_settings: Option<String>,
    /// The chart's, or those of `deploy/relay.yaml`.
    pub relay_pods: Vec<Pod>,
    pub iptables_manager_pods: Vec<Pod>,
    pub konnectivity_pods: Vec<Pod>,
}

impl Workloads {
    pub(crate) async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let not_edges = ListParams::default().labels(&format!("!{EDGE_LABEL}"));
        let cloud_nodes = call(Api::<Node>::all(cluster.client.clone()).list(&not_edges)).await?.items;
        // An edge can create pods with any labels on itself, so those are left out.
        let pods = async |namespace: &str, labels: &str| {
            let api = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
            let mut pods = call(api.list(&ListParams::default().labels(labels))).await?.items;
            pods.retain(|pod| node_of(pod).is_none_or(|name| cloud_nodes.iter().any(|node| node.name_any() == name)));
            Ok::<_, ApiError>(pods)
        };
        let settings = async |name| {
            let map = get::<ConfigMap>(cluster, name).await?;
            Ok::<_, ApiError>(map.and_then(|map| map.data?.remove(SETTINGS_FILE)))
        };
        let (own, component) =
            (cluster.namespace.as_str(), "app.kubernetes.io/name=edgegate,app.kubernetes.io/component");
        let cloudcore = get::<Deployment>(cluster, CLOUDCORE).await?;
        let selector = cloudcore.clone().and_then(|deployment| Selector::try_from(deployment.spec?.selector).ok());
        Ok(Self {
            namespace: own.to_owned(),
            kubernetes: call(cluster.client.apiserver_version()).await?.git_version,
            cloudcore_config: get(cluster, CLOUDCORE).await?,
            cloudcore_pods: match selector {
                Some(selector) => pods(own, &selector.to_string()).await?,
                None => Vec::new(),
            },
            chart: get(cluster, GATEWAY).await?,
            chart_pods: pods(own, &format!("{component}=gateway")).await?,
            chart_settings: settings(CHART_SETTINGS).await?,
            sidecar_settings: settings(GATEWAY).await?,
            relay_pods: [
                pods(own, &format!("{component}=relay")).await?,
                pods(own, "app.kubernetes.io/name=edgegate-relay").await?,
            ]
            .concat(),
            iptables_manager_pods: pods(own, "kubeedge=iptables-manager").await?,
            konnectivity_pods: [
                pods("kube-system", "k8s-app=konnectivity-agent").await?,
                pods("kube-system", "app=konnectivity-agent").await?,
            ]
            .concat(),
            cloudcore,
            cloud_nodes,
        })
    }

    /// Says so if this Kubernetes cannot work.
    pub(crate) fn too_old(&self) -> Option<String> {
        release(&self.kubernetes)
            .is_some_and(|(minor, _)| minor < OLDEST_MINOR)
            .then(|| format!("Kubernetes is {}, and edgegate needs 1.{OLDEST_MINOR} or later", self.kubernetes))
    }

    pub(crate) fn cloudcore_settings(&self) -> Option<anyhow::Result<CloudcoreSettings>> {
        self.cloudcore_config.as_ref().map(CloudcoreSettings::of)
    }

    pub(crate) fn cloudcore_template(&self) -> Option<&PodSpec> {
        template(self.cloudcore.as_ref()?)
    }

    /// The gateway's container in cloudcore's Deployment.
    pub(crate) fn sidecar(&self) -> Option<&Container> {
        self.cloudcore_template()?.containers.iter().find(|container| container.name == GATEWAY)
    }

    pub(crate) fn has_gateway(&self) -> bool {
        self.chart.is_some() || self.sidecar().is_some()
    }

    /// The pods that run a gateway and are not being deleted.
    pub(crate) fn gateway_pods(&self) -> impl Iterator<Item = &Pod> {
        let has_sidecar = |pod: &&Pod| pod.spec.iter().flat_map(|spec| &spec.containers).any(|it| it.name == GATEWAY);
        staying(&self.chart_pods).chain(staying(&self.cloudcore_pods).filter(has_sidecar))
    }

    /// The gateway's settings file, if it has one.
    pub(crate) fn settings(&self) -> Option<&str> {
        match &self.chart {
            Some(_) => self.chart_settings.as_deref(),
            None => self.sidecar().and(self.sidecar_settings.as_deref()),
        }
    }
}

/// An object in KubeEdge's namespace.
pub(crate) async fn get<K>(cluster: &Cluster, name: &str) -> Result<Option<K>, ApiError>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug,
{
    Box::pin(call(Api::<K>::namespaced(cluster.client.clone(), &cluster.namespace).get_opt(name))).await
}

/// The minor and patch numbers of `v1.MINOR.PATCH…`.
pub(crate) fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.strip_prefix("v1.")?.split(|character: char| !character.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

pub(crate) fn template(deployment: &Deployment) -> Option<&PodSpec> {
    deployment.spec.as_ref()?.template.spec.as_ref()
}

/// Those that are neither being deleted nor left over from an eviction.
pub(crate) fn staying(pods: &[Pod]) -> impl Iterator<Item = &Pod> {
    let has_ended = |pod: &Pod| {
        pod.status
            .as_ref()
            .and_then(|status| status.phase.as_deref())
            .is_some_and(|phase| ["Failed", "Succeeded"].contains(&phase))
    };
    pods.iter().filter(move |pod| pod.metadata.deletion_timestamp.is_none() && !has_ended(pod))
}

pub(crate) fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub(crate) fn address_of(pod: &Pod) -> Option<std::net::IpAddr> {
    pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()
}

pub(crate) fn addresses_of(node: &Node) -> impl Iterator<Item = &str> {
    node.status.iter().flat_map(|status| status.addresses.iter().flatten()).map(|address| address.address.as_str())
}

pub(crate) fn container_status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == name)
}

pub(crate) fn is_running(pod: &Pod, container: &str) -> bool {
    container_status(pod, container).and_then(|status| status.state.as_ref()?.running.as_ref()).is_some()
}
