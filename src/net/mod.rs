//! Sockets: listening, what a connection reveals before TLS, and the limits on connections.

mod batched;
mod copy;
mod destination;
mod limiter;
mod link_bytes;
mod listener;
mod pending;
mod probe;
mod recent;
mod refusal;
mod slots;

pub(crate) use batched::{BatchedSocket, UNSENT_LIMIT};
pub(crate) use copy::{copy, poll_piece};
pub(crate) use destination::{original_destination, peek_proxy_header, read_proxy_header};
pub(crate) use limiter::HandshakeLimiter;
pub(crate) use link_bytes::{LinkBytes, MEASURE_BUSY, MEASURE_IDLE};
pub use listener::raise_descriptor_limit;
pub(crate) use listener::{Listener, bound_kernel_buffers, detect_dead_peer, has_ipv6};
pub(crate) use pending::{PendingConnections, PendingSlot};
pub(crate) use probe::{answer_probes, ask_readiness};
pub(crate) use recent::Recent;
pub(crate) use refusal::{OPENING_SIZE, explain_refusal};
pub(crate) use slots::{Slot, Slots};
