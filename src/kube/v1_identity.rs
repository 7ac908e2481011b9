//! Presenting an X.509 v1 client certificate, as MicroK8s puts in its kubeconfigs.
//!
//! kube builds its TLS settings from the process's default provider. rustls then compares the key
//! with the certificate, and fails to parse a v1 one. It skips that step for a key that does not
//! tell its public half, and the API server still checks the signature.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, KeyProvider};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{Error, SignatureAlgorithm, SignatureScheme};

/// Affects only the Kubernetes client, since all our own settings name their provider.
pub(super) fn accept_version_1_identities() {
    CryptoProvider { key_provider: &OpaqueKeys, ..rustls::crypto::aws_lc_rs::default_provider() }
        .install_default()
        .ok();
}

#[derive(Debug)]
struct OpaqueKeys;

impl KeyProvider for OpaqueKeys {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        Ok(Arc::new(OpaqueKey(rustls::crypto::aws_lc_rs::default_provider().key_provider.load_private_key(key)?)))
    }
}

#[derive(Debug)]
struct OpaqueKey(Arc<dyn SigningKey>);

impl SigningKey for OpaqueKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
