//! The pods and settings of cloudcore, the gateway, the relay and the approver.

use std::collections::HashMap;
use std::fmt::Debug;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{ConfigMap, ContainerStatus, Event, Node, Pod, PodSpec};
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, ResourceExt};

use crate::config::Config;
use crate::kube::{ApiError, CLOUDCORE, CloudcoreSettings, Cluster, call, has_ended, node_of};
use crate::nodes::{EDGE_LABEL, Role};
use crate::telemetry::printable;
use crate::watches::role_of;
use crate::watches::takeover::{RECORD, Record};

/// The chart's Deployment and account, and the gateway's container.
pub(super) const GATEWAY: &str = "edgegate";
const APPROVER: &str = "edgegate-csr-approver";
const RELAY: &str = "edgegate-host-relay";
/// The annotation in which the chart gives each gateway's pod its settings file.
const SETTINGS_ANNOTATION: &str = "edgegate/settings";
const COMPONENT: &str = "app.kubernetes.io/name=edgegate,app.kubernetes.io/component";

/// The objects that make up an install. Pods that have ended or are being deleted are left out.
#[derive(Clone, Debug, Default)]
pub(super) struct Workloads {
    pub namespace: String,
    /// As in `v1.34.3+k3s1`.
    pub kubernetes: String,
    pub cloud_nodes: Vec<Node>,
    pub unlabelled_edges: Vec<Node>,
    pub cloudcore: Option<Deployment>,
    pub cloudcore_config: Option<ConfigMap>,
    pub cloudcore_pods: Vec<Pod>,
    /// A namespace that has cloudcore's pods, if the one where they were expected has none.
    pub cloudcore_elsewhere: Option<String>,
    pub chart: Option<Deployment>,
    pub gateway_pods: Vec<Pod>,
    pub relay_pods: Vec<Pod>,
    pub approver: Option<Deployment>,
    pub approver_pods: Vec<Pod>,
    /// `None` without the chart.
    pub takeover: Option<Record>,
    pub takeover_pods: Vec<Pod>,
    /// Why Kubernetes refuses to create pods of the gateway, the relay, the approver and the takeover, by component.
    pub refusals: HashMap<&'static str, String>,
    pub iptables_manager_pods: Vec<Pod>,
    pub konnectivity_pods: Vec<Pod>,
    pub cilium_config: Option<ConfigMap>,
}

impl Workloads {
    pub(super) async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let (cloud_nodes, unlabelled_edges) = other_nodes(cluster).await?;
        let pods = async |namespace: &str, labels: &str| {
            let mut pods = cloud_pods(cluster, &cloud_nodes, namespace, labels).await?;
            pods.retain(|pod| pod.metadata.deletion_timestamp.is_none() && !has_ended(pod));
            // Of several pods that are down, the newest has the values that are in force.
            pods.sort_by_key(ResourceExt::creation_timestamp);
            Ok::<_, ApiError>(pods)
        };
        let system_maps = Api::<ConfigMap>::namespaced(cluster.client.clone(), "kube-system");
        let own = cluster.namespace.as_str();
        let chart = call(cluster.own().get_opt(GATEWAY)).await?;
        let named =
            chart.as_ref().and_then(settings_of).and_then(|settings| settings.ok()?.cluster.cloudcore_namespace);
        let cluster = &cluster.clone().with_cloudcore_in(named);
        let theirs = cluster.cloudcore_namespace.as_str();
        let cloudcore = call(cluster.of_cloudcore::<Deployment>().get_opt(CLOUDCORE)).await?;
        let selector = cloudcore.clone().and_then(|deployment| Selector::try_from(deployment.spec?.selector).ok());
        Ok(Self {
            namespace: own.to_owned(),
            kubernetes: call(cluster.client.apiserver_version()).await?.git_version,
            cloudcore_config: call(cluster.of_cloudcore().get_opt(CLOUDCORE)).await?,
            cloudcore_pods: match selector {
                Some(selector) => pods(theirs, &selector.to_string()).await?,
                None => Vec::new(),
            },
            cloudcore_elsewhere: match cloudcore {
                Some(_) => None,
                None => other_namespace_of_cloudcore(cluster, &cloud_nodes).await,
            },
            takeover: call(cluster.own().get_opt(RECORD)).await?.as_ref().map(Record::of),
            takeover_pods: pods(own, &format!("{COMPONENT}=takeover")).await?,
            refusals: refusals(cluster).await?,
            gateway_pods: pods(own, &format!("{COMPONENT}=gateway")).await?,
            relay_pods: pods(own, &format!("{COMPONENT}=relay")).await?,
            approver: call(cluster.own().get_opt(APPROVER)).await?,
            approver_pods: pods(own, &format!("{COMPONENT}=approver")).await?,
            iptables_manager_pods: pods(theirs, "kubeedge=iptables-manager").await?,
            konnectivity_pods: [
                pods("kube-system", "k8s-app=konnectivity-agent").await?,
                pods("kube-system", "app=konnectivity-agent").await?,
            ]
            .concat(),
            cilium_config: call(system_maps.get_opt("cilium-config")).await?,
            cloudcore,
            chart,
            cloud_nodes,
            unlabelled_edges,
        })
    }

    pub(super) fn cloudcore_settings(&self) -> Option<anyhow::Result<CloudcoreSettings>> {
        self.cloudcore_config.as_ref().map(CloudcoreSettings::of)
    }

    pub(super) fn cloudcore_template(&self) -> Option<&PodSpec> {
        self.cloudcore.as_ref()?.spec.as_ref()?.template.spec.as_ref()
    }

    /// The settings that the chart gives its gateways. Those of a gateway on a host cannot be seen.
    pub(super) fn settings(&self) -> Option<anyhow::Result<Config>> {
        settings_of(self.chart.as_ref()?)
    }

    /// Returns the record, if cloudStream still has the edges.
    pub(super) fn standing_by(&self) -> Option<&Record> {
        self.takeover.as_ref().filter(|record| !record.taken_over)
    }
}

