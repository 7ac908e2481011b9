//! Accounts for one request when it ends, however it ends.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use http::Response;

use super::route::{PodAction, Route};
use super::{Body, Caller, Refusal};
use crate::telemetry::{AuditRecord, Ending, timestamp};

pub struct Tally {
    pub record: AuditRecord,
    pub caller: Arc<Caller>,
    started: Instant,
}

impl Tally {
    pub fn new(caller: Arc<Caller>, route: &'static str) -> Self {
        let record = AuditRecord {
            peer: Some(caller.peer),
            claimed_source: caller.claimed_source,
            protocol: Some(caller.protocol),
            route,
            ..AuditRecord::default()
        };
        Self { record, caller, started: Instant::now() }
    }

    pub fn describe(&mut self, route: &Route, query: &str) {
        self.record.route = route.label();
        let Route::Pod(action, pod) = route else { return };
        self.record.namespace = Some(pod.namespace.clone());
        self.record.pod = Some(pod.name.clone());
        self.record.container.clone_from(&pod.container);
        if *action == PodAction::Exec && self.caller.server.audit.exec_arguments {
            let arguments = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "command");
            self.record.command = Some(arguments.map(|(_, argument)| argument.into_owned()).collect());
        }
    }

    /// Leaves a trace that outlives a crash.
    pub fn record_start(&mut self) {
        self.record.id = Some(format!("{:016x}", fastrand::u64(..)));
        (self.record.time, self.record.ending) = (timestamp(SystemTime::now()), Ending::Open);
        self.caller.server.audit.write_start(&self.record);
        self.record.ending = Ending::default();
    }

    pub fn refuse(mut self, refusal: Refusal, route: Option<&Route>, is_upgrade: bool) -> Response<Body> {
        self.end(refusal.ending(), Some(refusal.message.clone()));
        let response = refusal.into_response(route, is_upgrade);
        self.record.status = Some(response.status().as_u16());
        response
    }

    pub fn end(&mut self, ending: Ending, reason: Option<String>) {
        (self.record.ending, self.record.reason) = (ending, reason);
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let (record, server) = (&mut self.record, &self.caller.server);
        record.time = timestamp(SystemTime::now());
        record.duration_ms = self.started.elapsed().as_millis();
        server.metrics.requests.get_or_create(&[("route", record.route), ("ending", record.ending.as_str())]).inc();
        for (direction, bytes) in [("to_edge", record.bytes_to_edge), ("to_caller", record.bytes_to_caller)] {
            server.metrics.stream_bytes.get_or_create(&[("direction", direction)]).inc_by(bytes);
        }
        server.audit.write(record);
    }
}
