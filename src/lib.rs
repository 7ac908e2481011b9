//! A TLS gateway that makes KubeEdge nodes behave like any other kubelet.
//!
//! The product is the `edgegate` command. This library exists for it, and has no other API.
//! `docs/architecture.md` says what each module does, and which may import which.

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
