//! Carrying out one step of a plan.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams};
use kube::{Api, Resource};
use serde_json::json;

use super::plan::Step;
use super::record::BEFORE_ANNOTATION;
use super::verify::is_rolled_out;
use super::{restart, until};
use crate::doctor::CA_COPY;
use crate::doctor::workloads::{GATEWAY, get};
use crate::kube::{ApiError, CLOUDCORE, CLOUDCORE_FILE, Cluster, call};
use crate::nodes::HOLDER_ANNOTATION;
use crate::pki::MANAGED_BY;

const CONCURRENT_WRITES: usize = 16;
const ROLLOUT: Duration = Duration::from_mins(3);

pub(super) async fn apply(cluster: &Cluster, step: &Step) -> anyhow::Result<()> {
    let (client, own) = (&cluster.client, Some(cluster.namespace.as_str()));
    let (maps, params) = (Api::<ConfigMap>::namespaced(client.clone(), &cluster.namespace), PatchParams::default());
    match step {
        Step::CopyCa(pem) => {
            let map = json!({
                "apiVersion": "v1", "kind": "ConfigMap",
                "metadata": { "name": CA_COPY.0, "labels": { MANAGED_BY.0: MANAGED_BY.1 } },
                "data": { CA_COPY.1: pem },
            });
            call(maps.patch(CA_COPY.0, &PatchParams::apply(GATEWAY).force(), &Patch::Apply(map))).await?;
        }
        Step::DeleteLeftovers => {
            delete::<ConfigMap>(cluster, own, &[CA_COPY.0]).await?;
            delete::<Job>(cluster, own, &["edgegate-prepare", "edgegate-verify"]).await?;
            delete::<Pod>(cluster, own, &["edgegate-doctor"]).await?;
        }
        Step::EditConfigMap { resource_version, file, before, .. } => {
            let annotations = json!({ BEFORE_ANNOTATION: before.encode() });
            let patch = json!({
                "metadata": { "resourceVersion": resource_version, "annotations": annotations },
                "data": { CLOUDCORE_FILE: file },
            });
            call(maps.patch(CLOUDCORE, &params, &Patch::Merge(patch))).await?;
        }
        Step::RemoveRecord => {
            let patch = Patch::Merge(json!({ "metadata": { "annotations": { BEFORE_ANNOTATION: null } } }));
            call(maps.patch(CLOUDCORE, &params, &patch)).await?;
        }
        Step::Reload { pod, cloud_stream, restart } => restart::reload(cluster, pod, *cloud_stream, *restart).await?,
        Step::DeletePlainRelay => {
            delete::<DaemonSet>(cluster, own, &["edgegate-relay"]).await?;
            delete::<ServiceAccount>(cluster, own, &["edgegate-relay"]).await?;
            delete::<ClusterRoleBinding>(cluster, None, &["edgegate-relay"]).await?;
        }
        Step::DeleteSidecarRights => delete_sidecar_rights(cluster).await?,
        Step::RemoveSidecar { stops_first } => remove_sidecar(cluster, *stops_first).await?,
        Step::RemoveHolders(names) => {
            let nodes = Api::<Node>::all(client.clone());
            let patch = Patch::Merge(json!({ "metadata": { "annotations": { HOLDER_ANNOTATION: null } } }));
            let remove = async |name: &String| unless_gone(call(nodes.patch_metadata(name, &params, &patch)).await);
            futures::stream::iter(names).map(remove).buffer_unordered(CONCURRENT_WRITES).try_collect::<()>().await?;
        }
    }
    Ok(())
}

/// The objects of `deploy/rbac.yaml` and `deploy/approver.yaml`.
async fn delete_sidecar_rights(cluster: &Cluster) -> Result<(), ApiError> {
    let roles = ["edgegate", "edgegate-directory", "edgegate-approve", "edgegate-approver"];
    delete::<Deployment>(cluster, Some(&cluster.namespace), &["edgegate-approver"]).await?;
    delete::<ServiceAccount>(cluster, Some(&cluster.namespace), &["edgegate-approver"]).await?;
    delete::<ClusterRoleBinding>(cluster, None, &["edgegate-approver-directory", "edgegate-approver-approve"]).await?;
    delete::<ClusterRoleBinding>(cluster, None, &roles).await?;
    delete::<ClusterRole>(cluster, None, &roles).await?;
    for namespace in [&cluster.namespace, "default", "kube-system"] {
        delete::<RoleBinding>(cluster, Some(namespace), &["edgegate"]).await?;
        delete::<Role>(cluster, Some(namespace), &["edgegate"]).await?;
    }
    Ok(())
}

async fn remove_sidecar(cluster: &Cluster, stops_first: bool) -> anyhow::Result<()> {
    let removal = |name: &str| json!({ "name": name, "$patch": "delete" });
    let volumes = ["edgegate-state", "edgegate-spool", "edgegate-settings"].map(removal);
    let template = json!({ "spec": { "containers": [removal(GATEWAY)], "volumes": volumes } });
    // On the host's network, a new pod cannot start beside the old one.
    let spec = match stops_first {
        true => {
            json!({ "template": template, "strategy": { "rollingUpdate": { "maxSurge": 0, "maxUnavailable": 1 } } })
        }
        false => json!({ "template": template }),
    };
    let deployments = Api::<Deployment>::namespaced(cluster.client.clone(), &cluster.namespace);
    call(deployments.patch(CLOUDCORE, &PatchParams::default(), &Patch::Strategic(json!({ "spec": spec })))).await?;
    until(ROLLOUT, async || {
        let deployment = get(cluster, CLOUDCORE).await?.context("cloudcore's Deployment is gone")?;
        ensure!(is_rolled_out(&deployment), "cloudcore has not come back; `edgegate doctor` says why");
        Ok(())
    })
    .await
}

async fn delete<K: Resource<DynamicType = ()>>(
    cluster: &Cluster,
    namespace: Option<&str>,
    names: &[&str],
) -> Result<(), ApiError> {
    let (client, kind) = (cluster.client.clone(), ApiResource::erase::<K>(&()));
    let api: Api<DynamicObject> = match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &kind),
        None => Api::all_with(client, &kind),
    };
    for name in names {
        unless_gone(call(api.delete(name, &DeleteParams::background())).await)?;
    }
    Ok(())
}

fn unless_gone<T>(result: Result<T, ApiError>) -> Result<(), ApiError> {
    match result {
        Err(error) if error.code() != Some(404) => Err(error),
        _ => Ok(()),
    }
}
