//! Reach: requests and connections to a node's other ports, and to the ports of its pods.
//!
//! A node port uses a tunnel stream that names the node's own address. The edge always writes an HTTP request
//! first, so only GET and HEAD fit. A pod port uses edged's port-forward, which carries any bytes.

mod exchange;
mod node_port;
mod pod_pipe;
mod policy;
mod relayed;
mod request;
mod service;

pub(super) use relayed::Connection;
pub(super) use request::Request;
pub(crate) use service::Reach;
