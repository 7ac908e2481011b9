//! Keeps the node directory in step with the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as core, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::runtime::watcher::Config;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::gateways::ServiceEndpoints;
use super::node::{Roles, reported_addresses};
use super::{RECORD_NAME, edge_node, parse_record};
use crate::kube::{Cluster, Update, follow, only};
use crate::nodes::{Directory, Owner, Replica, Role, Source};
use crate::wire::Address;

/// Is told what the directory's watches see, so that it needs none of its own.
pub(crate) trait FeedObserver: Send + Sync {
    /// It is told before the directory is. `node` is `None` once it is deleted.
    fn node(&self, _name: &str, _node: Option<&core::Node>) {}

    /// Every Node that exists has been shown.
    fn nodes_listed(&self) {}

    /// A Service that is deleted arrives as an empty one.
    fn service(&self, _key: &str, _service: &Service) {}

    /// All the pods on cloud nodes behind the gateways' Service.
    fn gateways(&self, _pods: &[Replica]) {}
}

/// Runs the directory's watches for ever. The gateways are those behind `gateway_service`, or else those in KubeEdge's
/// `tunnelport` record.
pub(crate) async fn feed_directory(
    cluster: Cluster,
    gateway_service: Option<String>,
    directory: Arc<Directory>,
    observers: Vec<Arc<dyn FeedObserver>>,
) {
    directory.reserve(&Owner::ApiServer(String::new()), &addresses([&cluster.host]));
    let feed = Feed { cluster, directory, observers, gateway_pods: gateway_service.as_ref().map(|_| Mutex::default()) };
    let listed = [(); 4].map(|()| CancellationToken::new());
    let [nodes, services, api_servers, gateways] = &listed;
    let following_gateways = async {
        match &gateway_service {
            Some(service) => feed.follow_gateway_service(service, gateways).await,
            None => feed.follow_record(gateways).await,
        }
    };
    tokio::join!(
        feed.follow_nodes(nodes),
        feed.follow_services(services),
        feed.follow_api_servers(api_servers),
        following_gateways,
        feed.complete_after(&listed),
    );
}

/// Each of its watches runs for ever, and cancels `listed` once it has seen every object.
struct Feed {
    cluster: Cluster,
    directory: Arc<Directory>,
    observers: Vec<Arc<dyn FeedObserver>>,
    /// `None` where the gateways have no Service.
    gateway_pods: Option<Mutex<ServiceEndpoints>>,
}

impl Feed {
    async fn follow_nodes(&self, listed: &CancellationToken) {
        let mut roles = Roles::default();
        let apply = |update: Update<core::Node>| {
            match update {
                Update::Changed(name, node) => {
                    self.observers.iter().for_each(|observer| observer.node(&name, node.as_ref()));
                    put_node(&self.directory, &mut roles, name, node.as_ref());
                }
                Update::Listed => {
                    self.observers.iter().for_each(|observer| observer.nodes_listed());
                    listed.cancel();
                }
            }
            // Only pods on cloud nodes count.
            self.publish_gateway_pods();
        };
        follow(self.cluster.all(), Config::default(), apply).await;
    }

    async fn follow_services(&self, listed: &CancellationToken) {
        let apply = |update: Update<Service>| {
            let Update::Changed(key, service) = update else { return listed.cancel() };
            let service = service.unwrap_or_default();
            self.observers.iter().for_each(|observer| observer.service(&key, &service));
            put_service(&self.directory, key, service);
        };
        follow(self.cluster.all(), Config::default(), apply).await;
    }

    async fn follow_api_servers(&self, listed: &CancellationToken) {
        let apply = |update: Update<EndpointSlice>| match update {
            Update::Changed(key, Some(slice)) => {
                let held = addresses(slice.endpoints.iter().flat_map(|it| &it.addresses));
                self.directory.reserve(&Owner::ApiServer(key), &held);
            }
            // A restarting API server withdraws its address. It stays reserved, so that no edge can claim it meanwhile.
            Update::Changed(_, None) => {}
            Update::Listed => listed.cancel(),
        };
        follow(Api::namespaced(self.cluster.client.clone(), "default"), only("kubernetes"), apply).await;
    }

