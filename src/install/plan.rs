//! What an install or an uninstall changes, in order.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::Wanted;
use super::facts::{Facts, running};
use super::record::Before;
use crate::kube::{cloudcore_file, with_cloud_stream};
use crate::wire::pem::encode_certificates;

#[derive(Debug)]
pub(super) enum Step {
    /// As PEM. The gateway then needs no right to the Secret, which holds the CA's key too.
    CopyCa(String),
    /// The copy, and the hooks' finished Jobs, which Helm leaves behind.
    DeleteLeftovers,
    /// Fails if the ConfigMap has changed since `resource_version`.
    EditConfigMap {
        resource_version: Option<String>,
        file: String,
        cloud_stream: bool,
        before: Before,
    },
    /// Last, so that an uninstall that failed can be run again.
    RemoveRecord,
    /// Brings the pod's mounted copy of the ConfigMap up to date, so that a later crash finds the new one.
    Reload {
        pod: Box<Pod>,
        cloud_stream: bool,
        restart: bool,
    },
    DeletePlainRelay,
    DeleteSidecarRights,
    RemoveSidecar {
        stops_first: bool,
    },
    RemoveHolders(Vec<String>),
}

pub(super) fn for_install(facts: &Facts, wanted: &Wanted) -> anyhow::Result<Vec<Step>> {
    let (workloads, mut steps) = (&facts.workloads, Vec::new());
    let ca =
        facts.kubeedge_ca.as_ref().filter(|_| wanted.copies_ca).map(|der| encode_certificates(&[der.clone().into()]));
    steps.extend(ca.filter(|pem| Some(pem) != facts.ca_copy.as_ref()).map(Step::CopyCa));

    let (is_on, has_sidecar) = (facts.cloud_stream_is_on(), workloads.sidecar().is_some());
    if let Some(map) = &workloads.cloudcore_config {
        let recorded = Before::of(map)?;
        // A sidecar from before this record existed always went back to cloudStream.
        let before = recorded.filter(|_| !is_on).unwrap_or(Before::new(is_on || has_sidecar));
        if is_on || recorded.is_none() {
            steps.push(Step::EditConfigMap {
                resource_version: map.resource_version(),
                file: with_cloud_stream(cloudcore_file(map)?, false)?,
                cloud_stream: false,
                before,
            });
        }
    }
    let is_plain = |pod: &Pod| !pod.labels().contains_key("app.kubernetes.io/component");
    if has_sidecar || workloads.relay_pods.iter().any(is_plain) {
        steps.push(Step::DeletePlainRelay);
    }
    if has_sidecar {
        let is_on_host = workloads.cloudcore_template().is_some_and(|pod| pod.host_network == Some(true));
        let strategy =
            workloads.cloudcore.as_ref().and_then(|it| it.spec.as_ref()?.strategy.as_ref()?.type_.as_deref());
        steps.extend([
            Step::DeleteSidecarRights,
            Step::RemoveSidecar { stops_first: is_on_host && strategy != Some("Recreate") },
        ]);
        return Ok(steps);
    }
    for pod in running(workloads).filter(|pod| is_on || facts.must_restart(pod)) {
        steps.push(Step::Reload { pod: Box::new(pod.clone()), cloud_stream: false, restart: facts.must_restart(pod) });
    }
    Ok(steps)
}

pub(super) fn for_uninstall(facts: &Facts) -> anyhow::Result<Vec<Step>> {
    let (workloads, mut steps) = (&facts.workloads, Vec::new());
    // With a sidecar, the install never took over, and the record and the Nodes are the sidecar's.
    let map = workloads.cloudcore_config.as_ref().filter(|_| workloads.sidecar().is_none());
    if let Some((map, before)) = map.zip(map.map(Before::of).transpose()?.flatten()) {
        // If someone has turned cloudStream on since the install, it stays on.
        let cloud_stream = before.cloud_stream || facts.cloud_stream_is_on();
        steps.push(Step::EditConfigMap {
            resource_version: map.resource_version(),
            file: with_cloud_stream(cloudcore_file(map)?, cloud_stream)?,
            cloud_stream,
            before,
        });
        let is_streaming = |pod: &Pod| facts.streaming.get(&pod.name_any()) == Some(&Some(true));
        for pod in running(workloads).filter(|pod| cloud_stream && !is_streaming(pod)) {
            steps.push(Step::Reload { pod: Box::new(pod.clone()), cloud_stream, restart: true });
        }
        steps.push(Step::RemoveRecord);
    }
    let has_changed_something = !steps.is_empty() || facts.ca_copy.is_some();
    let held: Vec<_> = facts.edges.iter().filter(|edge| edge.has_holder).map(|edge| edge.name.clone()).collect();
    if has_changed_something && workloads.sidecar().is_none() && !held.is_empty() {
        steps.push(Step::RemoveHolders(held));
    }
    steps.push(Step::DeleteLeftovers);
    Ok(steps)
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = |on: &bool| if *on { "on" } else { "off" };
        match self {
            Self::CopyCa(_) => f.write_str("copy KubeEdge's CA certificate, without its key, to a ConfigMap"),
            Self::DeleteLeftovers => {
                f.write_str("delete the copy of KubeEdge's CA certificate, and the finished hooks")
            }
            Self::EditConfigMap { cloud_stream, before, .. } => {
                let (now, before) = (state(cloud_stream), state(&before.cloud_stream));
                write!(f, "set cloudStream {now} in cloudcore's ConfigMap, and record that it was {before} at first")
            }
            Self::RemoveRecord => f.write_str("remove the install's record"),
            Self::Reload { pod, restart: true, .. } => write!(f, "restart cloudcore inside its pod {}", pod.name_any()),
            Self::Reload { pod, .. } => write!(f, "refresh the settings file in {}, with no restart", pod.name_any()),
            Self::DeletePlainRelay => f.write_str("delete the relay of deploy/relay.yaml, if it is there"),
            Self::DeleteSidecarRights => f.write_str("delete the sidecar's rights, and its approver if it has one"),
            Self::RemoveSidecar { .. } => f.write_str("remove the sidecar, which replaces cloudcore's pod"),
            Self::RemoveHolders(nodes) => write!(f, "remove the gateway's annotation from {} Nodes", nodes.len()),
        }
    }
}
