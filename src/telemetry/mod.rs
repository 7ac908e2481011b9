//! Logs, metrics and the audit trail.

mod audit;
mod logging;
mod metrics;
mod output;

pub(crate) use audit::{AuditLog, AuditRecord, Decision, Ending};
pub(crate) use logging::{Throttle, end_logging, init_logging, printable, rounded, timestamp};
pub(crate) use metrics::{Held, Metrics};
