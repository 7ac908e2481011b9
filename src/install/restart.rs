//! Restarting cloudcore inside its pod.
//!
//! Replacing the pod is not safe. While the old one holds its host's ports, the new one stays
//! Pending or goes to another node, away from the address that edges dial.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::until;
use crate::doctor::STOPPED_ANNOTATION;
use crate::doctor::workloads::{address_of, container_status, is_running};
use crate::kube::{CLOUDCORE, CLOUDCORE_FILE, CloudcoreSettings, Cluster, call};
use crate::telemetry::timestamp;

/// Any change to a pod has its kubelet refresh the pod's volumes at once.
const NUDGE: &str = "edgegate/refresh";
/// Without the nudge, a kubelet takes up to 90 s.
const REFRESH: Duration = Duration::from_secs(100);
/// A kubelet waits longer before each further restart within ten minutes.
const RESTART: Duration = Duration::from_mins(3);
const HUB_START: Duration = Duration::from_secs(40);
const HUB_PROBE: Duration = Duration::from_secs(2);
const COMMAND: Duration = Duration::from_secs(10);
/// The largest ConfigMap.
const MAX_OUTPUT: u64 = 1 << 20;

/// The settings that cloudcore would start with. Fails wherever `reload` would.
pub(super) async fn mounted_settings(cluster: &Cluster, pod: &Pod) -> anyhow::Result<CloudcoreSettings> {
    let spec = pod.spec.as_ref().context("the pod has no spec")?;
    ensure!(
        spec.host_pid != Some(true) && spec.share_process_namespace != Some(true),
        "cloudcore is not process 1 in its container"
    );
    let volume =
        spec.volumes.iter().flatten().find(|it| it.config_map.as_ref().is_some_and(|map| map.name == CLOUDCORE));
    let mut mounts =
        spec.containers.iter().filter(|it| it.name == CLOUDCORE).flat_map(|it| it.volume_mounts.iter().flatten());
    let mount = (mounts
        .find(|mount| volume.is_some_and(|volume| volume.name == mount.name) && mount.sub_path.is_none()))
    .context("its container does not mount the ConfigMap cloudcore as a folder")?;
    let file = run(cluster, pod, &["cat", &format!("{}/{CLOUDCORE_FILE}", mount.mount_path)]).await?;
    ensure!(!file.is_empty(), "its {CLOUDCORE_FILE} cannot be read with `cat`");
    CloudcoreSettings::parse(&file)
}

pub(super) async fn reload(cluster: &Cluster, pod: &Pod, cloud_stream: bool, restart: bool) -> anyhow::Result<()> {
    let (pods, name) = (Api::<Pod>::namespaced(cluster.client.clone(), &cluster.namespace), pod.name_any());
    let annotate = async |key: &str, value: Option<String>| {
        let patch = Patch::Merge(json!({ "metadata": { "annotations": { key: value } } }));
        call(pods.patch(&name, &PatchParams::default(), &patch)).await
    };
    annotate(NUDGE, Some(timestamp(SystemTime::now()))).await?;
    let settings = until(REFRESH, async || {
        let settings = mounted_settings(cluster, pod).await?;
        ensure!(settings.cloud_stream == cloud_stream, "the pod still has the old settings");
        Ok(settings)
    })
    .await?;
    let container = |pod: &Pod| container_status(pod, CLOUDCORE)?.container_id.clone();
    let old = container(&annotate(NUDGE, None).await?);
    if !restart {
        return Ok(());
    }
    let hub = SocketAddr::new(address_of(pod).context("the pod has no address")?, settings.hub_port);
    let hub_answers = async || anyhow::Ok(timeout(HUB_PROBE, TcpStream::connect(hub)).await??);
    // A network policy may hide the port.
    let is_hub_visible = hub_answers().await.is_ok();
    annotate(STOPPED_ANNOTATION, old.clone()).await?;
    // The container may end before the command does, so only the restart shows success.
    run(cluster, pod, &["sh", "-c", "kill 1"]).await.ok();
    let restarted = until(RESTART, async || {
        let pod = call(pods.get(&name)).await?;
        ensure!(
            container(&pod) != old && is_running(&pod, CLOUDCORE),
            "cloudcore has not restarted; `edgegate doctor` says why"
        );
        Ok(container(&pod))
    })
    .await?;
    // The next replica must not be stopped while this one is down.
    let has_hub = until(HUB_START, hub_answers).await.is_ok();
    let pod = call(pods.get(&name)).await?;
    ensure!(
        (has_hub || !is_hub_visible) && container(&pod) == restarted && is_running(&pod, CLOUDCORE),
        "cloudcore did not stay up, so no other replica was touched; `edgegate doctor` says why"
    );
    Ok(())
}

async fn run(cluster: &Cluster, pod: &Pod, command: &[&str]) -> anyhow::Result<String> {
    let running = async {
        let pods = Api::<Pod>::namespaced(cluster.client.clone(), &cluster.namespace);
        let params = AttachParams::default().container(CLOUDCORE).stderr(false);
        let mut process = pods.exec(&pod.name_any(), command.iter().copied(), &params).await?;
        let mut output = String::new();
        process.stdout().context("it has no output")?.take(MAX_OUTPUT).read_to_string(&mut output).await?;
        anyhow::Ok(output)
    };
    (timeout(COMMAND, Box::pin(running)).await.map_err(anyhow::Error::from).flatten())
        .with_context(|| format!("`kubectl exec` into {} fails", pod.name_any()))
}
