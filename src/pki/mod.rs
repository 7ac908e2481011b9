//! Certificates: loading, trusting, choosing, issuing and caching.

mod approval;
mod authority;
mod cache;
mod choice;
mod issuer;
mod live;
mod own_identity;
mod pem;
mod spec;
mod store;
mod summary;
mod tls;
mod trust;

pub use approval::{ApprovalPolicy, SigningRequest, USAGES, Verdict};
pub use authority::Authority;
pub use cache::CertificateCache;
pub use choice::{Choice, choose};
pub use issuer::{Epoch, Issued, Issuer, Serving};
pub use live::{FileWatch, Live};
pub use own_identity::accept_version_1_identities;
pub use pem::{certificates, encode_certificates, private_key};
pub use spec::{Spec, Subject};
pub use store::Store;
pub use summary::Summary;
pub use tls::{HTTP_1, HTTP_2, certified_key, inspecting_client, provider, self_signed, server_config, serving_pair};
pub use trust::{CallerTrust, Distrust, Trust};

/// P-256, where rcgen's own default is P-384, which makes every handshake several times slower.
pub fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref());
    hash
}

/// 128 bits of SHA-256 in hexadecimal: a name for any bytes that suits files and API objects.
pub fn short_digest(bytes: &[u8]) -> String {
    let head = sha256(bytes).into_iter().take(16).fold(0u128, |head, byte| head << 8 | u128::from(byte));
    format!("{head:032x}")
}
