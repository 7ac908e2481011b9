//! The tunnels that edges open to the gateway, and the streams inside them. KubeEdge's protocol has
//! no flow control, so this module adds it.

mod absence;
mod admission;
mod backlog;
mod breaks;
mod contest;
mod delivery;
mod departures;
mod end;
mod greeting;
mod handover;
mod inbox;
mod link;
mod liveness;
mod meter;
mod mux;
mod quota;
mod registry;
mod relays;
mod router;
mod server;
mod session;
mod spool;
mod stream;
mod waiters;

pub(crate) use absence::{Absence, NEVER_DIALLED};
pub(crate) use admission::{Rejection, TunnelTls, VerifiedEdge};
pub(crate) use backlog::Backlog;
pub(crate) use departures::Departures;
pub(crate) use end::{Cut, TunnelEnd};
pub(crate) use inbox::Flow;
pub(crate) use quota::{RequestKind, Share};
pub(crate) use registry::{Registry, TunnelChange, TunnelEvent};
pub(crate) use relays::Relays;
pub(crate) use router::{Phase, Reception, Router};
pub(crate) use server::TunnelServer;
pub(crate) use session::{Context, OpenError, Purpose, Session, Span, TunnelHold};
pub(crate) use spool::SpoolSpace;
pub(crate) use stream::{Sender, Stream};
