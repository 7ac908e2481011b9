//! Accepting an API server whose own certificate is the kubeconfig's `certificate-authority`, as kubectl does.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::parse_x509_certificate;

#[derive(Debug)]
pub(super) struct AcceptsPinned {
    given: Vec<Vec<u8>>,
    by_chain: Arc<WebPkiServerVerifier>,
}

impl AcceptsPinned {
    pub(super) fn new(given: &[Vec<u8>]) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(given.iter().map(|der| der[..].into()));
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        Ok(Self {
            given: given.to_vec(),
            by_chain: WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?,
        })
    }
}

impl ServerCertVerifier for AcceptsPinned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.given.iter().any(|given| given[..] == leaf[..]) {
            return self.by_chain.verify_server_cert(leaf, intermediates, name, ocsp, now);
        }
        let (_, parsed) = parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
        let validity = parsed.validity();
        let now = now.as_secs().cast_signed();
        if now < validity.not_before.timestamp() {
            return Err(CertificateError::NotValidYet.into());
        }
        if now > validity.not_after.timestamp() {
            return Err(CertificateError::Expired.into());
        }
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_chain.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_chain.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.by_chain.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;
    use crate::sim::TestCa;

    #[test]
    fn a_pinned_certificate_counts_for_its_own_names_and_dates_alone() {
        let ca = TestCa::new("unknown").unwrap();
        let [pinned, sibling] = [(); 2].map(|()| ca.server("api", &["api"]).unwrap().parse().unwrap().0.remove(0));
        let verifier = AcceptsPinned::new(&[pinned.to_vec()]).unwrap();
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap();
        for (leaf, name, time, is_accepted) in [
            (&pinned, "api", now, true),
            (&pinned, "other", now, false),
            (&pinned, "api", now + Duration::from_hours(24 * 365 * 4000), false),
            (&sibling, "api", now, false),
        ] {
            let verdict = verifier.verify_server_cert(
                leaf,
                &[],
                &name.try_into().unwrap(),
                &[],
                UnixTime::since_unix_epoch(time),
            );
            assert_eq!(verdict.is_ok(), is_accepted, "{name} {verdict:?}");
        }
    }
}
