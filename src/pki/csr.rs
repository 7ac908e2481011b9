//! The `csr` issuer: the cluster signs, and the gateway holds no CA key.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest as Csr, CertificateSigningRequestSpec};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use rcgen::KeyPair;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::approver::decide;
use super::{ApprovalPolicy, Epoch, Issued, Issuer, Live, Spec, USAGES};
use crate::config::{self, Approve};
use crate::kube::{ApiError, Backoff, Cluster, MANAGED_BY, call, call_retrying, condition};
use crate::nodes::Directory;
use crate::telemetry::{Throttle, printable};
use crate::tls::new_key;
use crate::wire::pem::certificates;
use crate::wire::short_digest;

/// A request stays this long, for a signer or an approver that is away, and is then made anew.
const REQUEST_LIFETIME: Duration = Duration::from_mins(5);
const COMPLAIN_AFTER: Duration = Duration::from_secs(3);
const POLLS: Backoff = Backoff { first: Duration::from_millis(20), factor: 1.4, longest: Duration::from_secs(3) };

/// Gets certificates through CertificateSigningRequests.
pub(crate) struct CsrIssuer {
    api: Api<Csr>,
    settings: config::Issuer,
    directory: Arc<Directory>,
    root_ca: Arc<Live<Epoch>>,
    /// Tells this gateway's requests from other replicas', and stays the same across restarts.
    instance: String,
    warnings: Throttle,
}

impl Issuer for CsrIssuer {
    fn issue<'a>(&'a self, spec: &'a Spec) -> BoxFuture<'a, anyhow::Result<Issued>> {
        self.request(spec).boxed()
    }

    fn epoch(&self) -> Option<Epoch> {
        self.root_ca.get().as_deref().cloned()
    }
}

fn request_spec(spec: &Spec, key: &KeyPair, issuer: &config::Issuer) -> anyhow::Result<CertificateSigningRequestSpec> {
    Ok(CertificateSigningRequestSpec {
        request: ByteString(spec.params()?.serialize_request(key)?.pem()?.into()),
        signer_name: issuer.signer_name.clone(),
        usages: Some(USAGES.map(String::from).into()),
        expiration_seconds: Some(issuer.lifetime().as_secs().try_into()?),
        ..CertificateSigningRequestSpec::default()
    })
}

impl CsrIssuer {
    /// Makes the issuer. Nothing is asked for yet.
    pub(crate) fn new(
        cluster: &Cluster,
        settings: config::Issuer,
        state_dir: &Path,
        directory: Arc<Directory>,
        root_ca: Arc<Live<Epoch>>,
    ) -> Self {
        let instance = format!("{} {}", rustix::system::uname().nodename().to_string_lossy(), state_dir.display());
        Self {
            api: Api::all(cluster.client.clone()),
            settings,
            directory,
            root_ca,
            instance,
            warnings: Throttle::default(),
        }
    }

    async fn request(&self, spec: &Spec) -> anyhow::Result<Issued> {
        let key = new_key()?;
        let epoch = self.epoch();
        let created = self.create(spec, &key).await.context("cannot create a CertificateSigningRequest")?;
        let name = created.name_any();
        let signed = self.await_certificate(created, spec).await;
        if let Err(error) = self.delete(&name).await
            && self.warnings.allow()
        {
            warn!("cannot delete the finished request {name}: {error}");
        }
        let chain =
            certificates(&signed.with_context(|| format!("the request {name}"))?).context("the signer's answer")?;
        Ok(Issued { chain, key: key.into(), epoch })
    }

    /// The request for a certificate always has the same name, so requests cannot pile up, even after a crash.
    async fn create(&self, spec: &Spec, key: &KeyPair) -> anyhow::Result<Csr> {
        let name = format!(
            "edgegate-{}",
            short_digest(format!("{} {}", self.instance, spec.subject.common_name()).as_bytes())
        );
        let request = Csr {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                labels: Some([(MANAGED_BY.0.into(), MANAGED_BY.1.into())].into()),
                ..ObjectMeta::default()
            },
            spec: request_spec(spec, key, &self.settings)?,
            status: None,
        };
        let params = PostParams::default();
        match call_retrying(|| self.api.create(&params, &request)).await {
            Err(error) if error.code() == Some(409) => {
                self.delete(&name).await?;
                Ok(call_retrying(|| self.api.create(&params, &request)).await?)
            }
            created => Ok(created?),
        }
    }

    async fn delete(&self, name: &str) -> Result<(), ApiError> {
        let params = DeleteParams::default();
        match call_retrying(|| self.api.delete(name, &params)).await {
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    async fn await_certificate(&self, mut request: Csr, spec: &Spec) -> anyhow::Result<Vec<u8>> {
        let started = Instant::now();
        let mut polls = 0;
        let mut reported = None;
        loop {
            if let Some(certificate) = request.status.as_mut().and_then(|status| status.certificate.take()) {
                return Ok(certificate.0);
            }
            // Give up on a request for an address that is gone. No approver would decide it, and it blocks the
            // next one.
            if let Some(gone) = spec.addresses.iter().find(|address| self.directory.names_at(address).is_none()) {
                bail!("{gone} is no longer an edge node's");
            }
            let obstacle = self.advance(&request).await?;
            if started.elapsed() > REQUEST_LIFETIME {
                bail!("it waited {REQUEST_LIFETIME:?}: {obstacle}");
            }
            if started.elapsed() > COMPLAIN_AFTER && reported.as_ref() != Some(&obstacle) && self.warnings.allow() {
                warn!("the request {} for {} is waiting: {obstacle}", request.name_any(), spec.subject);
                reported = Some(obstacle);
            }
            sleep(POLLS.pause(polls)).await;
            polls += 1;
            match call(self.api.get(&request.name_any())).await {
                Ok(current) if current.uid() == request.uid() => request = current,
                Err(error) if error.is_transient() => {}
                Err(error) => return Err(error.into()),
                Ok(_) => bail!("someone replaced it"),
            }
        }
    }

    /// Approves the request if that is ours to do, and says what it is waiting for.
    async fn advance(&self, request: &Csr) -> anyhow::Result<String> {
        let words = |kind| {
            condition(request, kind).map(|found| {
                printable(&[&found.reason, &found.message].map(|part| part.as_deref().unwrap_or_default()).join(": "))
            })
        };
        if let Some(why) = words("Denied") {
            bail!(
                "it was denied ({why}). If that was another approver, such as kubelet-csr-approver, have it ignore requests that are not from nodes"
            );
        }
        if let Some(why) = words("Failed") {
            bail!("the signer failed ({why})");
        }
        let signer = &self.settings.signer_name;
        let no_signer = format!(
            "it is approved, but no signer for {signer} acts. Check that kube-controller-manager runs with its \
             --cluster-signing-* flags, or change issuer.signerName, or use issuer.kind ca"
        );
        if condition(request, "Approved").is_some() {
            return Ok(no_signer);
        }
        if self.settings.approve == Approve::External {
            return Ok(
                "nobody has approved it. With issuer.approve external, `edgegate approve` must be running".into()
            );
        }
        // The API server filled in who we are.
        let requester = request.spec.username.clone().unwrap_or_default();
        let policy = ApprovalPolicy { requester, signer: signer.clone(), max_lifetime: self.settings.lifetime() };
        match decide(&self.api, request, &policy, &self.directory).await {
            Ok(None) => Ok(no_signer),
            Ok(Some(undecided)) => bail!("{undecided}"),
            Err(error) => Ok(format!("the gateway cannot approve it: {error}, or set issuer.approve to external")),
        }
    }
}
