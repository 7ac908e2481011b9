//! One request's audit line and metrics. They are written on drop, so a cancelled request counts too.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use http::Response;

use super::{Body, Caller, Refusal};
use crate::telemetry::{AuditRecord, Ending, timestamp};

pub(crate) struct RequestAudit {
    pub record: AuditRecord,
    pub caller: Arc<Caller>,
    started: Instant,
}

impl RequestAudit {
    pub(crate) fn new(caller: Arc<Caller>, route: &'static str) -> Self {
        let record = AuditRecord {
            peer: Some(caller.peer),
            claimed_source: Some(caller.source).filter(|source| *source != caller.peer),
            protocol: Some(caller.protocol),
            route,
            ..AuditRecord::default()
        };
        Self { record, caller, started: Instant::now() }
    }

    /// For a request inside this one, by the same user and to the same port.
    pub(crate) fn another(&self, route: &'static str) -> Self {
        let mut inner = Self::new(self.caller.clone(), route);
        let AuditRecord { user, node, port, is_anonymous, .. } = &self.record;
        (inner.record.user, inner.record.node) = (user.clone(), node.clone());
        (inner.record.port, inner.record.is_anonymous) = (*port, *is_anonymous);
        inner
    }

    /// Records that the stream has started, so that a crash of the gateway hides no access.
    pub(crate) fn record_start(&mut self) {
        self.record.id = Some(format!("{:016x}", fastrand::u64(..)));
        (self.record.time, self.record.ending) = (timestamp(SystemTime::now()), Ending::Open);
        self.caller.context.telemetry.audit.write_start(&self.record);
        self.record.ending = Ending::default();
    }

    pub(crate) fn refuse(mut self, refusal: Refusal, is_upgrade: bool) -> Response<Body> {
        self.caller.slot.protect_for(Duration::ZERO);
        self.end(refusal.ending, Some(refusal.message.clone()));
        let response = refusal.into_response(is_upgrade);
        self.record.status = Some(response.status().as_u16());
        response
    }

    pub(crate) fn end(&mut self, ending: Ending, reason: Option<String>) {
        (self.record.ending, self.record.reason) = (ending, reason);
    }
}

impl Drop for RequestAudit {
    fn drop(&mut self) {
        let (record, context) = (&mut self.record, &self.caller.context);
        record.time = timestamp(SystemTime::now());
        record.duration_ms = self.started.elapsed().as_millis();
        context
            .telemetry
            .metrics
            .requests
            .get_or_create(&[("route", record.route), ("ending", record.ending.as_str())])
            .inc();
        for (direction, bytes) in [("to_edge", record.bytes_to_edge), ("to_caller", record.bytes_to_caller)] {
            context.telemetry.metrics.stream_bytes.get_or_create(&[("direction", direction)]).inc_by(bytes);
        }
        context.telemetry.audit.write(record);
    }
}
