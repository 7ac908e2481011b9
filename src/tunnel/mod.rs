//! KubeEdge's stream tunnel, with the flow control that the protocol lacks.

mod admission;
pub mod frame;
mod inbox;
mod link;
pub mod message;
mod mux;
mod places;
mod registry;
mod server;
mod session;
mod socket;
mod spool;
mod stream;

pub use admission::{Rejection, TunnelTls, VerifiedEdge};
pub use message::EdgeRequest;
pub use places::{RequestKind, Share};
pub use registry::{Absence, Happening, Registry, TunnelEvent};
pub use server::{CONNECT_PATH, NAME_HEADER, TunnelServer};
pub use session::{Context, OpenError, Purpose, Session};
pub use spool::SpoolSpace;
pub use stream::Stream;
