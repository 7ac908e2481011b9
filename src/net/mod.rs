//! Listening sockets, and what a connection reveals before TLS.

mod destination;
mod listener;
mod lobby;

pub use destination::{Origin, original_destination, proxy_header, read_origin};
pub use listener::{Listener, detect_dead_peer, is_local_address, raise_descriptor_limit};
pub use lobby::{Lobby, Seat};
