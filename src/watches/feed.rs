//! Keeps the node directory in step with the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as core, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::gateways::{GatewayPod, ServiceEndpoints};
use super::node::{Roles, reported_addresses};
use super::{RECORD_NAME, TunnelPorts, edge_node, parse_record};
use crate::config::EDGED_PORT;
use crate::kube::{Cluster, Update, follow, only};
use crate::nodes::{Directory, Owner, Role};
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
    fn gateways(&self, _pods: &[GatewayPod]) {}
}

/// Runs the directory's watches for ever. It also publishes the gateways on `ports`: those behind `gateway_service`, or
/// else those in KubeEdge's `tunnelport` record.
pub(crate) async fn feed_directory(
    cluster: Cluster,
    gateway_service: Option<String>,
    directory: Arc<Directory>,
    ports: watch::Sender<TunnelPorts>,
    observers: Vec<Arc<dyn FeedObserver>>,
) {
    directory.reserve(&Owner::ApiServer(String::new()), &addresses([&cluster.host]));
    let listed = [(); 4].map(|()| CancellationToken::new());
    let [nodes_listed, services_listed, endpoints_listed, gateways_listed] = &listed;

    let publish = |gateways: TunnelPorts| {
        directory.reserve(&Owner::Gateways, &gateways.keys().map(|ip| Address::from(*ip)).collect::<Vec<_>>());
        ports.send_if_modified(|current| std::mem::replace(current, gateways.clone()) != gateways);
    };
    let behind_service = Mutex::new(ServiceEndpoints::default());
    let publish_service = || {
        let pods = behind_service.lock().pods(|node| directory.is_cloud_node(node));
        observers.iter().for_each(|observer| observer.gateways(&pods));
        // Pods that are not ready count too, since one that drains still has tunnels. All share edged's own port.
        publish(pods.iter().map(|pod| (pod.ip, EDGED_PORT)).collect());
    };

    let mut roles = Roles::default();
    let nodes = follow(cluster.all(), Config::default(), |update| {
        match update {
            Update::Changed(name, node) => {
                observers.iter().for_each(|observer| observer.node(&name, node.as_ref()));
                put_node(&directory, &mut roles, name, node.as_ref());
            }
            Update::Listed => {
                observers.iter().for_each(|observer| observer.nodes_listed());
                nodes_listed.cancel();
            }
        }
        if gateway_service.is_some() {
            publish_service();
        }
    });
    let services = follow(cluster.all(), Config::default(), |update: Update<Service>| {
        let Update::Changed(key, service) = update else { return services_listed.cancel() };
        let service = service.unwrap_or_default();
        observers.iter().for_each(|observer| observer.service(&key, &service));
        put_service(&directory, key, service);
    });
    let slices = Api::<EndpointSlice>::namespaced(cluster.client.clone(), "default");
    let endpoints = follow(slices, only("kubernetes"), |update| match update {
        Update::Changed(key, Some(slice)) => {
            directory.reserve(&Owner::ApiServer(key), &addresses(slice.endpoints.iter().flat_map(|it| &it.addresses)));
        }
        // A restarting API server withdraws its address. It stays reserved, so that no edge can claim it meanwhile.
        Update::Changed(_, None) => {}
        Update::Listed => endpoints_listed.cancel(),
    });
    let record = follow(cluster.own(), only(RECORD_NAME), |update| match update {
        Update::Changed(_, map) => match map.as_ref().map(parse_record).transpose() {
            Ok(record) => publish(record.unwrap_or_default()),
            Err(error) => warn!("{error:#}; the previous one stays in force"),
        },
        Update::Listed => gateways_listed.cancel(),
    });
    let gateways = async {
        let Some(service) = &gateway_service else { return record.await };
        let apply = |update| {
            match update {
                Update::Changed(key, slice) => behind_service.lock().put(key, slice),
                Update::Listed => gateways_listed.cancel(),
            }
            publish_service();
        };
        follow(cluster.own(), Config::default().labels(&ServiceEndpoints::selector(service)), apply).await;
    };
    let completion = async {
        futures::future::join_all(listed.iter().map(CancellationToken::cancelled)).await;
        let mut names = cluster.server_names.clone();
        let reserve =
            |names: &BTreeSet<_>| directory.reserve(&Owner::ApiServerCertificate, &Vec::from_iter(names.clone()));
        reserve(&names.borrow_and_update());
        directory.mark_complete();
        info!("the directory has {} edge nodes", directory.count());
        while names.changed().await.is_ok() {
            reserve(&names.borrow_and_update());
        }
    };
    tokio::join!(nodes, services, endpoints, gateways, completion);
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
    if let Some((mut edge, node)) = edge.zip(node) {
        let kept = node.labels().iter().filter(|(key, _)| directory.keeps_label(key));
        edge.labels = kept.map(|(key, value)| (key.clone(), value.clone())).collect();
        directory.upsert(edge);
    }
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
