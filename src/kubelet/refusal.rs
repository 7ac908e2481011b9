//! The refusals that concern a route or a node.

use std::time::SystemTime;

use http::StatusCode;

use super::route::RouteError;
use crate::https::Refusal;
use crate::telemetry::{rounded, timestamp};
use crate::tunnel::{Absence, OpenError};
use crate::wire::NodeName;

pub(super) fn offline(node: &NodeName, absence: &Absence) -> Refusal {
    let when =
        |time: &SystemTime| format!("{} ago, at {}", rounded(time.elapsed().unwrap_or_default()), timestamp(*time));
    let last_seen = match &absence.lost {
        Some((time, reason)) => format!("it was last seen {} ({reason})", when(time)),
        None => "none was seen since the gateway started".into(),
    };
    let next_step = match (&absence.refused, absence.intermediary) {
        (Some((time, reason)), _) => format!("{}, {reason}", when(time)),
        (None, Some(seen)) => {
            format!("If the node is up, its tunnel may be one that fails at the tunnel port, where {seen}")
        }
        (None, None) => "Check that the node is up, that modules.edgeStream.enable is true in its edgecore.yaml, \
                     that edgeStream.server reaches this gateway's tunnel port, and that the gateway's log does not \
                     show its address as an untrusted peer"
            .into(),
    };
    Refusal::new(StatusCode::BAD_GATEWAY, format!("node {node} has no tunnel: {last_seen}. {next_step}"))
}

pub(super) fn from_edge(node: &NodeName, status: StatusCode, problem: impl std::fmt::Display) -> Refusal {
    Refusal::new(status, format!("node {node}: {problem}"))
}

pub(super) fn cannot_open(node: &NodeName, error: &OpenError) -> Refusal {
    let status = match error {
        OpenError::TooManyStreams { .. } => StatusCode::TOO_MANY_REQUESTS,
        OpenError::TooLong(_) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        OpenError::Ended(_) => StatusCode::BAD_GATEWAY,
    };
    from_edge(node, status, error)
}

/// For logs, the API server hides the body of some statuses. This picks one whose body it shows.
pub(super) fn visible_for_logs(mut refusal: Refusal) -> Refusal {
    refusal.status = match refusal.status.as_u16() {
        404 => StatusCode::BAD_REQUEST,
        429 | 503 | 504 => StatusCode::BAD_GATEWAY,
        _ => refusal.status,
    };
    refusal
}

impl From<RouteError> for Refusal {
    fn from(error: RouteError) -> Self {
        let status = match error {
            RouteError::Unknown => StatusCode::NOT_FOUND,
            RouteError::Method => StatusCode::METHOD_NOT_ALLOWED,
            RouteError::Banned | RouteError::Disabled(_) => StatusCode::FORBIDDEN,
        };
        Self::new(status, error.to_string())
    }
}
