//! Recording the verdict on certificate signing requests.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use tracing::{debug, warn};

use super::{ApprovalPolicy, SigningRequest, Verdict};
use crate::kube::{ApiError, Cluster, Update, call, condition, follow};
use crate::nodes::Directory;
use crate::telemetry::{Throttle, warn_throttled};

const RETRY: Duration = Duration::from_secs(5);

/// Decides the gateway's requests under another account, for `edgegate approve`.
pub(crate) async fn approve_forever(cluster: Cluster, policy: ApprovalPolicy, directory: Arc<Directory>) {
    let api = Api::<Csr>::all(cluster.client);
    let open = Mutex::new(HashMap::new());
    let arrived = Notify::new();
    let watching =
        follow(api.clone(), Config::default().fields(&format!("spec.signerName={}", policy.signer)), |update| {
            match update {
                Update::Changed(name, Some(request))
                    if request.spec.username.as_ref() == Some(&policy.requester) && is_open(&request) =>
                {
                    open.lock().insert(name, request);
                    arrived.notify_one();
                }
                Update::Changed(name, _) => drop(open.lock().remove(&name)),
                Update::Listed => {}
            }
        });
    let deciding = async {
        directory.completed().await;
        let mut generation = directory.address_generation();
        let warnings = Throttle::default();
        loop {
            let requests: Vec<_> = open.lock().values().cloned().collect();
            for request in requests {
                match decide(&api, &request, &policy, &directory).await {
                    Ok(None) => drop(open.lock().extract_if(|_, other| other.uid() == request.uid()).count()),
                    Ok(Some(reason)) => debug!("{} is left undecided: {reason}", request.name_any()),
                    Err(error) => warn_throttled!(warnings, "cannot decide {}: {error}", request.name_any()),
                }
            }
            tokio::select! {
                () = arrived.notified() => {}
                _ = generation.changed() => {}
                () = tokio::time::sleep(RETRY) => {}
            }
        }
    };
    tokio::join!(watching, deciding);
}

/// Approves or denies, or returns why it did neither.
pub(super) async fn decide(
    api: &Api<Csr>,
    request: &Csr,
    policy: &ApprovalPolicy,
    directory: &Directory,
) -> Result<Option<String>, ApiError> {
    let name = request.name_any();
    let spec = &request.spec;
    let asked = SigningRequest {
        requester: spec.username.as_deref().unwrap_or_default(),
        signer: &spec.signer_name,
        usages: spec.usages.as_deref().unwrap_or_default(),
        lifetime: spec.expiration_seconds.and_then(|seconds| seconds.try_into().ok()).map(Duration::from_secs),
        pem: &spec.request.0,
    };
    let (kind, message) = match policy.judge(&asked, directory) {
        Verdict::Approve => ("Approved", "every name belongs to an edge node".into()),
        Verdict::Deny(reason) => ("Denied", reason),
        Verdict::Foreign => return Ok(Some("it is not the gateway's".into())),
        Verdict::Undecided(reason) => return Ok(Some(reason)),
    };
    record_verdict(api, request, kind, &message).await?;
    if kind == "Denied" {
        warn!("denied {name}: {message}");
    }
    Ok(None)
}

async fn record_verdict(api: &Api<Csr>, request: &Csr, kind: &str, message: &str) -> Result<(), ApiError> {
    // The version pins the verdict to what was judged, should the request be swapped meanwhile.
    let patch = json!({
        "metadata": { "resourceVersion": request.resource_version() },
        "status": { "conditions": [{ "type": kind, "status": "True", "reason": "EdgegatePolicy", "message": message }] },
    });
    call(api.patch_approval(&request.name_any(), &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}

fn is_open(request: &Csr) -> bool {
    ["Approved", "Denied", "Failed"].iter().all(|kind| condition(request, kind).is_none())
}
