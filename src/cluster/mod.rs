//! What is read from and written to Kubernetes.

mod approver;
mod client;
mod cloudcore;
mod csr;
mod discovery;
mod events;
mod feed;
mod gateways;
mod holder;
mod kubeconfig;
mod pods;
mod publish;
mod record;
mod watch;

pub use approver::{approve_forever, condition, record_verdict};
pub use client::{ApiError, Cluster, call, call_retrying};
pub use cloudcore::{CLOUDCORE, CLOUDCORE_FILE, CloudcoreSettings, cloudcore_file, with_cloud_stream};
pub use csr::{CsrIssuer, MANAGED_BY, request_spec};
pub use discovery::{follow_client_ca, follow_cloudcore_certificate, follow_root_ca, follow_tunnel_ca};
pub use events::{record_warning, report_left_out_addresses, report_tunnel_events};
pub use feed::{EDGE_LABEL, edge_node, feed_directory};
pub use holder::{HOLDER_ANNOTATION, Holder};
pub use pods::Pods;
pub use publish::{NO_PORT, Publisher};
pub use record::{RECORD_NAME, TunnelPorts, parse_record};
pub use watch::{Update, follow, only};
