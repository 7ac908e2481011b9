//! What the gateway writes back to the cluster: each Node's kubelet port and holder, and Events.

mod decide;
mod events;
mod neighbours;
mod publisher;

pub(crate) use events::{TWO_MACHINES, report_left_out_addresses, report_tunnel_events};
pub(crate) use publisher::{NO_PORT, Publisher};
