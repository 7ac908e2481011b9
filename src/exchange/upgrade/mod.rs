//! Exec, attach and port-forward after the 101.
//!
//! The bytes are not merely copied. The gateway follows the frames of the upgraded protocol, to
//! pace the caller by injected pings, to answer the caller's pings itself, and to report a cut.

mod inlet;
mod outlet;
mod pump;
mod spdy;
mod splice;
mod websocket;

use bytes::BytesMut;
use http::{HeaderMap, StatusCode};
pub(crate) use outlet::Outlet;
pub(super) use pump::carry;
pub(crate) use pump::{KEEPALIVE_AFTER, PortGuard, Upgraded};
pub(crate) use splice::Retrying;
pub use splice::Splice;

use crate::https::failure_status;
use crate::wire::Protocol;
use crate::wire::spdy::{PIECE, SpdyError};
use crate::wire::websocket::FrameError;

/// What an upgraded stream carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cargo {
    /// Exec or attach, which ends in an outcome.
    Command,
    /// A caller's port-forward, whose frames are read for the ports that they ask for.
    ForwardedPorts,
    /// The gateway's own port-forward, for reach.
    KnownPort,
}

impl Protocol {
    /// Returns the framing of this protocol. `accepted` are the headers of edged's 101.
    pub fn dialect(self, accepted: &HeaderMap, cargo: Cargo) -> Box<dyn Dialect> {
        let header = match self {
            Self::Spdy => "x-stream-protocol-version",
            Self::WebSocket => "sec-websocket-protocol",
        };
        let version = accepted.get(header).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let outcome = (cargo == Cargo::Command).then(|| match version.split('.').next() {
            Some("" | "channel" | "base64" | "v2" | "v3") => OutcomeFormat::TextOnFailure,
            _ => OutcomeFormat::StatusAlways,
        });
        match self {
            Self::Spdy => Box::new(spdy::Spdy::new(outcome, cargo)),
            Self::WebSocket => Box::new(websocket::WebSocket::new(outcome, version)),
        }
    }
}

/// How the runtime reports a command's outcome, on a channel of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OutcomeFormat {
    TextOnFailure,
    /// From version 4. Clients still take a missing status for success.
    StatusAlways,
}

impl OutcomeFormat {
    fn failure(self, message: &str) -> String {
        match self {
            Self::TextOnFailure => message.into(),
            Self::StatusAlways => failure_status(message, StatusCode::BAD_GATEWAY),
        }
    }
}

/// Why a frame cannot be carried.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadFrame {
    #[error("bad WebSocket framing: {0}")]
    WebSocket(#[from] FrameError),
    #[error("bad SPDY framing: {0}")]
    Spdy(#[from] SpdyError),
}

/// What one step found at the front of the input.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    NeedMore,
    /// A frame, or a piece of one, moved to the output.
    Moved,
    /// A frame of the command's stdout moved to the output. Only SPDY tells these apart, which the API server speaks.
    Stdout(BytesMut),
    /// A ping or a pong, which goes no further. It holds the frame that answers it, if one is due.
    Ping(Option<BytesMut>),
    /// The edge's answer to the ping with this number.
    Acknowledged(u32),
    /// The caller opened a stream, and that moved to the output. It holds the frame that accepts it.
    Opened(BytesMut),
    /// The edge's own answer to an opened stream, which goes no further.
    Accepted,
    /// The edge ended the exchange although the outcome is due. Clients would take that for success, so it goes no
    /// further.
    EndedEarly,
    /// The caller opened a stream after the end. It holds the frame that says no.
    Refused(BytesMut),
}

/// The framing of one upgraded protocol.
pub trait Dialect: Send + Sync {
    fn step_from_caller(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Step, BadFrame>;
    fn step_from_edge(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Step, BadFrame>;

    /// Whether a frame of our own may go to the edge now.
    fn between_frames_to_edge(&self) -> bool;
    fn between_frames_to_caller(&self) -> bool;

    /// Only the low 30 bits of `number` come back.
    fn ping_edge(&self, number: u32, output: &mut BytesMut);
    /// Writes a frame that a live caller ignores. If the caller has gone, the write fails.
    fn probe_caller(&self, output: &mut BytesMut);

    fn progress(&self) -> Progress;
    /// Whether the edge has yet to accept a stream that the caller has opened.
    fn is_opening(&self) -> bool {
        false
    }
    /// Whether the caller's next frame waits for that.
    fn holds_input(&self) -> bool {
        false
    }

    /// The ports that the caller's frames have asked for since the last call.
    fn take_ports(&mut self) -> Vec<u16> {
        Vec::new()
    }

    /// The last frames for the caller: `failure` as the command's outcome, and a close.
    fn finish(&mut self, failure: Option<&str>, output: &mut BytesMut);
    /// Whether the edge still owes the frame that ends the protocol.
    fn awaits_close(&self) -> bool;
    /// Whether the caller has sent its last frame.
    fn caller_closed(&self) -> bool;
}

/// How far an upgraded exchange has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    /// An end without an outcome is a failure.
    OutcomeDue,
    /// Port-forward, or a protocol that is silent on success.
    #[default]
    NoOutcomeDue,
    OutcomeSeen,
}

impl Progress {
    fn at_start(outcome: Option<OutcomeFormat>) -> Self {
        if outcome == Some(OutcomeFormat::StatusAlways) { Self::OutcomeDue } else { Self::NoOutcomeDue }
    }
}
