//! The Kubernetes client: connecting, calling, watching and recording Events.

mod backoff;
mod call;
mod client;
mod cloudcore;
mod credentials;
mod error;
mod events;
mod flags;
mod kubeconfig;
mod objects;
mod pinning;
mod transport;
mod v1_identity;
mod watch;

pub(crate) use backoff::Backoff;
pub(crate) use call::{call, call_retrying, list_each};
pub(crate) use client::Cluster;
pub(crate) use cloudcore::{CLOUDCORE, CloudcoreSettings, StreamPorts};
pub(crate) use credentials::Credentials;
pub(crate) use error::ApiError;
pub(crate) use events::record_warning;
pub(crate) use flags::ClusterFlags;
pub(crate) use kubeconfig::proxy_for;
pub(crate) use objects::{MANAGED_BY, addresses_of, condition, has_ended, node_of, pod_ips};
pub(crate) use watch::{Update, follow, only};
