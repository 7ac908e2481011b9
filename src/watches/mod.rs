//! The watches that fill the node directory and the table of pods, and that find the gateways.

mod feed;
mod gateways;
mod node;
mod pods;
mod relays;
pub(crate) mod takeover;
mod tunnel_ports;

pub(crate) use feed::{FeedObserver, feed_directory};
pub(crate) use gateways::pods_behind;
pub(crate) use node::{edge_node, reported_addresses, role_of};
pub(crate) use pods::{feed_all_pods, feed_labelled_pods};
pub(crate) use relays::Relays;
pub(crate) use tunnel_ports::{RECORD_NAME, TunnelPorts, parse_record};
