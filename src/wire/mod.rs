//! Parsers and encoders. Nothing here does any I/O, so all of it can be fuzzed and tested without a socket.

mod address;
pub(crate) mod diagnosis;
mod digest;
pub(crate) mod heartbeat;
mod holding;
pub(crate) mod http;
pub(crate) mod opening;
pub(crate) mod pem;
pub(crate) mod port_forward;
pub(crate) mod proxy;
pub(crate) mod spdy;
pub(crate) mod spdy_headers;
pub mod tunnel;
mod upgrade;
pub mod websocket;

pub use address::Address;
pub(crate) use address::NodeName;
pub use digest::sha256;
pub(crate) use digest::short_digest;
pub(crate) use holding::holding;
pub use upgrade::Protocol;
pub(crate) use upgrade::RELAY_PROTOCOL;
