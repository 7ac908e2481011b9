//! What is read from and written to Kubernetes.

mod approver;
mod client;
mod csr;
mod discovery;
mod events;
mod feed;
mod holder;
mod kubeconfig;
mod pods;
mod publish;
mod record;
mod watch;

pub use approver::{approve_forever, condition};
pub use client::{ApiError, Cluster, call};
pub use csr::{CsrIssuer, MANAGED_BY};
pub use discovery::{follow_client_ca, follow_cloudcore_certificate, follow_root_ca, follow_tunnel_ca};
pub use events::report_tunnel_events;
pub use feed::{EDGE_LABEL, edge_node, feed_directory};
pub use holder::{HOLDER_ANNOTATION, Holder};
pub use pods::Pods;
pub use publish::Publisher;
pub use record::{RECORD_NAME, TunnelPorts, parse_record};
