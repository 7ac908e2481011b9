//! The gateway's own answers, above all its refusals.

use std::io;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use serde_json::json;

use crate::auth::{Access, ReviewFailed};
use crate::telemetry::{Ending, printable};

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Debug)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub message: String,
    pub(super) ending: Ending,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let ending = if status.is_server_error() { Ending::Failed } else { Ending::Refused };
        Self { status, message: message.into(), ending }
    }

    pub(crate) fn no_such_route() -> Self {
        Self::new(StatusCode::NOT_FOUND, "there is no such route")
    }

    /// The message is the same whether or not the node exists, so it reveals nothing.
    pub(crate) fn forbidden(user: &str, access: Access) -> Self {
        Self::new(StatusCode::FORBIDDEN, format!("user \"{}\" may not {access} here", printable(user)))
    }

    /// The API server shows the user a `Status` object for an upgrade, and plain text otherwise.
    pub(crate) fn into_response(self, is_upgrade: bool) -> Response<Body> {
        let status = self.status;
        let message = format!("edgegate: {}", self.message);
        let mut response = match is_upgrade {
            true => reply(status, "application/json", failure_status(&message, status)),
            false => reply(status, "text/plain; charset=utf-8", message + "\n"),
        };
        // Close the connection, so that bytes sent behind a refused upgrade are not read as a new request.
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl From<ReviewFailed> for Refusal {
    fn from(error: ReviewFailed) -> Self {
        let status = match error {
            ReviewFailed::Unanswered(_) => StatusCode::INTERNAL_SERVER_ERROR,
            ReviewFailed::Crowded(_) => StatusCode::TOO_MANY_REQUESTS,
        };
        Self::new(status, error.to_string())
    }
}

/// A Kubernetes `Status` object.
pub(crate) fn failure_status(message: &str, code: StatusCode) -> String {
    json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code.as_u16() })
        .to_string()
}

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub(crate) fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(whole(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
