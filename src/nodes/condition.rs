//! The Node condition that says whether a node has a tunnel.

use std::time::SystemTime;

use derive_more::{Display, FromStr};

/// As with Kubernetes' own `NetworkUnavailable`, `True` means a problem.
pub(crate) const CONDITION_TYPE: &str = "EdgeTunnelUnavailable";
/// Release 0.2.0 wrote this one, with the same reasons. It is read, and removed with the next write.
pub(crate) const FORMER_CONDITION_TYPE: &str = "EdgeTunnel";

/// The condition's reason, from which its status follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, FromStr)]
pub enum Reason {
    Connected,
    Lost,
    Refused,
    NeverConnected,
    NoGateway,
}

impl Reason {
    /// Returns the condition's status.
    pub fn status(self) -> &'static str {
        match self {
            Self::Connected => "False",
            Self::Lost | Self::Refused | Self::NeverConnected => "True",
            Self::NoGateway => "Unknown",
        }
    }
}

/// The condition, as a Node has it or should have it. An edge can write its own Node, so no route or right rests on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TunnelCondition {
    pub reason: Reason,
    /// When the status last changed.
    pub since: SystemTime,
    pub message: Box<str>,
}

impl TunnelCondition {
    /// Makes the condition of a node that has had its tunnel since then.
    pub fn connected(since: SystemTime) -> Self {
        Self { reason: Reason::Connected, since, message: Box::default() }
    }

    /// Says whether the status is `True`.
    pub fn is_down(&self) -> bool {
        !matches!(self.reason, Reason::Connected | Reason::NoGateway)
    }
}
