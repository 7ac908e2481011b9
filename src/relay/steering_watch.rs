//! Gathers the facts that steering is planned from.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::runtime::watcher::Config;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::capture::steering::{Facts, PodFacts, ServiceFacts, Stage, Steering};
use crate::kube::{CLOUDCORE, CloudcoreSettings, Cluster, StreamPorts, Update, follow, node_of, only, pod_ips};
use crate::nodes::Replica;
use crate::watches::FeedObserver;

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
    /// `None` until the record of the takeover has been read.
    stage: watch::Sender<Option<Stage>>,
    has_settings: CancellationToken,
    has_pods: CancellationToken,
}

impl SteeringWatch {
    pub(super) fn new(policy: SteeringPolicy, cluster: Cluster) -> Arc<Self> {
        let [has_settings, has_pods] = [(); 2].map(|()| CancellationToken::new());
        Arc::new(Self {
            policy,
            cluster,
            facts: watch::Sender::default(),
            stage: watch::Sender::default(),
            has_settings,
            has_pods,
        })
    }

    pub(super) async fn follow(self: Arc<Self>) {
        tokio::join!(self.follow_settings(), self.follow_pods());
    }

    pub(super) async fn loaded(&self) {
        tokio::join!(self.has_settings.cancelled(), self.has_pods.cancelled());
        self.stage.subscribe().wait_for(Option::is_some).await.ok();
    }

    pub(super) fn stage(&self) -> Option<Stage> {
        *self.stage.borrow()
    }

    pub(super) fn enter(&self, stage: Stage) {
        if self.stage.send_replace(Some(stage)) != Some(stage) {
            self.facts.send_modify(|_| {});
        }
    }

    /// Resolves when the tunnels that the relay has should go back to cloudStream.
    pub(super) async fn given_back(&self) {
        self.stage.subscribe().wait_for(|stage| *stage == Some(Stage::StandingBy)).await.ok();
    }

    pub(super) fn plan(&self) -> Steering {
        Steering::plan(&self.facts.borrow(), self.stage().unwrap_or_default())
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
        follow(self.cluster.of_cloudcore(), only(CLOUDCORE), apply).await;
    }

    async fn follow_pods(&self) {
        let labels: Vec<_> = self.policy.cloudcore_labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let placed = "spec.nodeName!=,status.phase!=Failed,status.phase!=Succeeded";
        let apply = |update| match update {
            Update::Changed(key, Some(pod)) => {
                let pod = PodFacts { is_here: node_of(&pod) == Some(&self.policy.node_name), ips: own_addresses(&pod) };
                self.facts.send_modify(|facts| drop(facts.pods.insert(key, pod)));
            }
            Update::Changed(key, None) => self.facts.send_modify(|facts| drop(facts.pods.remove(&key))),
            Update::Listed => self.has_pods.cancel(),
        };
        follow(self.cluster.of_cloudcore(), Config::default().labels(&labels.join(",")).fields(placed), apply).await;
    }
}

impl FeedObserver for SteeringWatch {
    fn service(&self, key: &str, service: &Service) {
        let service = ServiceFacts::of(service, &self.cluster.cloudcore_namespace, &self.policy.cloudcore_labels);
        self.facts.send_modify(|facts| match service {
            Some(service) => drop(facts.services.insert(key.to_owned(), service)),
            None => drop(facts.services.remove(key)),
        });
    }

    fn gateways(&self, pods: &[Replica]) {
        let ips: Vec<_> = pods.iter().map(|pod| pod.ip).collect();
        if self.facts.borrow().gateways != ips {
            self.facts.send_modify(|facts| facts.gateways = ips);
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
        self.facts.mark_unchanged();
        self.watch.plan()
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
