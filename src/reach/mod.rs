//! Reach: requests and connections to a node's other ports, and to the ports of its pods.
//!
//! A node port uses a tunnel stream that names the node's own address. The edge always writes an HTTP request
//! first, so only GET and HEAD fit. A pod port uses edged's port-forward, which carries any bytes.
//!
//! `addresses`, `links` and `hop` are the relay's half: which connections to capture, and how each gets to a
//! gateway. The other files are the gateway's half.

mod addresses;
mod hop;
mod links;
mod node_port;
mod pod_pipe;
mod pod_pump;
mod policy;
mod relayed;
mod request;
mod service;

pub(crate) use addresses::{ReachAddresses, ReachPolicy};
pub(crate) use hop::{Turn, carry_to_gateway};
pub(crate) use relayed::Connection;
pub(crate) use request::Request;
pub(crate) use service::Reach;
