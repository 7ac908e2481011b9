//! Where pods run, which addresses they hold, and which of their ports may be reached.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use super::{Changes, Subscription};
use crate::kube::{Update, follow};
use crate::wire::NodeName;

pub(crate) const REACH_LABEL: &str = "edgegate/reach";
/// A static pod has another UID on its node than in the API.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Pod {
    /// `NAMESPACE/NAME`.
    pub key: Arc<str>,
    pub node: NodeName,
    /// Kept only for a pod with `ports`.
    pub uid: Option<Box<str>>,
    /// Its declared TCP ports, or `None` without the label.
    pub ports: Option<Box<[u16]>>,
    /// As its node reports them.
    pub ips: Box<[IpAddr]>,
}

impl Pod {
    /// `None` for a pod that is not reached and holds no address of its own.
    pub(crate) fn of(object: &core::Pod) -> Option<Self> {
        let (spec, status) = (object.spec.as_ref()?, object.status.as_ref());
        let is_labelled = object.labels().get(REACH_LABEL).is_some_and(|value| value == "true");
        let has_ended = matches!(status.and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"));
        if has_ended || (!is_labelled && spec.host_network == Some(true)) {
            return None;
        }
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let ports = (containers.flat_map(|container| container.ports.iter().flatten()))
            .filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"))
            .filter_map(|port| port.container_port.try_into().ok());
        let listed = status.into_iter().flat_map(|status| status.pod_ips.iter().flatten()).map(|listed| &listed.ip);
        let ips = listed.chain(status.and_then(|status| status.pod_ip.as_ref()));
        let ips: BTreeSet<_> = ips.filter_map(|ip| Some(ip.parse::<IpAddr>().ok()?.to_canonical())).collect();
        let has_own_uid = is_labelled && !object.annotations().contains_key(MIRROR_ANNOTATION);
        Some(Self {
            key: format!("{}/{}", object.metadata.namespace.as_deref()?, object.name_any()).into(),
            node: spec.node_name.as_ref()?.parse().ok()?,
            uid: object.uid().filter(|_| has_own_uid).map(Into::into),
            ports: is_labelled.then(|| ports.collect()),
            ips: ips.into_iter().collect(),
        })
    }

    pub(crate) fn reachable_ports(&self) -> &[u16] {
        self.ports.as_deref().unwrap_or_default()
    }
}

#[derive(Default)]
pub(crate) struct PodTable {
    tables: RwLock<Tables>,
    changes: Changes<IpAddr>,
    listed: CancellationToken,
}

#[derive(Default)]
struct Tables {
    named: HashMap<Arc<str>, Arc<Pod>>,
    by_ip: HashMap<IpAddr, Vec<Arc<Pod>>>,
    by_node: HashMap<NodeName, Vec<Arc<Pod>>>,
}

impl PodTable {
    pub(crate) async fn follow_labelled(self: Arc<Self>, client: Client) {
        self.follow(client, Config::default().labels(&format!("{REACH_LABEL}=true"))).await;
    }

    pub(crate) async fn follow_all(self: Arc<Self>, client: Client) {
        self.follow(client, Config::default()).await;
    }

    async fn follow(&self, client: Client, selection: Config) {
        let apply = |update: Update<core::Pod>| match update {
            Update::Put(key, pod) => self.put(&key, Pod::of(&pod)),
            Update::Gone(key) => self.put(&key, None),
            Update::Listed => self.listed.cancel(),
        };
        follow(Api::all(client), selection, apply).await;
    }

    pub(crate) fn put(&self, key: &str, new: Option<Pod>) {
        let Tables { named, by_ip, by_node } = &mut *self.tables.write();
        if named.get(key).map(|old| &**old) == new.as_ref() {
            return;
        }
        for (pod, is_present) in [(named.remove(key), false), (new.map(Arc::new), true)] {
            let Some(pod) = pod else { continue };
            named.extend(is_present.then(|| (pod.key.clone(), pod.clone())));
            file(by_node, pod.node.clone(), &pod, is_present);
            for ip in &pod.ips {
                file(by_ip, *ip, &pod, is_present);
                self.changes.announce(ip);
            }
        }
    }

    /// Until then, an address that seems free may be a pod's.
    pub(crate) fn is_complete(&self) -> bool {
        self.listed.is_cancelled()
    }

    pub(crate) async fn completed(&self) {
        self.listed.cancelled().await;
    }

    pub(crate) fn changes(&self) -> Subscription<IpAddr> {
        self.changes.subscribe()
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<Arc<Pod>> {
        self.tables.read().named.get(format!("{namespace}/{name}").as_str()).cloned()
    }

    pub(crate) fn at(&self, ip: IpAddr) -> Vec<Arc<Pod>> {
        self.tables.read().by_ip.get(&ip).cloned().unwrap_or_default()
    }

    pub(crate) fn ips(&self) -> Vec<IpAddr> {
        self.tables.read().by_ip.keys().copied().collect()
    }

    pub(crate) fn ips_on(&self, node: &NodeName) -> Vec<IpAddr> {
        self.tables.read().by_node.get(node).into_iter().flatten().flat_map(|pod| &pod.ips).copied().collect()
    }
}

fn file<Key: Eq + std::hash::Hash>(
    table: &mut HashMap<Key, Vec<Arc<Pod>>>,
    key: Key,
    pod: &Arc<Pod>,
    is_present: bool,
) {
    if is_present {
        table.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(pod.clone());
    } else if let Some(pods) = table.get_mut(&key) {
        pods.retain(|other| !Arc::ptr_eq(other, pod));
        if pods.is_empty() {
            table.remove(&key);
        }
    }
}
