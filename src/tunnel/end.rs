//! The ways in which a tunnel and a stream can end early.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::mux::NeverOpened;
use crate::auth::Revocation;
use crate::nodes::EDGE_LABEL;
use crate::wire::tunnel::MessageError;
use crate::wire::websocket::FrameError;

/// Why a tunnel ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum TunnelEnd {
    #[error("the gateway is shutting down")]
    GatewayStops,
    #[error("the relay that carries the tunnel is stopping")]
    RelayStops,
    #[error("the gateway has left its ports to cloudStream")]
    LeftToCloudStream,
    #[error("the edge connected again")]
    Replaced,
    #[error("the edge has connected to another gateway")]
    Moved,
    #[error("it was moved to a gateway with fewer tunnels")]
    Rebalanced,
    #[error("the CA that signed its certificate is no longer trusted")]
    CaRemoved,
    #[error("its Node was deleted")]
    NodeDeleted,
    #[error("its Node lacks the label {EDGE_LABEL}; put it back with `kubectl label node`")]
    LabelLost,
    #[error("the edge closed the connection")]
    Closed,
    #[error("the edge closed the tunnel: {0}")]
    ClosedWith(Arc<str>),
    #[error("the edge did not answer for {0:?}")]
    Silent(Duration),
    #[error("{0}")]
    Io(Arc<str>),
    #[error("the edge broke the protocol: {0}")]
    Breach(Arc<str>),
}

impl TunnelEnd {
    /// Says whether the tunnel was ended for a rollout or to even out the load, which is no fault of its link.
    pub(crate) fn is_planned(&self) -> bool {
        matches!(self, Self::GatewayStops | Self::RelayStops | Self::Rebalanced)
    }
}

impl From<io::Error> for TunnelEnd {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Closed,
            _ => Self::Io(error.to_string().into()),
        }
    }
}

impl From<FrameError> for TunnelEnd {
    fn from(error: FrameError) -> Self {
        Self::Breach(error.to_string().into())
    }
}

impl From<MessageError> for TunnelEnd {
    fn from(error: MessageError) -> Self {
        Self::Breach(error.to_string().into())
    }
}

impl From<NeverOpened> for TunnelEnd {
    fn from(error: NeverOpened) -> Self {
        Self::Breach(error.to_string().into())
    }
}

/// Why a stream ended before the edge ended it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Cut {
    #[error("the tunnel to the node ended: {0}")]
    TunnelEnded(TunnelEnd),
    #[error("the caller read too slowly, and its backlog passed {0}")]
    Overflow(&'static str),
    #[error("its stdin was not being read, and the node needed its place (limits.streamsPerNode)")]
    Displaced,
    #[error("{0}")]
    Revoked(Revocation),
    #[error(
        "the caller read slowly, and the gateway could not spool its backlog: {0}; check the disk of spoolDir and the limit on open files"
    )]
    Disk(Arc<str>),
}

impl From<io::Error> for Cut {
    fn from(error: io::Error) -> Self {
        Self::Disk(error.to_string().into())
    }
}
