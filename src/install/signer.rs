//! Finding out whether the cluster signs, by asking it for a certificate that names nothing real.

use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};

use super::until;
use crate::config::Issuer;
use crate::kube::{Cluster, call};
use crate::pki::{Spec, Subject, condition, new_key, record_verdict, request_spec};
use crate::telemetry::printable;

const TRIAL_NAME: &str = "edgegate-trial.invalid";
/// A working signer takes under a second.
const PATIENCE: Duration = Duration::from_secs(15);

/// Why no certificate came, if none did. The key is thrown away and the request deleted.
pub(super) async fn try_signer(cluster: &Cluster, issuer: &Issuer) -> anyhow::Result<Option<String>> {
    let api = Api::<Csr>::all(cluster.client.clone());
    let spec = Spec { subject: Subject::Node(TRIAL_NAME.parse()?), addresses: vec![TRIAL_NAME.parse()?] };
    let request = Csr {
        metadata: ObjectMeta { generate_name: Some("edgegate-trial-".into()), ..ObjectMeta::default() },
        spec: request_spec(&spec, &new_key()?, issuer)?,
        status: None,
    };
    let name = call(api.create(&PostParams::default(), &request)).await?.name_any();
    let outcome = until(PATIENCE, async || {
        let request = call(api.get(&name)).await?;
        if let Some(refusal) = ["Denied", "Failed"].iter().find_map(|kind| condition(&request, kind)) {
            let words = printable(refusal.message.as_deref().unwrap_or_default());
            return Ok(Some(format!("it was marked {}: {words}", refusal.type_)));
        }
        if condition(&request, "Approved").is_none() {
            record_verdict(&api, &request, "Approved", "a trial of the signer")
                .await
                .context("it cannot be approved")?;
        }
        match request.status.and_then(|status| status.certificate) {
            Some(_) => Ok(None),
            None => bail!("it is approved, and nothing has signed it"),
        }
    })
    .await;
    call(api.delete(&name, &DeleteParams::default())).await?;
    Ok(outcome.unwrap_or_else(|fault| Some(format!("{fault:#}"))))
}
