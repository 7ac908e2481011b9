//! Logs, metrics and the audit trail.

mod audit;
mod logging;
mod metrics;
mod output;
mod record;
mod summary;

pub(crate) use audit::AuditLog;
pub(crate) use logging::{Throttle, end_logging, init_logging, printable, rounded, say, timestamp, warn_throttled};
pub use metrics::Metrics;
pub(crate) use metrics::{Held, register};
pub(crate) use record::{Asked, AuditRecord, Decision, Ending, Traffic};
