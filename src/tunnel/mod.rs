//! The tunnels that edges open to the gateway, and the streams inside them. KubeEdge's protocol has
//! no flow control, so this module adds it.

mod admission;
mod backlog;
mod delivery;
mod departures;
mod handover;
mod inbox;
mod link;
mod liveness;
mod meter;
mod mux;
mod quota;
mod redial;
mod registry;
mod relays;
mod server;
mod session;
mod spool;
mod stream;

pub(crate) use admission::{Rejection, TunnelTls, VerifiedEdge};
pub(crate) use backlog::Backlog;
pub(crate) use departures::Departures;
pub(crate) use inbox::{Cut, Flow};
pub(crate) use quota::{RequestKind, Share};
pub(crate) use redial::{Phase, Reception};
pub(crate) use registry::{Absence, CLONE_FIX, NEVER_DIALLED, Registry, Totals, TunnelChange, TunnelEvent};
pub(crate) use relays::Relays;
pub(crate) use server::TunnelServer;
pub(crate) use session::{Context, OpenError, Purpose, SHUTTING_DOWN, Session, Span, Visit, is_planned};
pub(crate) use spool::SpoolSpace;
pub(crate) use stream::{Sender, Stream};
