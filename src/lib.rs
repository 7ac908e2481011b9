//! A TLS gateway that makes KubeEdge nodes behave like any other kubelet.
//!
//! The product is the `edgegate` command. This library exists for it, and has no other API.

#![forbid(unsafe_code)]
#![cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports))]

mod admin;
mod app;
mod auth;
mod cli;
mod cluster;
mod config;
mod doctor;
mod install;
mod kubelet;
mod net;
mod nodes;
mod pki;
mod relay;
mod sim;
mod telemetry;
#[cfg(test)]
mod testing;
mod tunnel;

pub use cli::main;

/// For this repository's tests, benchmarks and fuzz targets. Any release may change it.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::config::Config;
    pub use crate::kubelet::response::{BodyDecoder, Head};
    pub use crate::kubelet::route::{OptionalRoutes, Route};
    pub use crate::kubelet::upgrade::{Protocol, Splice};
    pub use crate::net::{proxy_header, raise_descriptor_limit};
    pub use crate::nodes::{Directory, NamePolicy, Node};
    pub use crate::pki::{
        HTTP_1, Serving, Spec, Subject, Summary, certified_key, choose, provider, server_config, sha256,
    };
    pub use crate::sim::*;
    pub use crate::tunnel::{EdgeRequest, frame, message};
}