fn settings_of(chart: &Deployment) -> Option<anyhow::Result<Config>> {
    let pod = chart.spec.as_ref()?.template.metadata.as_ref()?;
    Some(Config::parse(pod.annotations.as_ref()?.get(SETTINGS_ANNOTATION)?.as_bytes()))
}

async fn other_namespace_of_cloudcore(cluster: &Cluster, cloud: &[Node]) -> Option<String> {
    let pods = call(cluster.all::<Pod>().list(&ListParams::default().labels("kubeedge=cloudcore"))).await.ok()?;
    let is_in_cloud = |pod: &Pod| cloud.iter().any(|node| Some(node.name_any().as_str()) == node_of(pod));
    pods.into_iter().filter(is_in_cloud).filter_map(|pod| pod.namespace()).find(|it| *it != cluster.cloudcore_namespace)
}

/// A Deployment has the reason in its status. A DaemonSet has it only in an Event.
async fn refusals(cluster: &Cluster) -> Result<HashMap<&'static str, String>, ApiError> {
    let mut refusals = HashMap::new();
    for (component, name) in [("gateway", GATEWAY), ("approver", APPROVER), ("takeover", RECORD)] {
        let status = call(cluster.own::<Deployment>().get_opt(name)).await?.and_then(|it| it.status?.conditions);
        let failure = status.into_iter().flatten().find(|it| it.type_ == "ReplicaFailure" && it.status == "True");
        refusals.extend(failure.and_then(|failure| Some((component, printable(&failure.message?)))));
    }
    let lacks_pods = |set: &DaemonSet| {
        let counts = set.status.clone().unwrap_or_default();
        counts.observed_generation != set.metadata.generation
            || counts.updated_number_scheduled.unwrap_or(0) < counts.desired_number_scheduled
    };
    if let Some(uid) = call(cluster.own().get_opt(RELAY)).await?.filter(lacks_pods).and_then(|set| set.uid()) {
        let events = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
        let latest =
            call(cluster.own::<Event>().list(&events)).await?.into_iter().max_by_key(|it| it.last_timestamp.clone());
        let failure = latest.filter(|event| event.reason.as_deref() == Some("FailedCreate"));
        refusals.extend(failure.and_then(|failure| Some(("relay", printable(&failure.message?)))));
    }
    Ok(refusals)
}

/// Returns the cloud's nodes, and the edges that lack their label.
async fn other_nodes(cluster: &Cluster) -> Result<(Vec<Node>, Vec<Node>), ApiError> {
    let others = call(cluster.all::<Node>().list(&ListParams::default().labels(&format!("!{EDGE_LABEL}")))).await?;
    Ok(others.into_iter().partition(|node| role_of(node) == Role::Cloud))
}

/// An edge can create pods with any labels on itself, so those are left out.
async fn cloud_pods(cluster: &Cluster, cloud: &[Node], namespace: &str, labels: &str) -> Result<Vec<Pod>, ApiError> {
    let api = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
    let mut pods = call(api.list(&ListParams::default().labels(labels))).await?.items;
    pods.retain(|pod| node_of(pod).is_none_or(|name| cloud.iter().any(|node| node.name_any() == name)));
    Ok(pods)
}

/// Returns each gateway's pod with its admin port. Those that drain still have streams, so they are included.
pub(crate) async fn running_gateways(cluster: &Cluster) -> Result<Vec<(Pod, u16)>, ApiError> {
    let (cloud_nodes, _) = other_nodes(cluster).await?;
    let pods = cloud_pods(cluster, &cloud_nodes, &cluster.namespace, &format!("{COMPONENT}=gateway")).await?;
    let with_port = |pod: Pod| {
        let settings = pod.annotations().get(SETTINGS_ANNOTATION).and_then(|text| Config::parse(text.as_bytes()).ok());
        (pod, settings.unwrap_or_default().listen.admin.port())
    };
    Ok(pods.into_iter().filter(|pod| is_running(pod, GATEWAY)).map(with_port).collect())
}

pub(super) fn container_status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == name)
}

pub(super) fn is_running(pod: &Pod, container: &str) -> bool {
    container_status(pod, container).and_then(|status| status.state.as_ref()?.running.as_ref()).is_some()
}
