//! Opening a stream, and the ways in which a node can fail to answer on it.

use http::StatusCode;

use super::ReadError;
use crate::auth::Permit;
use crate::https::Cause;
use crate::tunnel::{Cut, OpenError, Purpose, Router, Stream};
use crate::wire::NodeName;
use crate::wire::diagnosis::Code;
use crate::wire::tunnel::EdgeRequest;

/// Why a request got no answer from its node.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NodeFault {
    #[error("node {0} has no tunnel: {1}")]
    Offline(NodeName, OpenError),
    #[error("node {0}: {1}")]
    CannotOpen(NodeName, OpenError),
    #[error("node {0}: {1}")]
    Broken(NodeName, String),
    /// The tunnel ended under the request.
    #[error("node {0}: {1}")]
    Dropped(NodeName, Cut),
    #[error("node {0}: {1}")]
    Silent(NodeName, String),
}

impl NodeFault {
    /// Returns the fault for an error in reading an answer.
    pub(crate) fn of(node: &NodeName, problem: ReadError) -> Self {
        match problem {
            ReadError::Cut(cut @ Cut::TunnelEnded(_)) => Self::Dropped(node.clone(), cut),
            problem => Self::Broken(node.clone(), problem.to_string()),
        }
    }
}

impl Cause for NodeFault {
    fn status(&self) -> StatusCode {
        match self {
            Self::CannotOpen(_, OpenError::TooManyStreams { .. }) => StatusCode::TOO_MANY_REQUESTS,
            Self::CannotOpen(_, OpenError::TooLong(_)) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::Offline(..) | Self::CannotOpen(..) | Self::Broken(..) | Self::Dropped(..) => StatusCode::BAD_GATEWAY,
            Self::Silent(..) => StatusCode::GATEWAY_TIMEOUT,
        }
    }

    fn code(&self) -> Option<Code> {
        match self {
            Self::Offline(_, OpenError::Offline(why) | OpenError::HandedOver(why)) => Some(why.code),
            Self::CannotOpen(_, OpenError::Elsewhere(_)) => Some(Code::NoTunnel),
            Self::CannotOpen(_, OpenError::TooManyStreams { .. }) => Some(Code::LimitReached),
            _ => None,
        }
    }

    fn is_for_another_gateway(&self) -> bool {
        matches!(self, Self::Offline(_, OpenError::HandedOver(_)) | Self::CannotOpen(_, OpenError::Elsewhere(_)))
    }
}

/// Opens a stream to the permit's node, and sends it `request`.
pub(crate) fn open_stream(
    tunnels: &Router,
    permit: &Permit,
    request: &EdgeRequest,
    purpose: &Purpose,
) -> Result<Stream, NodeFault> {
    tunnels.open(permit, request, purpose).map_err(|error| match error {
        OpenError::Offline(_) | OpenError::HandedOver(_) => NodeFault::Offline(permit.node().clone(), error),
        error => NodeFault::CannotOpen(permit.node().clone(), error),
    })
}
