//! Every answer that the gateway gives in the edge's place.

use std::io;
use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use serde_json::json;

use super::route::{PodAction, Route, RouteError};
use crate::auth::{Access, ReviewFailed};
use crate::nodes::NodeName;
use crate::telemetry::{Ending, printable, rounded, timestamp};
use crate::tunnel::{Absence, OpenError};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// The same whether or not the node exists.
    pub fn forbidden(user: &str, access: Access) -> Self {
        Self::new(StatusCode::FORBIDDEN, format!("user \"{}\" may not {access} here", printable(user)))
    }

    pub fn offline(node: &NodeName, absence: &Absence) -> Self {
        let when =
            |time: &SystemTime| format!("{} ago, at {}", rounded(time.elapsed().unwrap_or_default()), timestamp(*time));
        let last_seen = match &absence.lost {
            Some((time, reason)) => format!("it was last seen {} ({reason})", when(time)),
            None => "none was seen since the gateway started".into(),
        };
        let next_step = match &absence.refused {
            Some((time, reason)) => format!("{}, {reason}", when(time)),
            None => "Check that the node is up, that modules.edgeStream.enable is true in its edgecore.yaml, \
                     that edgeStream.server reaches this gateway's tunnel port, and that the gateway's log does not \
                     show its address as an untrusted peer"
                .into(),
        };
        Self::new(StatusCode::BAD_GATEWAY, format!("node {node} has no tunnel: {last_seen}. {next_step}"))
    }

    pub fn from_edge(node: &NodeName, status: StatusCode, problem: impl std::fmt::Display) -> Self {
        Self::new(status, format!("node {node}: {problem}"))
    }

    pub fn cannot_open(node: &NodeName, error: &OpenError) -> Self {
        let status = match error {
            OpenError::TooManyStreams { .. } => StatusCode::TOO_MANY_REQUESTS,
            OpenError::TooLong(_) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            OpenError::Ended(_) => StatusCode::BAD_GATEWAY,
        };
        Self::from_edge(node, status, error)
    }

    pub fn ending(&self) -> Ending {
        if self.status.is_server_error() { Ending::Failed } else { Ending::Refused }
    }

    /// In the form whose text the API server passes on to the user.
    pub fn into_response(self, route: Option<&Route>, is_upgrade: bool) -> Response<Body> {
        let status = match (route, self.status.as_u16()) {
            // For logs it hides the body of these.
            (Some(Route::Pod(PodAction::Logs, _)), 404) => StatusCode::BAD_REQUEST,
            (Some(Route::Pod(PodAction::Logs, _)), 429 | 503 | 504) => StatusCode::BAD_GATEWAY,
            _ => self.status,
        };
        let message = format!("edgegate: {}", self.message);
        let mut response = match is_upgrade {
            true => reply(status, "application/json", failure_status(&message, status)),
            false => reply(status, "text/plain; charset=utf-8", message + "\n"),
        };
        // Bytes behind a refused upgrade are no request, and a refused caller keeps no connection.
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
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

impl From<ReviewFailed> for Refusal {
    fn from(error: ReviewFailed) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

/// A Kubernetes `Status` object.
pub(super) fn failure_status(message: &str, code: StatusCode) -> String {
    json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code.as_u16() })
        .to_string()
}

pub(super) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(whole(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
