//! What all of a server's connections share.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{OpenStreams, StandIn};
use crate::auth::{Gatekeeper, Insiders};
use crate::config::Limits;
use crate::net::Slots;
use crate::pki::CallerTrust;
use crate::telemetry::{AuditLog, Metrics};
use crate::tunnel::Departures;

/// What all of a server's connections share. Handlers see none of it, but only a `Caller`.
pub(crate) struct Context {
    /// Verifies client certificates.
    pub trust: CallerTrust,
    /// Verifies tokens, and decides what a caller may do.
    pub gatekeeper: Arc<Gatekeeper>,
    /// Decides who may be a relay, and who may see which nodes there are.
    pub insiders: Arc<Insiders>,
    pub stand_in: Arc<StandIn>,
    pub limits: Limits,
    pub audit: Arc<AuditLog>,
    pub streams: Arc<OpenStreams>,
    pub metrics: Arc<Metrics>,
    /// The tasks that a drain waits for.
    pub tasks: TaskTracker,
    /// Once this is cancelled, connections close after their open requests.
    pub draining: CancellationToken,
    /// Cancelled when the gateway starts to stop. From then on a connection carries one request, so that the relay
    /// chooses a gateway for each.
    pub leaving: CancellationToken,
    pub departures: Departures,
    /// A slot for each connection with an authorized request, held by that request's user.
    pub connections: Arc<Slots<String>>,
}
