//! rustls configuration.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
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

use super::trust::version_1;
use super::{CallerTrust, Distrust, Summary};

pub fn provider() -> &'static Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    &PROVIDER
}

fn algorithms() -> &'static WebPkiSupportedAlgorithms {
    &provider().signature_verification_algorithms
}

pub fn server_config(key: Arc<CertifiedKey>, clients: Arc<ClientCheck>) -> Result<Arc<ServerConfig>, Error> {
    let mut config = ServerConfig::builder_with_provider(provider().clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    // A resumed session would restore the client's chain without checking it again.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

pub fn certified_key(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> anyhow::Result<CertifiedKey> {
    CertifiedKey::from_der(chain, key, provider()).map_err(|error| match error {
        Error::InconsistentKeys(_) => anyhow!("the key does not belong to the certificate; give the matching pair"),
        error => anyhow!("{error}; give an X.509 v3 certificate with an RSA, ECDSA or Ed25519 key"),
    })
}

pub fn serving_pair([certificate, key]: &[Vec<u8>; 2]) -> anyhow::Result<CertifiedKey> {
    certified_key(
        super::certificates(certificate).context("the certificate file")?,
        super::private_key(key).context("the key file")?,
    )
}

pub fn self_signed(name: &str) -> anyhow::Result<CertifiedKey> {
    let key = super::new_key()?;
    certified_key(vec![rcgen::CertificateParams::new([name.to_owned()])?.self_signed(&key)?.into()], key.into())
}

/// Asks for a client certificate, and checks that the client holds its key.
#[derive(Debug)]
pub struct ClientCheck {
    trust: Option<CallerTrust>,
    rejection: Mutex<Option<String>>,
}

impl ClientCheck {
    /// For one caller's handshake, which fails on a chain that `trust` rejects.
    pub fn against(trust: CallerTrust) -> Arc<Self> {
        Arc::new(Self { trust: Some(trust), rejection: Mutex::default() })
    }

    /// Accepts any chain. The owner must verify it before it acts on the connection.
    pub fn deferred() -> Arc<Self> {
        Arc::new(Self { trust: None, rejection: Mutex::default() })
    }

    /// Which certificate was rejected, and why.
    pub fn rejection(&self) -> Option<String> {
        self.rejection.lock().clone()
    }
}

impl ClientCertVerifier for ClientCheck {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    /// Given hints, a Go client withholds a certificate from another CA, and the log could not name it.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Some(Err(distrust)) = self.trust.as_ref().map(|trust| trust.verify(leaf, intermediates)) else {
            return Ok(ClientCertVerified::assertion());
        };
        *self.rejection.lock() =
            Some(format!("the client certificate {} is rejected: {distrust}", Summary::describe(leaf)));
        Err(Error::InvalidCertificate(match distrust {
            Distrust::Expired => CertificateError::Expired,
            Distrust::NotValidYet => CertificateError::NotValidYet,
            Distrust::UnknownIssuer | Distrust::SignedForEdges | Distrust::NoCaYet => CertificateError::UnknownIssuer,
            Distrust::Unusable(_) => CertificateError::InvalidPurpose,
        }))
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

/// A client that takes any server certificate: to look at it, or to behave as edgecore does.
pub fn inspecting_client() -> Result<ConfigBuilder<ClientConfig, rustls::client::WantsClientCert>, Error> {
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
