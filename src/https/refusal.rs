//! The gateway's own answers, above all its refusals.

use std::{fmt, io};

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use serde_json::json;

use crate::auth::{Access, ReviewFailed};
use crate::telemetry::{Ending, printable};
use crate::wire::diagnosis::Code;
use crate::wire::opening::Intermediary;

/// The body of any response.
pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

/// An error that a caller is told about. Its `Display` is the sentence that the caller reads.
///
/// Each step of a request has an enum of its own causes, and there is no other way to refuse.
pub(crate) trait Cause: fmt::Display {
    fn status(&self) -> StatusCode;

    /// Returns the code by which `doctor` knows this cause, if it does.
    fn code(&self) -> Option<Code> {
        None
    }

    /// Says whether the request has had no effect here, and another gateway may be able to serve it.
    fn is_for_another_gateway(&self) -> bool {
        false
    }
}

/// Why a caller is turned away, whatever the route.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Denial {
    #[error("there is no such route")]
    NoSuchRoute,
    /// With what was wrong with the credentials that it showed, if any.
    #[error("give a valid client certificate or bearer token{}", .0.as_ref().map(|why| format!("; {why}")).unwrap_or_default())]
    Unauthenticated(Option<String>),
    #[error("give a valid client certificate or bearer token; {0}")]
    BehindProxy(Intermediary),
    #[error("the token could not be checked; the gateway's log says why")]
    TokenUnchecked,
    /// The words are the same whether or not the node exists, so they reveal nothing.
    #[error("user \"{}\" may not {access} here", printable(.user))]
    Forbidden { user: String, access: Access },
    #[error("this user has its share of the gateway's connections (limits.connections)")]
    NoSlot,
    #[error(
        "the request's line and headers, which hold a command's arguments, are longer than {0} bytes \
         (limits.requestHeadSize). Pass long input on stdin"
    )]
    HeadTooLong(usize),
}

impl Cause for Denial {
    fn status(&self) -> StatusCode {
        match self {
            Self::NoSuchRoute => StatusCode::NOT_FOUND,
            Self::Unauthenticated(_) | Self::BehindProxy(_) => StatusCode::UNAUTHORIZED,
            Self::TokenUnchecked => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Forbidden { .. } => StatusCode::FORBIDDEN,
            Self::NoSlot => StatusCode::SERVICE_UNAVAILABLE,
            Self::HeadTooLong(_) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        }
    }

    fn code(&self) -> Option<Code> {
        match self {
            Self::Unauthenticated(_) => Some(Code::Unauthenticated),
            Self::BehindProxy(_) => Some(Code::CallerBehindProxy),
            Self::Forbidden { .. } => Some(Code::Forbidden),
            Self::NoSlot => Some(Code::LimitReached),
            Self::NoSuchRoute | Self::TokenUnchecked | Self::HeadTooLong(_) => None,
        }
    }
}

impl Cause for ReviewFailed {
    fn status(&self) -> StatusCode {
        match self {
            Self::Unanswered(_) | Self::LacksRights(_) => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Crowded(_) => StatusCode::TOO_MANY_REQUESTS,
        }
    }

    fn code(&self) -> Option<Code> {
        matches!(self, Self::LacksRights(_)).then_some(Code::MissingRights)
    }
}

/// Any `Cause`, as a status and a sentence.
#[derive(Debug)]
pub(crate) struct Refusal {
    status: StatusCode,
    message: String,
    code: Option<Code>,
    pub(super) is_for_another_gateway: bool,
}

impl<C: Cause> From<C> for Refusal {
    fn from(cause: C) -> Self {
        Self {
            status: cause.status(),
            message: cause.to_string(),
            code: cause.code(),
            is_for_another_gateway: cause.is_for_another_gateway(),
        }
    }
}

/// The form of refusal that the API server passes on to its user.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Text,
    /// Text, under a status whose body the API server does not hide from `kubectl logs`.
    TextForLogs,
    /// A `Status` object, for an upgrade.
    Status,
}

impl Refusal {
    pub(super) fn ending(&self) -> Ending {
        let reason = self.message.clone();
        if self.status.is_server_error() { Ending::Failed(reason) } else { Ending::Refused(reason) }
    }

    /// Builds the response, which also closes the connection.
    pub(crate) fn into_response(self, form: Form) -> Response<Body> {
        let status = match (form, self.status.as_u16()) {
            (Form::TextForLogs, 404) => StatusCode::BAD_REQUEST,
            (Form::TextForLogs, 429 | 503 | 504) => StatusCode::BAD_GATEWAY,
            _ => self.status,
        };
        let message = format!("edgegate: {}", self.message);
        let message = self.code.map(|code| code.mark(&message)).unwrap_or(message);
        let mut response = match form {
            Form::Status => reply(status, "application/json", failure_status(&message, status)),
            Form::Text | Form::TextForLogs => reply(status, "text/plain; charset=utf-8", message + "\n"),
        };
        // Otherwise bytes sent behind a refused upgrade would be read as a new request.
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// Returns a Kubernetes `Status` object.
pub(crate) fn failure_status(message: &str, code: StatusCode) -> String {
    json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code.as_u16() })
        .to_string()
}

/// Returns a body that is all there.
pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// Returns a response with a text of the gateway's own.
pub(crate) fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(whole(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
