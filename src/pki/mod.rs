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
mod trust;

pub(crate) use approval::{ApprovalPolicy, SigningRequest, USAGES, Verdict};
pub(crate) use approver::approve_forever;
pub use authority::Authority;
pub use cache::CertificateCache;
pub(crate) use cache::Unavailable;
pub(crate) use choice::Choice;
pub use choice::choose;
pub(crate) use cloud_nodes::CloudNodes;
pub(crate) use csr::CsrIssuer;
pub(crate) use discovery::{follow_client_ca, follow_cloudcore_certificate, follow_root_ca, follow_tunnel_ca};
pub use issuer::Serving;
pub(crate) use issuer::{Epoch, Issued, Issuer};
pub(crate) use live::FileWatch;
pub use live::Live;
pub(crate) use secrets::SecretStore;
pub use spec::{Spec, Subject};
pub(crate) use store::Folder;
pub use store::Store;
pub(crate) use trust::{CallerTrust, Distrust, Trust};
