//! Certificates: loading, trusting, choosing, issuing and caching.

mod approval;
mod approver;
mod authority;
mod cache;
mod choice;
mod cloud_nodes;
mod csr;
mod discovery;
mod issuer;
mod live;
mod secrets;
mod spec;
mod store;
mod summary;
mod tls;
mod trust;

pub(crate) use approval::{ApprovalPolicy, SigningRequest, USAGES, Verdict};
pub(crate) use approver::{approve_forever, condition};
pub use authority::Authority;
pub use cache::CertificateCache;
pub(crate) use cache::{Progress, Unavailable};
pub use choice::choose;
pub(crate) use choice::{Choice, OUTSIDER_NAMES, STAND_IN_NAMES};
pub(crate) use cloud_nodes::CloudNodes;
pub(crate) use csr::{CsrIssuer, MANAGED_BY};
pub(crate) use discovery::{follow_client_ca, follow_cloudcore_certificate, follow_root_ca, follow_tunnel_ca};
pub use issuer::Serving;
pub(crate) use issuer::{Epoch, Issued, Issuer};
pub(crate) use live::FileWatch;
pub use live::Live;
pub(crate) use secrets::SecretStore;
pub use spec::{Spec, Subject};
pub(crate) use store::Folder;
pub use store::Store;
pub use summary::Summary;
pub use tls::{HTTP_1, certified_key, provider, server_config};
pub(crate) use tls::{HTTP_2, inspecting_client, self_signed, serving_pair};
pub(crate) use trust::{CallerTrust, Distrust, Trust};

/// Makes a P-256 key. rcgen's own default is P-384, which makes every handshake several times slower.
pub(crate) fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
