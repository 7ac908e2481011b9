//! Everything that the checks and the plans look at.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{Api, ResourceExt};

use super::edges::Edge;
use super::{Check, Installer, Wanted, restart, signer, until};
use crate::config::IssuerKind;
use crate::doctor::workloads::{Workloads, address_of, get, is_running, staying};
use crate::doctor::{Attempt, CA_COPY, Probe, kubeedge_ca};
use crate::kube::{CLOUDCORE, Cluster, call};

/// What the checks look for fails at once. Before the install, a timeout is the usual answer.
const ATTEMPT: Duration = Duration::from_secs(3);
/// A cloudcore that was installed a moment ago has not made its CA yet.
const CA_WAIT: Duration = Duration::from_secs(45);

#[derive(Default)]
pub(super) struct Facts {
    pub workloads: Workloads,
    pub edges: Vec<Edge>,
    /// The API server's try of one edge node.
    pub attempt: Option<Attempt>,
    /// Why a trial request got no certificate.
    pub signer_fault: Option<String>,
    pub has_client_ca: bool,
    /// As DER.
    pub kubeedge_ca: Option<Vec<u8>>,
    pub ca_copy: Option<String>,
    /// For each of cloudcore's running pods: whether cloudStream answers there, if that can be seen.
    pub streaming: HashMap<String, Option<bool>>,
    /// Why cloudcore cannot be restarted in its pod.
    pub restart_fault: Option<String>,
}

impl Facts {
    pub(super) async fn for_uninstall(cluster: &Cluster) -> anyhow::Result<Self> {
        let workloads = Workloads::read(cluster).await?;
        let mut streaming = HashMap::new();
        for pod in running(&workloads) {
            streaming.insert(pod.name_any(), is_streaming(&workloads, pod).await);
        }
        Ok(Self {
            edges: Edge::list(cluster).await?,
            ca_copy: get::<ConfigMap>(cluster, CA_COPY.0).await?.and_then(|map| map.data?.remove(CA_COPY.1)),
            streaming,
            workloads,
            ..Self::default()
        })
    }

    pub(super) async fn for_install(installer: &Installer, wanted: &Wanted) -> anyhow::Result<Self> {
        let cluster = &installer.cluster;
        let mut ca = None;
        if wanted.copies_ca {
            let wait = if get::<ConfigMap>(cluster, CLOUDCORE).await?.is_some() { CA_WAIT } else { Duration::ZERO };
            ca = until(wait, async || kubeedge_ca(cluster).await?.context("the Secret casecret does not exist"))
                .await
                .ok();
        }
        let mut facts = Self { kubeedge_ca: ca, ..Box::pin(Self::for_uninstall(cluster)).await? };
        if let Some(edge) = facts.edges.first() {
            facts.attempt = Some(Attempt::make(cluster, &edge.name, ATTEMPT).await);
        }
        let published = Api::<ConfigMap>::namespaced(cluster.client.clone(), "kube-system");
        let published = call(published.get_opt("extension-apiserver-authentication")).await?;
        facts.has_client_ca =
            published.and_then(|map| map.data).is_some_and(|data| data.contains_key("client-ca-file"));
        if wanted.config.issuer.kind == IssuerKind::Csr && !wanted.skipped.contains(&Check::Signer) {
            match installer.dry_run {
                true => (installer.say)("A dry run does not try the signer, because that creates a request."),
                false => facts.signer_fault = signer::try_signer(cluster, &wanted.config.issuer).await?,
            }
        }
        let mut restart_fault = None;
        for pod in running(&facts.workloads).filter(|pod| facts.must_restart(pod)) {
            restart_fault = restart_fault.or(restart::mounted_settings(cluster, pod).await.err());
        }
        facts.restart_fault = restart_fault.map(|fault| format!("{fault:#}"));
        Ok(facts)
    }

    pub(super) fn cloud_stream_is_on(&self) -> bool {
        self.workloads.cloudcore_settings().and_then(Result::ok).is_some_and(|settings| settings.cloud_stream)
    }

    /// cloudcore reads its settings only at start, so its process and its ConfigMap can differ.
    pub(super) fn must_restart(&self, pod: &Pod) -> bool {
        match self.streaming.get(&pod.name_any()).copied().flatten() {
            // Taking the sidecar out replaces the pod anyway.
            _ if self.workloads.sidecar().is_some() => false,
            Some(true) => true,
            Some(false) if self.workloads.chart.is_some() => false,
            // At a first install, a closed port may be a cloudcore that is still starting.
            Some(false) | None => self.cloud_stream_is_on(),
        }
    }
}

/// cloudcore's pods that run now. The others read the ConfigMap when they start.
pub(super) fn running(workloads: &Workloads) -> impl Iterator<Item = &Pod> {
    staying(&workloads.cloudcore_pods).filter(|pod| is_running(pod, CLOUDCORE))
}

async fn is_streaming(workloads: &Workloads, pod: &Pod) -> Option<bool> {
    let port = workloads.cloudcore_settings()?.ok()?.stream_port;
    match Probe::of(SocketAddr::new(address_of(pod)?, port), None).await {
        // cloudStream always has a certificate to show, which a gateway need not.
        Probe::Answered { is_edgegate: true, .. } | Probe::Closed | Probe::NoHandshake => Some(false),
        // cloudStream answers anyone. A connection that just ends may be a gateway that is stopping.
        Probe::Answered { wants_credentials, .. } => (!wants_credentials).then_some(true),
        Probe::Unreachable(_) => None,
    }
}
