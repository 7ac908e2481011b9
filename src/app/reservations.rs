//! Which ports are cloudcore's. It exits when one of them is taken, and every edge then goes offline.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::{ConfigMap, ObjectReference};
use kube::Resource;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::config::{KUBELET_PORT, TUNNEL_PORT};
use crate::kube::{CLOUDCORE, CloudcoreSettings, Cluster, Update, follow, only, record_warning};

/// cloudcore takes longer than this from reading its file to binding its ports.
const POLL: Duration = Duration::from_millis(500);
/// Events expire after an hour.
const REPEAT_EVENT: Duration = Duration::from_mins(30);

/// Why each port must stay free. `None` until cloudcore's settings have been read.
pub(super) type Reservations = Option<BTreeMap<u16, String>>;

fn publish(reservations: &watch::Sender<Reservations>, source: &str, settings: anyhow::Result<CloudcoreSettings>) {
    let reserved = match settings {
        Ok(settings) => (settings.ports().into_iter())
            .map(|(port, module)| {
                let fix = match module {
                    "cloudStream" => "Set modules.cloudStream.enable to false there, and restart cloudcore",
                    _ => "Give the gateway another port",
                };
                (port, format!("{source} has {module} on, so the port {port} is left free for cloudcore. {fix}"))
            })
            .collect(),
        Err(error) => [KUBELET_PORT, TUNNEL_PORT]
            .map(|port| {
                (port, format!("cloudStream may be on in {source}, so the port {port} is left free: {error:#}"))
            })
            .into(),
    };
    let reserved = Some(reserved);
    reservations.send_if_modified(|current| std::mem::replace(current, reserved.clone()) != reserved);
}

pub(super) async fn follow_file(path: PathBuf, reservations: watch::Sender<Reservations>) {
    loop {
        let text = tokio::fs::read_to_string(&path).await.context("cannot read it; check cluster.cloudcoreConfigFile");
        publish(&reservations, &path.display().to_string(), text.and_then(|text| CloudcoreSettings::parse(&text)));
        sleep(POLL).await;
    }
}

/// Also records an Event on the ConfigMap while it reserves one of `own_ports`.
pub(super) async fn follow_config_map(
    cluster: Cluster,
    own_ports: [u16; 2],
    reservations: watch::Sender<Reservations>,
) {
    let source = format!("the ConfigMap {}/{CLOUDCORE}", cluster.namespace);
    let object = parking_lot::Mutex::new(None::<ObjectReference>);
    let following = follow(cluster.of_cloudcore::<ConfigMap>(), only(CLOUDCORE), |update| match update {
        Update::Changed(_, Some(map)) => {
            *object.lock() = Some(map.object_ref(&()));
            publish(&reservations, &source, CloudcoreSettings::of(&map));
        }
        Update::Listed if reservations.borrow().is_none() => drop(reservations.send_replace(Some(BTreeMap::new()))),
        // A running cloudcore keeps its mounted copy, so a deletion frees nothing.
        Update::Changed(_, None) | Update::Listed => {}
    });
    let reporting = async {
        let mut changes = reservations.subscribe();
        loop {
            let reason = (changes.borrow_and_update().as_ref())
                .and_then(|reserved| own_ports.iter().find_map(|port| reserved.get(port)).cloned());
            let event = object.lock().clone().zip(reason);
            if let Some((object, reason)) = event {
                record_warning(&cluster, object, "CloudStreamOn", &reason).await;
            }
            timeout(REPEAT_EVENT, changes.changed()).await.ok();
        }
    };
    tokio::join!(following, reporting);
}
