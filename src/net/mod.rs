//! Sockets: listening, what a connection reveals before TLS, and one-off requests.

mod destination;
mod fetch;
mod listener;
mod lobby;
mod pacer;
mod probe;

pub use destination::{Origin, original_destination, proxy_header, read_origin};
pub use fetch::{fetch, read_text};
pub use listener::{Listener, bound_kernel_buffers, detect_dead_peer, is_local_address, raise_descriptor_limit};
pub use lobby::{Lobby, Seat};
pub use pacer::Pacer;
pub use probe::{answer_probes, ask_readiness};
