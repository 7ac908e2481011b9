//! What the gateway writes back to the cluster: each Node's kubelet port, holder and condition, its breaks, and Events.

mod breaks;
mod conditions;
mod endpoint;
mod erase;
mod events;
mod neighbours;
mod no_gateway;
mod outage;
mod publisher;
mod write;

pub(crate) use breaks::BreakStore;
pub(crate) use conditions::Conditions;
pub(crate) use erase::erase_from_nodes;
pub(crate) use events::{report_left_out_addresses, report_tunnel_events};
pub(crate) use no_gateway::watch_for_no_gateway;
pub(crate) use publisher::{NO_PORT, Publisher};
