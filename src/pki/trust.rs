//! Checking a client's certificate chain against a set of CAs.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{anyhow, ensure};
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::oid_registry::{OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA};
use x509_parser::prelude::{X509Certificate, parse_x509_certificate};

use super::Live;
use crate::telemetry::timestamp;
use crate::tls::{Summary, provider, version_1};
use crate::wire::sha256;

/// Why a certificate is not trusted. `Expired` and `NotValidYet` are said only of a certificate that a trusted CA
/// signed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Distrust {
    #[error("it has expired")]
    Expired,
    #[error("it is not valid yet; check both clocks")]
    NotValidYet,
    #[error("no trusted CA signed it")]
    UnknownIssuer,
    #[error("KubeEdge's CA signed it, and that CA signs any subject for any edge; give callers a CA of their own")]
    SignedForEdges,
    #[error("the CA is not loaded yet")]
    NoCaYet,
    #[error("it is not a usable client certificate ({0})")]
    Unusable(String),
}

/// A set of trusted CAs.
#[derive(Debug)]
pub(crate) struct Trust {
    roots: Vec<CertificateDer<'static>>,
    anchors: Vec<TrustAnchor<'static>>,
}

impl Trust {
    /// Reads the CAs from a PEM bundle.
    pub(crate) fn from_pem(bytes: &[u8]) -> anyhow::Result<Self> {
        Self::new(crate::wire::pem::certificates(bytes)?)
    }

    /// Trusts `roots`.
    pub(crate) fn new(mut roots: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
        let expiry = |root: &CertificateDer<'_>| Summary::of(root).map(|summary| summary.not_after);
        let last = roots.iter().filter_map(expiry).max().ok_or_else(|| anyhow!("it holds no X.509 certificate"))?;
        roots.retain(|root| expiry(root) > Some(SystemTime::now()));
        ensure!(!roots.is_empty(), "the CA expired at {}; give the current one", timestamp(last));
        let anchors = (roots.iter())
            .map(|root| match webpki::anchor_from_trusted_cert(root) {
                Ok(anchor) => Ok(anchor.to_owned()),
                Err(error) => Err(anyhow!("{} cannot serve as a CA ({error}); remove it", Summary::describe(root))),
            })
            .collect::<anyhow::Result<_>>()?;
        Ok(Self { roots, anchors })
    }

    /// Describes the CAs, for people.
    pub(crate) fn describe(&self) -> String {
        self.roots.iter().map(|root| Summary::describe(root)).collect::<Vec<_>>().join(", ")
    }

    /// Says whether the two sets share a CA.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let mut keys = self.anchors.iter().map(|anchor| &anchor.subject_public_key_info);
        keys.any(|key| other.anchors.iter().any(|anchor| anchor.subject_public_key_info == *key))
    }

    /// Says whether the CA with this digest is in the set.
    pub(crate) fn has_ca(&self, digest: &[u8; 32]) -> bool {
        self.anchors.iter().any(|anchor| digest_of(anchor) == *digest)
    }

    /// Returns the digest of the key of the CA that vouches for it.
    pub(crate) fn verify_client(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
    ) -> Result<[u8; 32], Distrust> {
        self.verify(leaf, intermediates, KeyUsage::client_auth())
    }

    /// Checks a server's chain, whatever names it has.
    pub(crate) fn verify_server(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
    ) -> Result<(), Distrust> {
        self.verify(leaf, intermediates, KeyUsage::server_auth()).map(drop)
    }

    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: KeyUsage,
    ) -> Result<[u8; 32], Distrust> {
        let algorithms = provider().signature_verification_algorithms.all;
        let verify_at = |time| {
            let leaf = EndEntityCert::try_from(leaf)?;
            leaf.verify_for_usage(algorithms, &self.anchors, intermediates, time, usage, None, None)
                .map(|path| digest_of(path.anchor()))
        };
        // webpki looks at the dates first, so anyone's certificate can fail on them.
        let if_ever_valid = |time, distrust| Err(verify_at(time).map_or(Distrust::UnknownIssuer, |_| distrust));
        match verify_at(UnixTime::now()) {
            Ok(ca) => Ok(ca),
            Err(webpki::Error::CertExpired { not_after, .. }) => if_ever_valid(not_after, Distrust::Expired),
            Err(webpki::Error::CertNotValidYet { not_before, .. }) => if_ever_valid(not_before, Distrust::NotValidYet),
            // A replaced CA often keeps its name, and then it is the signature that fails.
            Err(
                webpki::Error::UnknownIssuer
                | webpki::Error::InvalidSignatureForPublicKey
                | webpki::Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_),
            ) => Err(Distrust::UnknownIssuer),
            Err(error) => match version_1(leaf) {
                Some(leaf) => self.verify_version_1(&leaf),
                None => Err(Distrust::Unusable(error.to_string())),
            },
        }
    }

    /// MicroK8s gives its API server such a certificate. It has no extensions to check, so only
    /// a direct signature by an unconstrained root will do.
    fn verify_version_1(&self, leaf: &X509Certificate<'_>) -> Result<[u8; 32], Distrust> {
        if [OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(&leaf.signature_algorithm.algorithm) {
            return Err(Distrust::Unusable("it is signed with SHA-1".into()));
        }
        let signed_by = |(root, anchor): &(&CertificateDer<'_>, &TrustAnchor<'_>)| {
            parse_x509_certificate(root).is_ok_and(|(_, root)| {
                anchor.name_constraints.is_none()
                    && root.subject().as_raw() == leaf.issuer().as_raw()
                    && leaf.verify_signature(Some(root.public_key())).is_ok()
            })
        };
        let now = x509_parser::time::ASN1Time::now();
        let (_, anchor) = self.roots.iter().zip(&self.anchors).find(signed_by).ok_or(Distrust::UnknownIssuer)?;
        if now < leaf.validity().not_before {
            Err(Distrust::NotValidYet)
        } else if now > leaf.validity().not_after {
            Err(Distrust::Expired)
        } else {
            Ok(digest_of(anchor))
        }
    }
}

fn digest_of(anchor: &TrustAnchor<'_>) -> [u8; 32] {
    sha256(&anchor.subject_public_key_info)
}

/// Who may vouch for a caller: the client CA, and never KubeEdge's.
#[derive(Clone, Debug)]
pub(crate) struct CallerTrust {
    pub clients: Arc<Live<Trust>>,
    pub edges: Arc<Live<Trust>>,
}

impl CallerTrust {
    /// Checks a caller's chain.
    pub(crate) fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
    ) -> Result<(), Distrust> {
        self.clients.get().ok_or(Distrust::NoCaYet)?.verify_client(leaf, intermediates)?;
        match self.edges.get().ok_or(Distrust::NoCaYet)?.verify_client(leaf, intermediates).is_ok() {
            true => Err(Distrust::SignedForEdges),
            false => Ok(()),
        }
    }

    /// Moves whenever an earlier verdict may no longer hold.
    pub(crate) fn generation(&self) -> u64 {
        self.clients.generation() + self.edges.generation()
    }
}
