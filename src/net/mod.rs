//! Sockets: listening, what a connection reveals before TLS, and one-off requests.

mod destination;
mod fetch;
mod limiter;
mod listener;
mod pending;
mod probe;
mod refusal;

pub(crate) use destination::{original_destination, read_origin};
pub(crate) use fetch::{fetch, read_text};
pub(crate) use limiter::HandshakeLimiter;
pub use listener::raise_descriptor_limit;
pub(crate) use listener::{Listener, bound_kernel_buffers, detect_dead_peer, is_local_address};
pub(crate) use pending::{PendingConnections, PendingSlot};
pub(crate) use probe::{answer_probes, ask_readiness};
pub(crate) use refusal::{OPENING_SIZE, explain_refusal};
