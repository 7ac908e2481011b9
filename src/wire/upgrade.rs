//! The protocols that a request can switch to.

use http::HeaderValue;

/// What a relay switches to: the bytes of its caller's connection, as they are.
pub(crate) const RELAY_PROTOCOL: &str = "edgegate-relay/1";

/// SPDY or WebSocket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Spdy,
    WebSocket,
}

impl Protocol {
    /// Returns the protocol that an `Upgrade` header names.
    pub fn named(upgrade: &HeaderValue) -> Option<Self> {
        [Self::Spdy, Self::WebSocket]
            .into_iter()
            .find(|protocol| upgrade.as_bytes().eq_ignore_ascii_case(protocol.name().as_bytes()))
    }

    /// Returns the protocol's name in an `Upgrade` header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Spdy => "SPDY/3.1",
            Self::WebSocket => "websocket",
        }
    }
}
