//! What gateways report of their nodes, and how a person's command asks for it.

mod breaks;
mod client;
mod pods;
mod report;
mod service;

pub(crate) use breaks::{Break, BreakCause, History, News};
pub(crate) use client::{Answers, ask_local, ask_pods, may};
pub(crate) use pods::{COMPONENT, GATEWAY, SETTINGS_ANNOTATION, cloud_pods, container_status, is_running, other_nodes};
pub(crate) use report::{
    LeftOutName, NodeStatus, Progress, RulesStatus, Signing, Status, Totals, TunnelState, TunnelStatus,
};
pub(crate) use service::{
    OPERATOR, POD_HEADER, READER, TOKEN_AUDIENCE, TOKEN_HEADER, TOKEN_SECONDS, end_stream_through_service,
};
