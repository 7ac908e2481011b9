//! Keeps the node directory in step with the cluster.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as core, ConfigMap, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::gateways::{GatewayPod, ServiceEndpoints};
use super::role::Roles;
use super::{Directory, HOLDER_ANNOTATION, Node, Owner, RECORD_NAME, Role, TunnelPorts, parse_record};
use crate::config::EDGED_PORT;
use crate::kube::{Cluster, Update, follow, only};
use crate::wire::Address;

/// Not KubeEdge's proposed `EdgeTunnelIP`, which holds cloudcore's address.
const OWN_ADDRESS_TYPES: [&str; 5] = ["InternalIP", "ExternalIP", "Hostname", "InternalDNS", "ExternalDNS"];
const MAX_HOLDER: usize = 256;

/// Is told what the directory's watches see, so that it needs none of its own.
pub(crate) trait FeedObserver: Send + Sync {
    /// A Service that is deleted arrives as an empty one.
    fn service(&self, key: &str, service: &Service);

    /// All the pods on cloud nodes behind the gateways' Service.
    fn gateways(&self, pods: &[GatewayPod]);
}

/// Also publishes the gateways on `ports`: those behind `gateway_service`, or else those in
/// KubeEdge's `tunnelport` record.
pub(crate) async fn feed_directory(
    cluster: Cluster,
    gateway_service: Option<String>,
    directory: Arc<Directory>,
    ports: watch::Sender<TunnelPorts>,
    observer: Option<Arc<dyn FeedObserver>>,
) {
    directory.reserve(&Owner::ApiServer(String::new()), &addresses([&cluster.host]));
    let listed = [(); 4].map(|()| CancellationToken::new());
    let [nodes_listed, services_listed, endpoints_listed, gateways_listed] = &listed;
    let client = || cluster.client.clone();

    let publish = |gateways: TunnelPorts| {
        directory.reserve(&Owner::Gateways, &gateways.keys().map(|ip| Address::from(*ip)).collect::<Vec<_>>());
        ports.send_if_modified(|current| std::mem::replace(current, gateways.clone()) != gateways);
    };
    let behind_service = Mutex::new(ServiceEndpoints::default());
    let publish_service = || {
        let pods = behind_service.lock().gateways(|node| directory.is_cloud_node(node));
        observer.iter().for_each(|observer| observer.gateways(&pods));
        // Pods that are not ready count too, since one that drains still has tunnels. All share edged's own port.
        publish(pods.iter().map(|pod| (pod.ip, EDGED_PORT)).collect());
    };
    let note_service = |key: String, service: Service| {
        observer.iter().for_each(|observer| observer.service(&key, &service));
        put_service(&directory, key, service);
    };

    let mut roles = Roles::default();
    let nodes = follow(Api::all(client()), Config::default(), |update| {
        match update {
            Update::Put(name, node) => put_node(&directory, &mut roles, name, Some(&node)),
            Update::Gone(name) => put_node(&directory, &mut roles, name, None),
            Update::Listed => nodes_listed.cancel(),
        }
        if gateway_service.is_some() {
            publish_service();
        }
    });
    let services = follow(Api::all(client()), Config::default(), |update| match update {
        Update::Put(key, service) => note_service(key, service),
        Update::Gone(key) => note_service(key, Service::default()),
        Update::Listed => services_listed.cancel(),
    });
    let endpoints =
        follow(Api::<EndpointSlice>::namespaced(client(), "default"), only("kubernetes"), |update| match update {
            Update::Put(key, slice) => {
                directory.reserve(
                    &Owner::ApiServer(key),
                    &addresses(slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses)),
                );
            }
            // A restarting API server withdraws its address. It stays reserved, so that no edge can claim it
            // meanwhile.
            Update::Gone(_) => {}
            Update::Listed => endpoints_listed.cancel(),
        });
    let record =
        follow(Api::<ConfigMap>::namespaced(client(), &cluster.namespace), only(RECORD_NAME), |update| match update {
            Update::Put(_, map) => match parse_record(&map) {
                Ok(record) => publish(record),
                Err(error) => warn!("{error:#}; the previous one stays in force"),
            },
            Update::Gone(_) => publish(TunnelPorts::new()),
            Update::Listed => gateways_listed.cancel(),
        });
    let gateways = async {
        let Some(service) = &gateway_service else { return record.await };
        let slices = Config::default().labels(&ServiceEndpoints::selector(service));
        let apply = |update| {
            match update {
                Update::Put(key, slice) => behind_service.lock().put(key, slice),
                Update::Gone(key) => behind_service.lock().remove(&key),
                Update::Listed => gateways_listed.cancel(),
            }
            publish_service();
        };
        follow(Api::namespaced(client(), &cluster.namespace), slices, apply).await;
    };
    let completion = async {
        futures::future::join_all(listed.iter().map(CancellationToken::cancelled)).await;
        directory.mark_complete();
        info!("the directory has {} edge nodes", directory.count());
    };
    tokio::join!(nodes, services, endpoints, gateways, completion);
}

pub(crate) fn edge_node(node: &core::Node) -> Option<Node> {
    let name = node.name_any().parse().ok().filter(|_| Role::of(node) == Role::Edge)?;
    let mut edge = Node::new(name, reported_addresses(node));
    let endpoint = node.status.as_ref().and_then(|status| status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref());
    edge.kubelet_port = endpoint.and_then(|endpoint| endpoint.port.try_into().ok());
    // An external address may be that of the site's router.
    let mut reported = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    edge.own_ip = reported.find(|address| address.type_ == "InternalIP").and_then(|it| it.address.parse().ok());
    edge.holder = node.annotations().get(HOLDER_ANNOTATION).filter(|holder| holder.len() <= MAX_HOLDER).cloned();
    Some(edge)
}

fn put_node(directory: &Directory, roles: &mut Roles, name: String, node: Option<&core::Node>) {
    let role = roles.note(&name, node);
    let cloud = node.filter(|_| role == Some(Role::Cloud));
    let pod_ranges = cloud.iter().flat_map(|node| &node.spec).flat_map(|spec| spec.pod_cidrs.iter().flatten());
    let held = cloud.iter().flat_map(|node| reported_addresses(node).chain([name.as_str()]));
    let edge = node.and_then(edge_node);
    directory.set_unlabelled_edge(&name, role == Some(Role::UnlabelledEdge));
    if edge.is_none() {
        directory.remove(&name);
    }
    directory.set_cloud_pod_ranges(&name, pod_ranges.filter_map(|range| range.parse().ok()).collect());
    let held = addresses(held);
    directory.reserve(&Owner::CloudNode(name), &held);
    if let Some(edge) = edge {
        directory.upsert(edge);
    }
}

fn reported_addresses(node: &core::Node) -> impl Iterator<Item = &str> {
    let reported = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    reported
        .filter(|address| OWN_ADDRESS_TYPES.contains(&address.type_.as_str()))
        .map(|address| address.address.as_str())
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
