//! The approver's own record of the cloud's nodes.
//!
//! The gateway may write any Node's status, and with it the labels and addresses. So whoever steals its token can
//! make a cloud node look like an edge. The approver therefore remembers each Node that a real kubelet has run, with
//! every address that it had, until that Node is deleted. The gateway's token cannot delete one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::warn;

use crate::kube::call;
use crate::nodes::{Directory, Owner, Role};
use crate::telemetry::printable;
use crate::watches::{FeedObserver, reported_addresses, role_of};
use crate::wire::Address;

const FORMAT_VERSION: u32 = 1;
/// A cloud node with an address for each of its pods fits.
const MAX_ADDRESSES: usize = 1024;
const WRITE_EVERY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

/// The value of one key of the ConfigMap. The key is the Node's name.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Record {
    version: u32,
    uid: String,
    addresses: Vec<Address>,
}

/// The Nodes that were seen as cloud nodes. It reserves their names and addresses in the directory.
pub(crate) struct CloudNodes {
    directory: Arc<Directory>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    records: BTreeMap<String, Record>,
    unwritten: BTreeSet<String>,
    /// The stored ones that the watch has not shown yet.
    unseen: BTreeSet<String>,
}

impl CloudNodes {
    /// Makes a record that knows no node yet.
    pub(crate) fn new(directory: Arc<Directory>) -> Arc<Self> {
        Arc::new(Self { directory, state: Mutex::default(), changed: Notify::new() })
    }

    /// Reads what an earlier approver has stored, however long that takes. Call it before the Nodes are watched.
    pub(crate) async fn load(&self, api: &Api<ConfigMap>, name: &str) {
        let map = loop {
            match call(api.get(name)).await {
                Ok(map) => break map,
                Err(error) => warn!("nothing is approved until the ConfigMap {name} can be read: {error}"),
            }
            sleep(RETRY).await;
        };
        self.restore(map.data.unwrap_or_default());
    }

    /// Writes each change to the ConfigMap, for ever.
    pub(crate) async fn keep_stored(&self, api: &Api<ConfigMap>, name: &str) {
        loop {
            let data = self.take_unwritten();
            if data.is_empty() {
                self.changed.notified().await;
                continue;
            }
            let patch = Patch::Merge(json!({ "data": data }));
            while let Err(error) = call(api.patch_metadata(name, &PatchParams::default(), &patch)).await {
                warn!("cannot write the ConfigMap {name}: {error}");
                sleep(RETRY).await;
            }
            sleep(WRITE_EVERY).await;
        }
    }

    fn restore(&self, data: BTreeMap<String, String>) {
        let mut state = self.state.lock();
        for (node, text) in data {
            let Some(record) = serde_json::from_str::<Record>(&text).ok().filter(|it| it.version == FORMAT_VERSION)
            else {
                warn!("the record of the cloud node {} cannot be read, and is made anew", printable(&node));
                continue;
            };
            self.directory.reserve(&Owner::RecordedCloudNode(node.clone()), &record.addresses);
            state.unseen.insert(node.clone());
            state.records.insert(node, record);
        }
    }

    fn take_unwritten(&self) -> Map<String, serde_json::Value> {
        let State { records, unwritten, .. } = &mut *self.state.lock();
        let value = |node: &String| json!(records.get(node).map(|record| json!(record).to_string()));
        std::mem::take(unwritten).into_iter().map(|node| (node.clone(), value(&node))).collect()
    }
}

impl FeedObserver for CloudNodes {
    fn node(&self, name: &str, node: Option<&Node>) {
        let mut state = self.state.lock();
        state.unseen.remove(name);
        let before = state.records.remove(name);
        let after = node.and_then(|node| updated(before.clone(), node));
        if after != before {
            let addresses = after.as_ref().map_or(&[][..], |record| &record.addresses);
            self.directory.reserve(&Owner::RecordedCloudNode(name.into()), addresses);
            state.unwritten.insert(name.into());
            self.changed.notify_one();
        }
        state.records.extend(after.map(|record| (name.into(), record)));
    }

    fn nodes_listed(&self) {
        let deleted = std::mem::take(&mut self.state.lock().unseen);
        deleted.iter().for_each(|name| self.node(name, None));
    }
}

fn updated(before: Option<Record>, node: &Node) -> Option<Record> {
    let uid = node.uid().unwrap_or_default();
    // A Node that someone has made by hand, for an edge to join later, has no version yet.
    let version = node.status.as_ref().and_then(|status| status.node_info.as_ref()).map(|it| &it.kubelet_version);
    let has_real_kubelet = role_of(node) == Role::Cloud && version.is_some_and(|version| !version.is_empty());
    let new = has_real_kubelet.then(|| Record { version: FORMAT_VERSION, uid: uid.clone(), addresses: Vec::new() });
    let mut record = before.filter(|before| before.uid == uid).or(new)?;
    let name = node.name_any();
    for address in [name.as_str()].into_iter().chain(reported_addresses(node)).filter_map(|text| text.parse().ok()) {
        if record.addresses.len() < MAX_ADDRESSES && !record.addresses.contains(&address) {
            record.addresses.push(address);
        }
    }
    Some(record)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::EDGE_LABEL;

    fn node(uid: &str, label: &str, version: &str, address: &str) -> Node {
        let node = json!({
            "metadata": { "name": "hub", "uid": uid, "labels": { label: "" } },
            "status": { "nodeInfo": { "kubeletVersion": version }, "addresses": [{ "type": "InternalIP", "address": address }] },
        });
        serde_json::from_value(node).unwrap()
    }

    fn reserved(nodes: &CloudNodes) -> [bool; 3] {
        ["hub", "10.0.0.1", "10.0.0.2"].map(|address| nodes.directory.objection(&address.parse().unwrap()).is_some())
    }

    #[test]
    fn a_cloud_node_keeps_its_names_whatever_is_written_on_it_until_it_is_replaced() {
        let nodes = CloudNodes::new(Arc::new(Directory::of(&[])));
        for (seen, expected) in [
            (node("1", "made-by-hand", "", "10.0.0.1"), [false; 3]),
            (node("1", "cloud", "v1.34.3", "10.0.0.1"), [true, true, false]),
            (node("1", EDGE_LABEL, "v1.32.6-kubeedge-v1.23.1", "10.0.0.2"), [true; 3]),
            (node("2", EDGE_LABEL, "v1.32.6-kubeedge-v1.23.1", "10.0.0.2"), [false; 3]),
        ] {
            nodes.node("hub", Some(&seen));
            assert_eq!(reserved(&nodes), expected, "{seen:?}");
        }
    }

    #[test]
    fn format_version_1_opens_and_a_node_that_was_deleted_meanwhile_is_forgotten() {
        let stored = r#"{"addresses":["hub","10.0.0.1"],"uid":"1","version":1}"#;
        let first = CloudNodes::new(Arc::new(Directory::of(&[])));
        first.node("hub", Some(&node("1", "cloud", "v1.34.3", "10.0.0.1")));
        assert_eq!(json!(first.take_unwritten()), json!({ "hub": stored }));

        let second = CloudNodes::new(Arc::new(Directory::of(&[])));
        second.restore([("hub".into(), stored.into())].into());
        assert_eq!(reserved(&second), [true, true, false]);
        second.nodes_listed();
        assert_eq!((reserved(&second), json!(second.take_unwritten())), ([false; 3], json!({ "hub": null })));
    }
}
