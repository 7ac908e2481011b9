//! The `ca` issuer: a CA whose key is on disk.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, ensure};
use futures::FutureExt;
use futures::future::BoxFuture;
use rcgen::{ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData};
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{X509Version, parse_x509_certificate};

use super::{Epoch, Issued, Issuer, Live, Spec, Subject, Trust};
use crate::telemetry::timestamp;
use crate::tls::Summary;

/// Lets a caller whose clock is a little behind accept a fresh certificate.
const BACKDATE: Duration = Duration::from_mins(5);

/// A CA's certificate and its key.
pub struct Authority {
    signer: rcgen::Issuer<'static, KeyPair>,
    pub summary: Summary,
    /// Sent after each leaf, so that a caller who trusts only the root can build the path.
    intermediates: Vec<CertificateDer<'static>>,
    epoch: Epoch,
}

impl Authority {
    /// Reads a CA from its two PEM files.
    pub fn from_pem([certificate, key]: &[Vec<u8>; 2]) -> anyhow::Result<Self> {
        let bundle = crate::wire::pem::certificates(certificate).context("the certificate file")?;
        let key = KeyPair::try_from(&crate::wire::pem::private_key(key).context("the key file")?).map_err(|_| {
            anyhow!("the key is damaged, or of another kind than RSA (2048 bits or more), ECDSA or Ed25519")
        })?;
        let key_digest = crate::wire::sha256(&key.subject_public_key_info());
        let (own, summary) = (bundle.iter())
            .find_map(|der| Some((der, Summary::of(der).filter(|summary| summary.key_digest == key_digest)?)))
            .context("the key belongs to no certificate in the file; give the key of this CA")?;
        check_fit_to_sign(own, &summary)?;
        let authority = Self {
            signer: rcgen::Issuer::from_ca_cert_der(own, key).with_context(|| format!("cannot sign as {summary}"))?,
            intermediates: (bundle.iter())
                .filter(|der| Summary::of(der).is_some_and(|summary| summary.subject != summary.issuer))
                .cloned()
                .collect(),
            epoch: Epoch::of(&bundle),
            summary,
        };
        authority.probe(own)?;
        Ok(authority)
    }

    /// rcgen re-encodes the CA's name, and a leaf under a changed name verifies nowhere.
    fn probe(&self, own: &CertificateDer<'static>) -> anyhow::Result<()> {
        let leaf = self.sign(&Spec { subject: Subject::Fleet, addresses: Vec::new() }, BACKDATE)?.chain.swap_remove(0);
        Trust::new(vec![own.clone()])?.verify_server(&leaf, &[]).map_err(|distrust| {
            anyhow!(
                "a certificate signed as {} does not verify ({distrust}). A CA whose name repeats an attribute, \
                 such as DC, cannot sign here: use an intermediate with a plain name, or issuer.kind csr",
                self.summary
            )
        })
    }

    /// Makes a key, and signs a certificate for it.
    pub fn sign(&self, spec: &Spec, lifetime: Duration) -> anyhow::Result<Issued> {
        let now = SystemTime::now();
        ensure!(
            now < self.summary.not_after,
            "the CA expired at {}; replace issuer.certFile",
            timestamp(self.summary.not_after)
        );
        let mut serial = [0; 16];
        aws_lc_rs::rand::fill(&mut serial).map_err(|_| anyhow!("no randomness"))?;
        let mut params = spec.params()?;
        params.serial_number = Some(rcgen::SerialNumber::from_slice(&serial));
        params.not_before = (now - BACKDATE).into();
        params.not_after = (now + lifetime).min(self.summary.not_after).into();
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = crate::tls::new_key()?;
        let mut chain = vec![params.signed_by(&key, &self.signer)?.into()];
        chain.extend_from_slice(&self.intermediates);
        Ok(Issued { chain, key: key.into(), epoch: Some(self.epoch.clone()) })
    }

    /// Returns an issuer that signs with whichever CA `live` holds.
    pub fn issuer(live: Arc<Live<Self>>, lifetime: Duration) -> Arc<dyn Issuer> {
        Arc::new(CaIssuer { live, lifetime })
    }
}

fn check_fit_to_sign(der: &[u8], summary: &Summary) -> anyhow::Result<()> {
    let (_, certificate) = parse_x509_certificate(der)?;
    let may_sign = certificate.key_usage()?.is_none_or(|usage| usage.value.key_cert_sign());
    let is_ca = certificate.is_ca() || certificate.version() == X509Version::V1;
    ensure!(is_ca && may_sign, "{summary} is not a CA; give the CA that the API server trusts for kubelets");
    let now = SystemTime::now();
    ensure!(now < summary.not_after, "the CA {summary} has expired; give the current one");
    ensure!(
        now + BACKDATE > summary.not_before,
        "the CA {summary} is not valid until {}; check the clock",
        timestamp(summary.not_before)
    );
    Ok(())
}

struct CaIssuer {
    live: Arc<Live<Authority>>,
    lifetime: Duration,
}

impl Issuer for CaIssuer {
    fn issue<'a>(&'a self, spec: &'a Spec) -> BoxFuture<'a, anyhow::Result<Issued>> {
        async { self.live.get().context("no CA is loaded")?.sign(spec, self.lifetime) }.boxed()
    }

    fn epoch(&self) -> Option<Epoch> {
        self.live.get().map(|authority| authority.epoch.clone())
    }
}
