//! What all of a server's connections share.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::auth::Gatekeeper;
use crate::config::Limits;
use crate::pki::CallerTrust;
use crate::telemetry::{AuditLog, Metrics};

pub(crate) struct Context {
    pub auth: Auth,
    pub limits: Limits,
    pub telemetry: Telemetry,
    pub shutdown: Shutdown,
    /// One permit for each authenticated connection.
    pub connections: Arc<Semaphore>,
}

pub(crate) struct Auth {
    /// Verifies client certificates.
    pub trust: CallerTrust,
    /// Verifies tokens, and decides what a caller may do.
    pub gatekeeper: Gatekeeper,
}

pub(crate) struct Telemetry {
    pub audit: AuditLog,
    pub metrics: Arc<Metrics>,
}

pub(crate) struct Shutdown {
    /// The tasks that a drain waits for.
    pub tasks: TaskTracker,
    /// Once this is cancelled, connections close after their open requests.
    pub draining: CancellationToken,
}
