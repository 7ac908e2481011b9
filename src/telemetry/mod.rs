//! Logs, metrics and the audit trail.

mod audit;
mod logging;
mod metrics;
mod output;
mod summary;

pub(crate) use audit::{Asked, AuditLog, AuditRecord, Decision, Ending, Traffic};
pub(crate) use logging::{Throttle, end_logging, init_logging, printable, rounded, timestamp, warn_throttled};
pub use metrics::Metrics;
pub(crate) use metrics::{Held, register};
