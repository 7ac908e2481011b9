//! Throwaway CAs and the certificates they sign.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::tls::new_key;
use crate::wire::pem::{certificates, private_key};

const VALIDITY: Duration = Duration::from_hours(7 * 24);

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Identity {
    /// Reads `STEM.crt` and `STEM.key`.
    #[cfg(feature = "internals")]
    pub fn read(stem: &std::path::Path) -> std::io::Result<Self> {
        let read = |extension| std::fs::read_to_string(stem.with_extension(extension));
        Ok(Self { certificate: read("crt")?, key: read("key")? })
    }

    /// Returns the chain and the key as DER.
    pub fn parse(&self) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        Ok((certificates(self.certificate.as_bytes())?, private_key(self.key.as_bytes())?))
    }
}

/// A throwaway CA.
pub struct TestCa {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub identity: Identity,
}

impl TestCa {
    /// Makes a CA.
    pub fn new(name: &str) -> anyhow::Result<Self> {
        Self::with(name, |_| {})
    }

    /// Makes a CA whose parameters `alter` has changed.
    pub fn with(name: &str, alter: impl FnOnce(&mut CertificateParams)) -> anyhow::Result<Self> {
        let mut params = params(name, &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        alter(&mut params);
        let issuer = CertifiedIssuer::self_signed(params, new_key()?)?;
        Ok(Self { identity: Identity { certificate: issuer.pem(), key: issuer.key().serialize_pem() }, issuer })
    }

    /// Returns this CA as one that the gateway can sign with.
    #[cfg(feature = "internals")]
    pub fn authority(&self) -> anyhow::Result<crate::pki::Authority> {
        crate::pki::Authority::from_pem(&[self.identity.certificate.clone().into(), self.identity.key.clone().into()])
    }

    /// Signs a client certificate.
    pub fn client(&self, common_name: &str) -> anyhow::Result<Identity> {
        self.client_with(common_name, |_| {})
    }

    /// Signs a client certificate whose parameters `alter` has changed.
    pub fn client_with(
        &self,
        common_name: &str,
        alter: impl FnOnce(&mut CertificateParams),
    ) -> anyhow::Result<Identity> {
        let mut params = params(common_name, &[])?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        alter(&mut params);
        self.sign(&params)
    }

    /// Signs a serving certificate.
    pub fn server(&self, common_name: &str, addresses: &[&str]) -> anyhow::Result<Identity> {
        self.sign(&params(common_name, addresses)?)
    }

    fn sign(&self, params: &CertificateParams) -> anyhow::Result<Identity> {
        let key = new_key()?;
        Ok(Identity { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
    }
}

fn params(common_name: &str, addresses: &[&str]) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(addresses.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = (SystemTime::now() - VALIDITY).into();
    params.not_after = (SystemTime::now() + VALIDITY).into();
    Ok(params)
}
