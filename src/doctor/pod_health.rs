//! What is wrong with one container, from its pod's status and Events, its log and its `/readyz`.

use http::Request;
use http::request::Builder;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Event, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, LogParams};
use kube::{Api, ResourceExt};

use crate::kube::{Cluster, call, node_of};
use crate::local::read_text;
use crate::status::{Signing, container_status};
use crate::telemetry::printable;
use crate::wire::diagnosis::Diagnosis;

/// cloudcore runs for up to 10 s before it binds its ports, so a shorter run proves nothing.
const STABLE_AFTER_SECONDS: i64 = 30;
const RECENT_SECONDS: i64 = 3600;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Running,
    /// It runs now, after a crash within the hour.
    Recovered(String),
    /// It runs, and fails its readiness probe.
    Unready(String),
    Down(String),
}

impl Health {
    pub(super) fn is_serving(&self) -> bool {
        matches!(self, Self::Running | Self::Recovered(_))
    }
}

#[derive(Clone, Debug)]
pub(super) struct PodHealth {
    pub pod: String,
    pub node: Option<String>,
    pub health: Health,
}

impl PodHealth {
    pub(super) async fn gather(cluster: &Cluster, pod: &Pod, container: &str) -> Self {
        let mut health = Self::of(pod, container, Timestamp::now());
        if let (Health::Down(why) | Health::Recovered(why), Some(_)) = (&mut health.health, last_crash(pod, container))
        {
            let api = Api::<Pod>::namespaced(cluster.client.clone(), &pod.namespace().unwrap_or_default());
            let previous =
                container_status(pod, container).and_then(|it| it.state.as_ref()?.terminated.as_ref()).is_none();
            let last_line =
                LogParams { container: Some(container.into()), previous, tail_lines: Some(1), ..LogParams::default() };
            if let Ok(line) = call(api.logs(&health.pod, &last_line)).await {
                *why = format!("{why}; its last words were: {}", printable(line.trim()));
            }
        } else if let Health::Down(why) | Health::Unready(why) = &mut health.health
            && let Some(warning) = last_warning(cluster, pod).await
            && !why.contains(warning.trim())
        {
            *why = format!("{why}: {}", printable(warning.trim()));
        }
        health
    }

    pub(super) fn of(pod: &Pod, container: &str, now: Timestamp) -> Self {
        let age = |time: &Option<Time>| time.as_ref().map_or(0, |time| now.as_second() - time.0.as_second());
        let status = container_status(pod, container);
        let state = status.and_then(|status| status.state.as_ref());
        let restarts = status.map_or(0, |it| it.restart_count);
        let crash = last_crash(pod, container).filter(|crash| age(&crash.finished_at) < RECENT_SECONDS).map(|crash| {
            format!(
                "exited with code {} ({}), and has restarted {restarts} times",
                crash.exit_code,
                words(&[&crash.reason])
            )
        });
        let is_ready = status.is_some_and(|status| status.ready);
        let health = match (state.and_then(|state| state.running.as_ref()), crash) {
            (Some(_), None) if is_ready => Health::Running,
            (Some(run), Some(crash)) if is_ready && age(&run.started_at) >= STABLE_AFTER_SECONDS => {
                Health::Recovered(crash)
            }
            (Some(_), None) => Health::Unready("is not ready".into()),
            (_, Some(crash)) => Health::Down(crash),
            (None, None) => Health::Down(format!("is not running ({})", why_not_started(pod, container))),
        };
        Self { pod: pod.name_any(), node: node_of(pod).map(String::from), health }
    }
}

fn last_crash<'a>(pod: &'a Pod, container: &str) -> Option<&'a ContainerStateTerminated> {
    let status = container_status(pod, container)?;
    let last = [&status.state, &status.last_state].into_iter().find_map(|state| state.as_ref()?.terminated.as_ref());
    last.filter(|end| end.exit_code != 0)
}

/// A volume that cannot be mounted and a probe that fails are explained only in Events.
async fn last_warning(cluster: &Cluster, pod: &Pod) -> Option<String> {
    let api = Api::<Event>::namespaced(cluster.client.clone(), &pod.namespace()?);
    let of_pod = ListParams::default().fields(&format!("type=Warning,involvedObject.uid={}", pod.uid()?));
    call(api.list(&of_pod)).await.ok()?.into_iter().max_by_key(|event| event.last_timestamp.clone())?.message
}

fn why_not_started(pod: &Pod, container: &str) -> String {
    let status = pod.status.as_ref();
    let setting_up = status.and_then(|status| status.init_container_statuses.as_ref()).into_iter().flatten();
    let waiting = setting_up.chain(container_status(pod, container)).find_map(|it| it.state.as_ref()?.waiting.as_ref());
    let mut conditions = status.and_then(|status| status.conditions.as_ref()).into_iter().flatten();
    (waiting.map(|waiting| words(&[&waiting.reason, &waiting.message])))
        .or_else(|| conditions.find(|it| it.status == "False").map(|it| words(&[&it.reason, &it.message])))
        .unwrap_or_else(|| "it is starting".into())
}

fn words(parts: &[&Option<String>]) -> String {
    printable(&parts.iter().filter_map(|part| part.as_deref()).collect::<Vec<_>>().join(": "))
}

/// A request to a gateway's health port. The API server makes it, so this works from anywhere.
fn health_request(cluster: &Cluster, pod: &Pod, port: u16, page: &str) -> Builder {
    Request::get(format!("/api/v1/namespaces/{}/pods/{}:{port}/proxy/{page}", cluster.namespace, pod.name_any()))
}

pub(super) async fn signing(cluster: &Cluster, pod: &Pod, health_port: u16) -> Option<Signing> {
    call(cluster.client.request(health_request(cluster, pod, health_port, "signing").body(Vec::new()).ok()?)).await.ok()
}

/// The gateway's own reason for not being ready.
pub(super) async fn unready_reason(cluster: &Cluster, pod: &Pod, health_port: u16) -> Option<Diagnosis> {
    let request = health_request(cluster, pod, health_port, "readyz").body(kube::client::Body::empty()).ok()?;
    let response = call(cluster.client.send(request)).await.ok()?;
    let (_, text) = read_text(response).await.ok()?;
    Diagnosis::read(&printable(text.trim()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_crash_loop_is_down_even_between_crashes() {
        let now: Timestamp = "2026-01-01T12:00:00Z".parse().unwrap();
        let running = |since: &str| json!({ "running": { "startedAt": format!("2026-01-01T{since}Z") } });
        let crash = |at: &str| json!({ "terminated": { "exitCode": 1, "finishedAt": format!("2026-01-01T{at}Z") } });
        for (state, last, is_ready, expected) in [
            (running("11:59:55"), Value::Null, true, "Running"),
            (running("11:59:55"), crash("11:59:50"), true, "Down"),
            (running("11:59:55"), Value::Null, false, "Unready"),
            (running("11:50:00"), crash("11:49:50"), true, "Recovered"),
            (running("10:00:00"), crash("09:59:50"), true, "Running"),
            (
                json!({ "waiting": { "reason": "ImagePullBackOff" } }),
                Value::Null,
                false,
                "Down(\"is not running (ImagePullBackOff)",
            ),
        ] {
            let pod = json!({
                "status": { "containerStatuses": [{ "name": "main", "state": state, "lastState": last, "ready": is_ready }] },
            });
            let health = format!("{:?}", PodHealth::of(&serde_json::from_value(pod).unwrap(), "main", now).health);
            assert!(health.starts_with(expected), "{state} {last}: {health}");
        }
    }
}
