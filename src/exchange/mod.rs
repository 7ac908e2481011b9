//! What the kubelet API and reach share: from a permit to a stream, and from the edge's answer to the caller's
//! response, upgrades included.

mod answer;
mod body;
mod headers;
mod log_text;
mod open;
mod upgrade;

pub(crate) use answer::{Answer, Rest};
pub(crate) use body::{EdgeBody, ReadError, Source, read_head};
pub(crate) use headers::{flag, headers_for_edge, parameter, passed_headers, query_for_edge, query_of};
pub(crate) use log_text::{LONGEST_STAMP, LogText};
pub(crate) use open::{NodeFault, open_stream};
pub use upgrade::{Cargo, Splice};
pub(crate) use upgrade::{KEEPALIVE_AFTER, Outlet, PortGuard, Retrying, Upgraded};
