//! Logs, metrics and the audit trail.

mod audit;
mod logging;
mod metrics;

pub use audit::{AuditLog, AuditRecord, Decision, Ending};
pub use logging::{Throttle, init_logging, printable, rounded, timestamp};
pub use metrics::{Held, Metrics};
