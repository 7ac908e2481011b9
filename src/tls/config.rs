//! rustls configuration.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, anyhow};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use x509_parser::prelude::{X509Certificate, X509Version, parse_x509_certificate};

/// Returns the cryptography that all TLS here uses.
pub fn provider() -> &'static Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    &PROVIDER
}

/// Parses an X.509 version 1 certificate, which webpki refuses. `None` for any other.
pub(crate) fn version_1(der: &[u8]) -> Option<X509Certificate<'_>> {
    let (rest, certificate) = parse_x509_certificate(der).ok()?;
    let plain = rest.is_empty() && certificate.version() == X509Version::V1 && certificate.extensions().is_empty();
    plain.then_some(certificate)
}

fn algorithms() -> &'static WebPkiSupportedAlgorithms {
    &provider().signature_verification_algorithms
}

pub const HTTP_1: &[u8] = b"http/1.1";
pub(crate) const HTTP_2: &[u8] = b"h2";

/// Makes a server's configuration around one certificate. `protocols` are offered by ALPN, the preferred one first. The
/// handshake proves only that a client holds the key of the chain that it shows. Whether to trust that chain is decided
/// afterwards.
pub fn server_config(key: Arc<CertifiedKey>, protocols: &[&[u8]]) -> Result<Arc<ServerConfig>, Error> {
    let mut config = ServerConfig::builder_with_provider(provider().clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(KeyPossession))
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    // A resumed session would restore the client's chain without checking it again.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    Ok(Arc::new(config))
}

/// Pairs a chain with its key, and checks that they belong together.
pub fn certified_key(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> anyhow::Result<CertifiedKey> {
    CertifiedKey::from_der(chain, key, provider()).map_err(|error| match error {
        Error::InconsistentKeys(_) => anyhow!("the key does not belong to the certificate; give the matching pair"),
        error => anyhow!("{error}; give an X.509 v3 certificate with an RSA, ECDSA or Ed25519 key"),
    })
}

/// Reads a chain and its key from two PEM files.
pub(crate) fn serving_pair([certificate, key]: &[Vec<u8>; 2]) -> anyhow::Result<CertifiedKey> {
    certified_key(
        crate::wire::pem::certificates(certificate).context("the certificate file")?,
        crate::wire::pem::private_key(key).context("the key file")?,
    )
}

/// Makes a self-signed certificate for `names`.
pub(crate) fn self_signed(names: &[&str]) -> anyhow::Result<CertifiedKey> {
    let key = super::new_key()?;
    let names: Vec<_> = names.iter().copied().map(String::from).collect();
    certified_key(vec![rcgen::CertificateParams::new(names)?.self_signed(&key)?.into()], key.into())
}

/// Asks for a client certificate, and checks that the client holds its key.
#[derive(Debug)]
struct KeyPossession;

impl ClientCertVerifier for KeyPossession {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    /// Name no CA. A Go client would withhold a certificate from any other CA, and then our log could not
    /// describe it.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signature, algorithms()).or_else(|error| {
            let key = version_1_key(leaf).ok_or(error)?;
            let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
            let mut fitting = (algorithms().mapping.iter())
                .filter(|(scheme, _)| *scheme == signature.scheme)
                .flat_map(|(_, algorithms)| *algorithms);
            match fitting.any(|algorithm| key.verify_signature(*algorithm, message, signature.signature()).is_ok()) {
                true => Ok(HandshakeSignatureValid::assertion()),
                false => Err(CertificateError::BadSignature.into()),
            }
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, algorithms()).or_else(|error| {
            let key = version_1_key(leaf).ok_or(error)?;
            rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, algorithms())
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

/// rustls's own helpers refuse to take the key from an X.509 v1 certificate.
fn version_1_key(leaf: &[u8]) -> Option<SubjectPublicKeyInfoDer<'static>> {
    version_1(leaf).map(|leaf| leaf.public_key().raw.to_vec().into())
}

/// Returns a client that takes any server certificate: to look at it, or to behave as edgecore does.
pub(crate) fn inspecting_client() -> Result<ConfigBuilder<ClientConfig, rustls::client::WantsClientCert>, Error> {
    let builder = ClientConfig::builder_with_provider(provider().clone()).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer)))
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}
