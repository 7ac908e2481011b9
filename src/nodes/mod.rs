//! Edge nodes: the directory of their names and addresses, the watches that fill it, and what the
//! gateway writes back to the cluster.

mod changes;
mod directory;
mod events;
mod feed;
mod gateways;
mod holder;
mod index;
mod names;
mod node;
mod pod_table;
mod pods;
mod policy;
mod publish;
mod role;
mod search;
mod service_ports;
mod tunnel_ports;
mod tunnels;

pub(crate) use changes::{Changes, Subscription};
pub use directory::Directory;
pub(crate) use events::{report_left_out_addresses, report_tunnel_events};
pub(crate) use feed::{FeedObserver, edge_node, feed_directory};
pub(crate) use gateways::{GatewayPod, pods_behind};
pub(crate) use holder::{HOLDER_ANNOTATION, Holder};
pub(crate) use names::{Names, some_names};
pub use node::Node;
pub(crate) use node::{Listing, Owner};
pub(crate) use pod_table::{Pod, PodTable, REACH_LABEL};
pub(crate) use pods::Pods;
pub use policy::NamePolicy;
pub(crate) use policy::{LeftOut, SECOND_ADDRESS};
pub(crate) use publish::{NO_PORT, Publisher};
pub(crate) use role::{EDGE_LABEL, Role};
pub(crate) use search::{Candidates, Claim};
pub(crate) use service_ports::external_addresses;
pub(crate) use tunnel_ports::{RECORD_NAME, TunnelPorts, parse_record};
pub(crate) use tunnels::{TunnelChange, TunnelEvent, Tunnels};
