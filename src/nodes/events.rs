//! The Events that tell an operator about a fault in a node's tunnel or addresses.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use super::{Directory, LeftOut, SECOND_ADDRESS, TunnelChange, TunnelEvent};
use crate::kube::{Cluster, record_warning};
use crate::telemetry::Throttle;
use crate::wire::{NodeName, sha256};

const LOST: &str = "TunnelLost";
const REFUSED: &str = "TunnelRefused";
/// For each node and reason. A throttle across the fleet applies besides.
const REPEAT: Duration = Duration::from_mins(5);

pub(crate) async fn report_tunnel_events(cluster: Cluster, mut events: Receiver<TunnelEvent>) {
    let throttle = Throttle::default();
    let mut reported = HashMap::<(NodeName, &str), Instant>::new();
    loop {
        let (node, reason, message) = match events.recv().await {
            Ok(TunnelEvent { node, change: TunnelChange::Lost(why) }) => {
                (node, LOST, format!("the tunnel was lost: {why}"))
            }
            Ok(TunnelEvent { node, change: TunnelChange::Refused(why) }) => (node, REFUSED, why.to_string()),
            Ok(_) | Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        reported.retain(|_, when| when.elapsed() < REPEAT);
        if reported.contains_key(&(node.clone(), reason)) || !throttle.allow() {
            continue;
        }
        reported.insert((node.clone(), reason), Instant::now());
        record_warning(&cluster, node_reference(&node), reason, &message).await;
    }
}

/// Once for each change of what is left out of a node's certificate.
pub(crate) async fn report_left_out_addresses(cluster: Cluster, directory: Arc<Directory>) {
    directory.completed().await;
    let (mut changes, throttle) = (directory.changes(), Throttle::default());
    let (mut reported, mut candidates) = (HashMap::new(), directory.names());
    loop {
        for node in candidates {
            let left_out = directory.listing(node.as_str()).map(|listing| listing.left_out).unwrap_or_default();
            let is_on_a_host = left_out.iter().any(|(_, why)| matches!(why, LeftOut::Owned(owner) if owner.is_host()));
            let remedy = if is_on_a_host { format!(". {SECOND_ADDRESS}") } else { String::new() };
            let reasons: Vec<_> = left_out.iter().map(|(address, why)| format!("{address}, because {why}")).collect();
            let message = format!("The node cannot be reached at {}{remedy}", reasons.join("; nor at "));
            let digest = sha256(message.as_bytes());
            if reasons.is_empty() {
                reported.remove(&node);
            } else if reported.insert(node.clone(), digest) != Some(digest) {
                while !throttle.allow() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                record_warning(&cluster, node_reference(&node), "AddressLeftOut", &message).await;
            }
        }
        candidates = changes.next().await.into_iter().collect();
    }
}

/// Like a kubelet, with the name as the UID: `kubectl describe node` looks for that.
fn node_reference(node: &NodeName) -> ObjectReference {
    let name = Some(node.to_string());
    ObjectReference { kind: Some("Node".into()), name: name.clone(), uid: name, ..ObjectReference::default() }
}
