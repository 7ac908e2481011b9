//! The pods and settings of cloudcore, the gateway, the relay and the approver.

use std::collections::HashMap;
use std::fmt::Debug;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{ConfigMap, Event, Node, Pod, PodSpec};
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, ResourceExt};

use crate::config::Config;
use crate::kube::{ApiError, CLOUDCORE, CloudcoreSettings, Cluster, call, has_ended, node_of};
use crate::status::{COMPONENT, GATEWAY, SETTINGS_ANNOTATION, cloud_pods, other_nodes};
use crate::telemetry::printable;
use crate::watches::takeover::{RECORD, Record};

const APPROVER: &str = "edgegate-csr-approver";
const RELAY: &str = "edgegate-host-relay";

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
    /// `None` if they may not be listed.
    pub konnectivity_pods: Option<Vec<Pod>>,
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
            konnectivity_pods: (pods("kube-system", "k8s-app=konnectivity-agent").await.ok())
                .zip(pods("kube-system", "app=konnectivity-agent").await.ok())
                .map(|(one, another)| [one, another].concat()),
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