    async fn follow_record(&self, listed: &CancellationToken) {
        let apply = |update: Update<core::ConfigMap>| match update {
            Update::Changed(_, map) => match map.as_ref().map(parse_record).transpose() {
                Ok(record) => {
                    let listed = record.into_iter().flatten();
                    self.directory.set_replicas(
                        listed.map(|(ip, port)| Replica { ip, source: Source::Record { port } }).collect(),
                    );
                }
                Err(error) => warn!("{error:#}; the previous one stays in force"),
            },
            Update::Listed => listed.cancel(),
        };
        follow(self.cluster.own(), only(RECORD_NAME), apply).await;
    }

    async fn follow_gateway_service(&self, service: &str, listed: &CancellationToken) {
        let apply = |update| {
            match (update, &self.gateway_pods) {
                (Update::Changed(key, slice), Some(pods)) => pods.lock().put(key, slice),
                (Update::Changed(..), None) => {}
                (Update::Listed, _) => listed.cancel(),
            }
            self.publish_gateway_pods();
        };
        follow(self.cluster.own(), Config::default().labels(&ServiceEndpoints::selector(service)), apply).await;
    }

    /// Marks the directory complete, and from then on reserves the names in the API server's certificate.
    async fn complete_after(&self, listed: &[CancellationToken]) {
        futures::future::join_all(listed.iter().map(CancellationToken::cancelled)).await;
        let mut names = self.cluster.server_names.clone();
        let reserve =
            |names: &BTreeSet<_>| self.directory.reserve(&Owner::ApiServerCertificate, &Vec::from_iter(names.clone()));
        reserve(&names.borrow_and_update());
        self.directory.mark_complete();
        info!("the directory has {} edge nodes", self.directory.count());
        while names.changed().await.is_ok() {
            reserve(&names.borrow_and_update());
        }
    }

    fn publish_gateway_pods(&self) {
        let Some(pods) = &self.gateway_pods else { return };
        let pods = pods.lock().pods(|node| self.directory.is_cloud_node(node));
        self.observers.iter().for_each(|observer| observer.gateways(&pods));
        self.directory.set_replicas(pods);
    }
}

fn put_node(directory: &Directory, roles: &mut Roles, name: String, node: Option<&core::Node>) {
    let role = roles.note(&name, node);
    let cloud = node.filter(|_| role == Some(Role::Cloud));
    let pod_ranges = cloud.iter().flat_map(|node| &node.spec).flat_map(|spec| spec.pod_cidrs.iter().flatten());
    let held = cloud.iter().flat_map(|node| reported_addresses(node).chain([name.as_str()]));
    let edge = node.and_then(edge_node);
    directory.note_role(&name, role);
    if edge.is_none() {
        directory.remove(&name);
    }
    directory.set_cloud_pod_ranges(&name, pod_ranges.filter_map(|range| range.parse().ok()).collect());
    let held = addresses(held);
    directory.reserve(&Owner::CloudNode(name), &held);
    edge.into_iter().for_each(|edge| directory.upsert(edge));
}

/// Only cluster IPs are reserved. Whoever may edit a Service chooses its external IPs, and a load
/// balancer may list edges' own addresses, so reserving those would take nodes away.
fn put_service(directory: &Directory, key: String, service: Service) {
    directory.set_service_ports(&key, &service);
    let cluster_ips = service.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default();
    // A headless Service's cluster IP is the word "None".
    directory.reserve(&Owner::Service(key), &addresses(cluster_ips.iter().filter(|ip| *ip != "None")));
}

fn addresses(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Address> {
    texts.into_iter().filter_map(|text| text.as_ref().parse().ok()).collect()
}
