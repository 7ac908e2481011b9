//! Recording a Kubernetes Event.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use tracing::warn;

use super::{Cluster, call_retrying};

const MAX_MESSAGE: usize = 1024;

/// Records an Event of the type Warning about `object`.
pub(crate) async fn record_warning(cluster: &Cluster, object: ObjectReference, reason: &str, message: &str) {
    // Events about objects without a namespace live in the default one.
    let api = Api::<Event>::namespaced(cluster.client.clone(), object.namespace.as_deref().unwrap_or("default"));
    let event = event(object, reason, message);
    if let Err(error) = call_retrying(|| async { api.create(&PostParams::default(), &event).await }).await {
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
