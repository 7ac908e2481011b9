//! The connection by which a relay knows that a gateway is alive.
//!
//! After the relay's PROXY header, each side sends `PADDING` bytes, so a path that loses large packets never carries
//! a beat. The gateway then sends one byte for each beat. The relay sends each `Line` as JSON.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// More than a jumbo frame.
pub(crate) const PADDING: usize = 16 << 10;
pub(crate) const BEAT_EVERY: Duration = Duration::from_secs(2);
pub(crate) const MAX_LINE: u64 = 256;

/// What a relay tells a gateway.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Line {
    Usage(Usage),
    /// The gateway has more than its share of this relay's tunnels, and should end this many idle ones.
    Shed(usize),
}

/// The bytes that one tunnel has put on its edge's link so far. Only the relay sees that link's packets.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Usage {
    /// The edge's end of the tunnel.
    pub peer: SocketAddr,
    pub to_edge: u64,
    pub from_edge: u64,
}
