//! TLS settings, keys, and what a certificate says.

mod config;
mod summary;

pub use config::{HTTP_1, certified_key, provider, server_config};
pub(crate) use config::{HTTP_2, inspecting_client, self_signed, serving_pair, version_1};
pub use summary::Summary;
pub(crate) use summary::common_names_and_organizations;

/// All that an outsider's certificate names. Go quotes these when it rejects one, and `doctor` looks for them.
pub(crate) const OUTSIDER_NAMES: [&str; 2] = ["outsider.edgegate.invalid", "0.0.0.0"];
/// All that the stand-in for a certificate that is not signed yet names, for the same reason.
pub(crate) const STAND_IN_NAMES: [&str; 2] = ["unsigned.edgegate.invalid", "0.0.0.1"];

/// Makes a P-256 key. rcgen's own default is P-384, which makes every handshake several times slower.
pub(crate) fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
