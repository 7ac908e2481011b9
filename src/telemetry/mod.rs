//! Logs, metrics and the audit trail.

mod audit;
mod logging;
mod metrics;
mod output;

pub use audit::{AuditLog, AuditRecord, Decision, Ending};
pub use logging::{Throttle, end_logging, init_logging, printable, rounded, timestamp};
pub use metrics::{Held, Metrics};
