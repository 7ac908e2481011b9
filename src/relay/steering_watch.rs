//! Gathers the facts that steering is planned from.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::runtime::watcher::Config;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::capture::steering::{Facts, ServiceFacts, Steering};
use crate::kube::{CLOUDCORE, CloudcoreSettings, Cluster, StreamPorts, Update, follow, only, pod_ips};
use crate::watches::{FeedObserver, GatewayPod};

/// The ports in cloudcore's settings now, and those before the last change.
const PORTS_REMEMBERED: usize = 2;

/// The operator's part of steering.
pub(super) struct SteeringPolicy {
    /// The Node that this host is.
    pub node_name: String,
    pub cloudcore_labels: BTreeMap<String, String>,
    /// The gateways' ports. They stand in for cloudStream's where cloudcore has no ConfigMap.
    pub gateway_ports: StreamPorts,
}

/// Follows cloudcore's settings and pods. Services and gateways come from the node directory's watches.
pub(super) struct SteeringWatch {
    policy: SteeringPolicy,
    cluster: Cluster,
    facts: watch::Sender<Facts>,
    has_settings: CancellationToken,
    has_pods: CancellationToken,
}

impl SteeringWatch {
    pub(super) fn new(policy: SteeringPolicy, cluster: Cluster) -> Arc<Self> {
        let [has_settings, has_pods] = [(); 2].map(|()| CancellationToken::new());
        Arc::new(Self { policy, cluster, facts: watch::Sender::default(), has_settings, has_pods })
    }

    pub(super) async fn follow(self: Arc<Self>) {
        tokio::join!(self.follow_settings(), self.follow_pods());
    }

    pub(super) async fn loaded(&self) {
        tokio::join!(self.has_settings.cancelled(), self.has_pods.cancelled());
    }

    pub(super) fn plans(self: &Arc<Self>) -> Plans {
        Plans { watch: self.clone(), facts: self.facts.subscribe() }
    }

    async fn follow_settings(&self) {
        let apply = |update| match update {
            Update::Changed(_, Some(map)) => match CloudcoreSettings::of(&map) {
                Ok(settings) => self.facts.send_modify(|facts| note_settings(facts, &settings)),
                Err(error) => warn!("cloudStream's ports cannot be read: {error:#}; correct cloudcore's ConfigMap"),
            },
            // A running cloudcore keeps its mounted copy, so a deletion frees no port.
            Update::Changed(_, None) => {}
            Update::Listed => {
                if self.facts.borrow().stream_ports.is_empty() {
                    let assumed = CloudcoreSettings { stream_ports: self.policy.gateway_ports, ..Default::default() };
                    self.facts.send_modify(|facts| note_settings(facts, &assumed));
                }
                self.has_settings.cancel();
            }
        };
        follow(self.cluster.own(), only(CLOUDCORE), apply).await;
    }

    /// Every packet for a pod passes the pod's own host, so the pods on other hosts are left to their relays.
    async fn follow_pods(&self) {
        let labels: Vec<_> = self.policy.cloudcore_labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let here = format!("spec.nodeName={},status.phase!=Failed,status.phase!=Succeeded", self.policy.node_name);
        let apply = |update| match update {
            Update::Changed(key, Some(pod)) => {
                self.facts.send_modify(|it| drop(it.pods.insert(key, own_addresses(&pod))))
            }
            Update::Changed(key, None) => self.facts.send_modify(|facts| drop(facts.pods.remove(&key))),
            Update::Listed => self.has_pods.cancel(),
        };
        follow(self.cluster.own(), Config::default().labels(&labels.join(",")).fields(&here), apply).await;
    }
}

impl FeedObserver for SteeringWatch {
    fn service(&self, key: &str, service: &Service) {
        let service = ServiceFacts::of(service, &self.cluster.namespace, &self.policy.cloudcore_labels);
        self.facts.send_modify(|facts| match service {
            Some(service) => drop(facts.services.insert(key.to_owned(), service)),
            None => drop(facts.services.remove(key)),
        });
    }

    fn gateways(&self, pods: &[GatewayPod]) {
        if self.facts.borrow().gateways != pods {
            self.facts.send_modify(|facts| facts.gateways = pods.to_vec());
        }
    }
}

/// One reader's view of the steering that the facts call for.
pub(super) struct Plans {
    watch: Arc<SteeringWatch>,
    facts: watch::Receiver<Facts>,
}

impl Plans {
    /// Resolves when a fact has changed.
    pub(super) async fn changed(&mut self) {
        self.facts.changed().await.ok();
    }

    pub(super) fn current(&mut self) -> Steering {
        let SteeringPolicy { node_name, gateway_ports, .. } = &self.watch.policy;
        Steering::plan(&self.facts.borrow_and_update(), node_name, *gateway_ports)
    }
}

fn note_settings(facts: &mut Facts, settings: &CloudcoreSettings) {
    facts.hub_ports = vec![settings.hub_port, settings.https_port];
    facts.stream_ports.retain(|ports| *ports != settings.stream_ports);
    facts.stream_ports.push(settings.stream_ports);
    facts.stream_ports.drain(..facts.stream_ports.len().saturating_sub(PORTS_REMEMBERED));
}

/// A pod on the host's network has no address of its own.
fn own_addresses(pod: &Pod) -> Vec<IpAddr> {
    pod_ips(pod).filter(|_| pod.spec.as_ref().is_none_or(|spec| spec.host_network != Some(true))).collect()
}
