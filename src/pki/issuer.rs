//! What an issuer is, and what it returns.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures::future::BoxFuture;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::{Spec, Subject};
use crate::tls::Summary;

/// Something that makes signed serving certificates.
pub trait Issuer: Send + Sync {
    fn issue<'a>(&'a self, spec: &'a Spec) -> BoxFuture<'a, anyhow::Result<Issued>>;

    /// The CA now in force, if known. Certificates from another epoch are issued again.
    fn epoch(&self) -> Option<Epoch>;
}

/// A digest of a CA bundle.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Epoch(pub(super) Arc<str>);

impl Epoch {
    /// Returns the digest of `bundle`.
    pub fn of(bundle: &[CertificateDer<'_>]) -> Self {
        Self(crate::wire::short_digest(crate::wire::pem::encode_certificates(bundle).as_bytes()).into())
    }
}

/// A signed certificate with its key.
pub struct Issued {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
    pub epoch: Option<Epoch>,
}

/// A certificate that is ready for handshakes.
pub struct Serving {
    pub key: Arc<CertifiedKey>,
    pub not_after: SystemTime,
    pub(super) spec: Arc<Spec>,
    pub(super) epoch: Option<Epoch>,
    /// In whole milliseconds, as it is stored.
    pub(super) issued_at: SystemTime,
    pub(super) renew_at: SystemTime,
    /// rustls does not give the key back, and a store needs it.
    pub(super) key_der: Box<[u8]>,
}

impl Serving {
    /// Prepares a certificate for use. Renewal is due at two thirds of the time from `issued_at` to expiry, less a
    /// jitter.
    pub fn new(issued: Issued, issued_at: SystemTime) -> anyhow::Result<Self> {
        let issued_at = rounded_down(issued_at, 1);
        let summary = issued.chain.first().and_then(|leaf| Summary::of(leaf)).context("it is no X.509 certificate")?;
        let subject = (summary.common_name.as_deref().and_then(Subject::from_common_name))
            .with_context(|| format!("{summary} is no node's certificate"))?;
        let lifetime = summary.not_after.duration_since(issued_at).ok().with_context(|| {
            format!("{summary} had expired when it was issued; check the CA's expiry and both clocks")
        })?;
        let mut addresses = summary.addresses;
        addresses.sort();
        let renew_at = issued_at + lifetime.mul_f64(2.0 / 3.0 - fastrand::f64() / 15.0);
        // Renewals come in bunches, about hourly for a lifetime of 30 days, so that many share a write to the store.
        let bunch_millis = (lifetime.as_millis() / 1024).next_power_of_two();
        Ok(Self {
            key_der: issued.key.secret_der().into(),
            key: Arc::new(crate::tls::certified_key(issued.chain, issued.key)?),
            not_after: summary.not_after,
            spec: Arc::new(Spec { subject, addresses }),
            epoch: issued.epoch,
            issued_at,
            renew_at: rounded_down(renew_at, bunch_millis),
        })
    }

    /// Describes the certificate, for a log line.
    pub fn describe(&self) -> String {
        self.key.cert.first().map(|leaf| Summary::describe(leaf)).unwrap_or_default()
    }
}

fn rounded_down(time: SystemTime, step_millis: u128) -> SystemTime {
    let millis = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
    SystemTime::UNIX_EPOCH + Duration::from_millis((millis - millis % step_millis).try_into().unwrap_or(0))
}
