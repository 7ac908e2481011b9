//! A TLS gateway that makes KubeEdge nodes behave like any other kubelet.
//!
//! The product is the `edgegate` command. This library exists for it, and has no other API.
//! `docs/architecture.md` describes the design.
//!
//! A module imports only those below it in this list, and `tests/gateway/layout.rs` enforces that.
//!
//! - `cli`: The commands with which people look at a fleet, one to a file.
//! - `daemon`: The commands that run in the cloud.
//! - `app`: Binds the ports, connects the parts, and drains them at shutdown.
//! - `takeover`: Asks the relays, runs the trials, and records the takeover from cloudStream.
//! - `doctor`: Gathers facts about a cluster, which the functions in `doctor/causes` turn into findings.
//! - `relay`: The relay's proxy and its heartbeats. `relay/capture` decides which packet rules a host needs, and
//!   `relay/firewall` writes them.
//! - `admin`: Health, metrics, and the lists of nodes and streams.
//! - `kubelet`: The kubelet API. It parses the route, finds the node, and forwards to edged.
//! - `reach`: Other ports of nodes and pods, with both the gateway's half and the relay's.
//! - `exchange`: What `kubelet` and `reach` share. It reads an edge's answer, and carries that or an upgraded stream to
//!   the caller.
//! - `sim`: The simulated edge and caller that the demo needs.
//! - `https`: The server behind `kubelet` and `admin`, with TLS, HTTP/1.1, HTTP/2, who is calling, refusals and each
//!   request's audit record.
//! - `publish`: Writes Nodes' kubelet ports, annotations and conditions, their breaks, and Events.
//! - `tunnel`: Edges' sessions and streams, flow control and the spool, waiting for a redial, and handing tunnels over.
//! - `pki`: Loads CAs, and chooses, issues, approves, caches and stores certificates.
//! - `auth`: Token and access reviews, the permit that a stream needs, and which addresses are the cloud's.
//! - `status`: What gateways report of their nodes, and how a person's command asks for it.
//! - `tls`: TLS settings, and what a certificate says.
//! - `watches`: The watches that fill `nodes` and `pods`, and that find the gateways.
//! - `pods`: The table of watched pods, and look-ups of single ones.
//! - `nodes`: The node directory, which names a node may have, and which gateway holds it.
//! - `kube`: The Kubernetes client, with its calls, retries, watches and Events.
//! - `net`: Listening sockets, and the limits on connections.
//! - `local`: This host's addresses, one-off requests, and running a program.
//! - `telemetry`: The log, the audit log and metrics.
//! - `config`: Reads and validates the settings file.
//! - `wire`: Parsers and encoders for tunnel messages, WebSocket, SPDY, port-forward, HTTP answers, PROXY headers, PEM
//!   and names, and the `diagnosis` line in which a gateway reports a fault.
//!
//! There is one tokio runtime, with a task for each tunnel and for each caller's connection. Other threads write the
//! spool, the log and the audit log, so that a stuck disk stops no task.

// With the feature, the lint applies. Without it, what only `internals` exports is unreachable.
#![cfg_attr(not(feature = "internals"), allow(unreachable_pub))]
// The shared modules also hold what only the Linux ones use.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports, unused_macros))]

mod cli;
mod config;
mod doctor;
mod kube;
mod local;
mod nodes;
mod pods;
mod status;
mod telemetry;
#[cfg(test)]
mod testing;
mod tls;
mod watches;
mod wire;

// This is the one boundary between platforms. What follows needs Linux, and the modules above import none of it.
#[cfg(target_os = "linux")]
mod admin;
#[cfg(target_os = "linux")]
mod app;
#[cfg(target_os = "linux")]
mod auth;
#[cfg(target_os = "linux")]
mod daemon;
#[cfg(not(target_os = "linux"))]
#[path = "daemon/absent.rs"]
mod daemon;
#[cfg(target_os = "linux")]
mod exchange;
#[cfg(target_os = "linux")]
mod https;
#[cfg(target_os = "linux")]
mod kubelet;
#[cfg(target_os = "linux")]
mod net;
#[cfg(target_os = "linux")]
mod pki;
#[cfg(target_os = "linux")]
mod publish;
#[cfg(target_os = "linux")]
mod reach;
#[cfg(target_os = "linux")]
mod relay;
#[cfg(target_os = "linux")]
mod sim;
#[cfg(target_os = "linux")]
mod takeover;
#[cfg(target_os = "linux")]
mod tunnel;

pub use cli::main;

/// For this repository's tests, benchmarks and fuzz targets. Any release may change it.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::config::Config;
    pub use crate::exchange::{Cargo, Splice};
    pub use crate::https::first_head::{FirstHead, LongQuery};
    pub use crate::kubelet::route::{OptionalRoutes, Route};
    pub use crate::net::raise_descriptor_limit;
    pub use crate::nodes::{Directory, NamePolicy, Node};
    pub use crate::pki::{Authority, CertificateCache, Live, Serving, Spec, Store, Subject, choose};
    pub use crate::sim::edge::Edge;
    pub use crate::sim::exec::{Exec, Outcome, Received, data_frame};
    pub use crate::sim::{Caller, Dial, Dialler, Identity, Page, Request, Setup, TestCa, runtime};
    pub use crate::telemetry::Metrics;
    pub use crate::tls::{HTTP_1, Summary, certified_key, provider, server_config};
    pub use crate::wire::http::{BodyDecoder, Head};
    pub use crate::wire::port_forward::PortForward;
    pub use crate::wire::proxy::{Notice, ProxyHeader, RelayId};
    pub use crate::wire::spdy::FIN;
    pub use crate::wire::tunnel::{EdgePath, EdgeRequest};
    pub use crate::wire::{Address, Protocol, sha256, tunnel, websocket};
}
