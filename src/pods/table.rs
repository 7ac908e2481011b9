//! Where pods run, which addresses they hold, and which of their ports may be reached.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use crate::kube::{has_ended, pod_ips};
use crate::nodes::{Changes, Multimap, Subscription};
use crate::wire::NodeName;

pub(crate) const REACH_LABEL: &str = "edgegate/reach";
/// A static pod has another UID on its node than in the API.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// What reach needs to know of a pod.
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
    /// Reads a pod, or returns `None` if it is not reached and holds no address of its own.
    pub(crate) fn of(object: &core::Pod) -> Option<Self> {
        let spec = object.spec.as_ref()?;
        let is_labelled = object.labels().get(REACH_LABEL).is_some_and(|value| value == "true");
        if has_ended(object) || (!is_labelled && spec.host_network == Some(true)) {
            return None;
        }
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let ports = (containers.flat_map(|container| container.ports.iter().flatten()))
            .filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"))
            .filter_map(|port| port.container_port.try_into().ok());
        let ips: BTreeSet<_> = pod_ips(object).map(|ip| ip.to_canonical()).collect();
        let has_own_uid = is_labelled && !object.annotations().contains_key(MIRROR_ANNOTATION);
        Some(Self {
            key: format!("{}/{}", object.metadata.namespace.as_deref()?, object.name_any()).into(),
            node: spec.node_name.as_ref()?.parse().ok()?,
            uid: object.uid().filter(|_| has_own_uid).map(Into::into),
            ports: is_labelled.then(|| ports.collect()),
            ips: ips.into_iter().collect(),
        })
    }

    /// Returns the pod's ports that may be reached.
    pub(crate) fn reachable_ports(&self) -> &[u16] {
        self.ports.as_deref().unwrap_or_default()
    }
}

/// The watched pods, by name and by address.
#[derive(Default)]
pub(crate) struct PodTable {
    tables: RwLock<Tables>,
    changes: Changes<IpAddr>,
    listed: CancellationToken,
}

#[derive(Default)]
struct Tables {
    named: HashMap<Arc<str>, Arc<Pod>>,
    by_ip: Multimap<IpAddr, Arc<Pod>>,
    by_node: Multimap<NodeName, Arc<Pod>>,
}

impl PodTable {
    /// Replaces the pod at `key`, or removes it.
    pub(crate) fn put(&self, key: &str, new: Option<Pod>) {
        let Tables { named, by_ip, by_node } = &mut *self.tables.write();
        if named.get(key).map(|old| &**old) == new.as_ref() {
            return;
        }
        if let Some(pod) = named.remove(key) {
            by_node.remove(&pod.node, &pod);
            for ip in &pod.ips {
                by_ip.remove(ip, &pod);
                self.changes.announce(ip);
            }
        }
        if let Some(pod) = new.map(Arc::new) {
            by_node.insert(pod.node.clone(), pod.clone());
            for ip in &pod.ips {
                by_ip.insert(*ip, pod.clone());
                self.changes.announce(ip);
            }
            named.insert(pod.key.clone(), pod);
        }
    }

    /// Notes that every pod that exists has been put.
    pub(crate) fn mark_complete(&self) {
        self.listed.cancel();
    }

    /// Says whether the watch has listed its pods. Until then, an address that seems free may be a pod's.
    pub(crate) fn is_complete(&self) -> bool {
        self.listed.is_cancelled()
    }

    /// Waits until the watch has listed its pods.
    pub(crate) async fn completed(&self) {
        self.listed.cancelled().await;
    }

    /// Subscribes to the addresses whose pods change.
    pub(crate) fn changes(&self) -> Subscription<IpAddr> {
        self.changes.subscribe()
    }

    /// Returns the pod with this name.
    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<Arc<Pod>> {
        self.tables.read().named.get(format!("{namespace}/{name}").as_str()).cloned()
    }

    /// Returns the pods that hold `ip`.
    pub(crate) fn at(&self, ip: IpAddr) -> Vec<Arc<Pod>> {
        self.tables.read().by_ip.get(&ip).to_vec()
    }

    /// Returns every address that a pod holds.
    pub(crate) fn ips(&self) -> Vec<IpAddr> {
        self.tables.read().by_ip.keys().copied().collect()
    }

    /// Returns the addresses of the pods on `node`.
    pub(crate) fn ips_on(&self, node: &NodeName) -> Vec<IpAddr> {
        self.tables.read().by_node.get(node).iter().flat_map(|pod| &pod.ips).copied().collect()
    }
}
