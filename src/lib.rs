//! A TLS gateway that makes KubeEdge nodes behave like any other kubelet.
//!
//! The product is the `edgegate` command. This library exists for it, and has no other API.
//! `docs/architecture.md` describes the design.
//!
//! A module imports only those below it in this list, and `tests/gateway/layout.rs` enforces that.
//!
//! - `cli`: One file for each command.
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
//! - `publish`: Writes Nodes' kubelet ports, annotations and conditions, and Events.
//! - `tunnel`: Edges' sessions and streams, flow control and the spool, waiting for a redial, and handing tunnels over.
//! - `pki`: Loads CAs, and chooses, issues, approves, caches and stores certificates.
//! - `auth`: Token and access reviews, the permit that a stream needs, and which addresses are the cloud's.
//! - `watches`: The watches that fill `nodes` and `pods`, and that find the gateways.
//! - `pods`: The table of watched pods, and look-ups of single ones.
//! - `nodes`: The node directory, and which names a node may have.
//! - `kube`: The Kubernetes client, with its calls, retries, watches and Events.
//! - `net`: Listening sockets, and the limits on connections.
//! - `telemetry`: The log, the audit log and metrics.
//! - `config`: Reads and validates the settings file.
//! - `wire`: Parsers and encoders for tunnel messages, WebSocket, SPDY, port-forward, HTTP answers, PROXY headers, PEM
//!   and names, and the `diagnosis` line in which a gateway reports a fault.
//!
//! There is one tokio runtime, with a task for each tunnel and for each caller's connection. Other threads write the
//! spool, the log and the audit log, so that a stuck disk stops no task.

// With the feature, the lint applies. Without it, what only `internals` exports is unreachable.
#![cfg_attr(not(feature = "internals"), allow(unreachable_pub))]

mod admin;
mod app;
mod auth;
mod cli;
mod config;
mod doctor;
mod exchange;
mod https;
mod kube;
mod kubelet;
mod net;
mod nodes;
mod pki;
mod pods;
mod publish;
mod reach;
mod relay;
mod sim;
mod takeover;
mod telemetry;
#[cfg(test)]
mod testing;
mod tunnel;
mod watches;
mod wire;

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
    pub use crate::pki::{
        Authority, CertificateCache, HTTP_1, Live, Serving, Spec, Store, Subject, Summary, certified_key, choose,
        provider, server_config,
    };
    pub use crate::sim::edge::Edge;
    pub use crate::sim::exec::{Exec, Outcome, Received, data_frame};
    pub use crate::sim::{Caller, Dial, Dialler, Identity, Page, Request, Setup, TestCa, runtime};
    pub use crate::telemetry::Metrics;
    pub use crate::wire::http::{BodyDecoder, Head};
    pub use crate::wire::port_forward::PortForward;
    pub use crate::wire::proxy::{Notice, ProxyHeader, RelayId};
    pub use crate::wire::spdy::FIN;
    pub use crate::wire::tunnel::{EdgePath, EdgeRequest};
    pub use crate::wire::{Address, Protocol, sha256, tunnel, websocket};
}
