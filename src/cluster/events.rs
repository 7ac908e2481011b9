//! Kubernetes Events: on a Node whose tunnel or address has a fault, and on other objects.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use tokio::sync::broadcast::error::RecvError;
use tracing::warn;

use super::{Cluster, call};
use crate::nodes::{Directory, NodeName};
use crate::pki::sha256;
use crate::telemetry::Throttle;
use crate::tunnel::{Happening, Registry, TunnelEvent};

const LOST: &str = "TunnelLost";
const REFUSED: &str = "TunnelRefused";
/// For each node and reason. A throttle across the fleet applies besides.
const REPEAT: Duration = Duration::from_mins(5);
const MAX_MESSAGE: usize = 1024;

pub async fn report_tunnel_events(cluster: Cluster, tunnels: Arc<Registry>) {
    let (mut happenings, throttle) = (tunnels.events(), Throttle::default());
    let mut reported = HashMap::<(NodeName, &str), Instant>::new();
    loop {
        let (node, reason, message) = match happenings.recv().await {
            Ok(TunnelEvent { node, happening: Happening::Lost(why) }) => {
                (node, LOST, format!("the tunnel was lost: {why}"))
            }
            Ok(TunnelEvent { node, happening: Happening::Refused(why) }) => (node, REFUSED, why.to_string()),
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
pub async fn report_left_out_addresses(cluster: Cluster, directory: Arc<Directory>) {
    directory.completed().await;
    let (mut changes, throttle) = (directory.changes(), Throttle::default());
    let (mut reported, mut suspects) = (HashMap::new(), directory.names());
    loop {
        for node in suspects {
            let left_out = directory.listing(node.as_str()).into_iter().flat_map(|listing| listing.left_out);
            let reasons: Vec<_> = left_out.map(|(address, why)| format!("{address}, because {why}")).collect();
            let message = format!("The node cannot be reached at {}", reasons.join("; nor at "));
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
        suspects = changes.recv().await.map_or_else(|_| directory.names(), |change| vec![change.0]);
    }
}

/// Like a kubelet, with the name as the UID: `kubectl describe node` looks for that.
fn node_reference(node: &NodeName) -> ObjectReference {
    let name = Some(node.to_string());
    ObjectReference { kind: Some("Node".into()), name: name.clone(), uid: name, ..ObjectReference::default() }
}

pub async fn record_warning(cluster: &Cluster, object: ObjectReference, reason: &str, message: &str) {
    // Events about objects without a namespace live in the default one.
    let api = Api::<Event>::namespaced(cluster.client.clone(), object.namespace.as_deref().unwrap_or("default"));
    if let Err(error) = call(api.create(&PostParams::default(), &event(object, reason, message))).await {
        warn!("cannot record the Event {reason}: {error}");
    }
}

fn event(involved_object: ObjectReference, reason: &str, message: &str) -> Event {
    let now = Some(Time(Timestamp::now()));
    Event {
        metadata: ObjectMeta { generate_name: Some("edgegate-".into()), ..ObjectMeta::default() },
        involved_object,
        type_: Some("Warning".into()),
        reason: Some(reason.into()),
        message: Some(message.chars().take(MAX_MESSAGE).collect()),
        source: Some(EventSource { component: Some("edgegate".into()), host: None }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}
