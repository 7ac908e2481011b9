//! What the gateway writes back to the cluster: each Node's kubelet port, holder and condition, and Events.

mod conditions;
mod endpoint;
mod events;
mod neighbours;
mod no_gateway;
mod outage;
mod publisher;
mod write;

pub(crate) use conditions::Conditions;
pub(crate) use events::{TWO_MACHINES, report_left_out_addresses, report_tunnel_events};
pub(crate) use no_gateway::watch_for_no_gateway;
pub(crate) use publisher::{NO_PORT, Publisher};
