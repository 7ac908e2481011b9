//! The real binary against simulated edges, one scenario a test.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a test fails by panicking")]

mod admin;
mod callers;
mod certificates;
mod cluster;
mod commands;
mod crowding;
mod fairness;
mod fixture;
mod fleet;
mod flow;
mod http2;
mod layout;
mod lifecycle;
mod names;
mod outsiders;
mod pki;
mod reach;
mod redials;
mod replay;
mod replicas;
mod resumes;
mod rotation;
mod rules;
mod storage;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod tunnels;
