//! The Events that tell an operator about a fault in a node's tunnel or addresses.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::kube::{Cluster, record_warning};
use crate::net::Recent;
use crate::nodes::{Directory, LeftOut, SECOND_ADDRESS};
use crate::telemetry::Throttle;
use crate::tunnel::{TunnelChange, TunnelEvent};
use crate::wire::diagnosis::{Code, TWO_MACHINES};
use crate::wire::{NodeName, sha256};

/// For each node and reason. A throttle across the fleet applies besides.
const REPEAT: Duration = Duration::from_mins(5);

/// Records an Event on the Node for each tunnel that is refused or lost.
pub(crate) async fn report_tunnel_events(cluster: Cluster, mut events: Receiver<TunnelEvent>) {
    let throttle = Throttle::default();
    let reported = Recent::new(REPEAT);
    loop {
        let (subject, message) = match events.recv().await {
            Ok((node, TunnelChange::Lost(why))) if !why.is_planned() => {
                ((node, "TunnelLost"), format!("the tunnel was lost: {why}"))
            }
            Ok((node, TunnelChange::Refused(why))) => {
                ((node, if why.code == Code::TwoMachines { TWO_MACHINES } else { "TunnelRefused" }), why.line())
            }
            Ok(_) | Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        if reported.age(&subject).is_none() && throttle.allow() {
            reported.note(subject.clone());
            record_warning(&cluster, node_reference(&subject.0), subject.1, &message).await;
        }
    }
}

/// Records an Event for each change of what is left out of a node's certificate.
pub(crate) async fn report_left_out_addresses(cluster: Cluster, directory: Arc<Directory>) {
    directory.completed().await;
    let mut changes = directory.changes();
    let throttle = Throttle::default();
    let mut reported = HashMap::new();
    let mut candidates = directory.names();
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
pub(super) fn node_reference(node: &NodeName) -> ObjectReference {
    let name = Some(node.to_string());
    ObjectReference { kind: Some("Node".into()), name: name.clone(), uid: name, ..ObjectReference::default() }
}
