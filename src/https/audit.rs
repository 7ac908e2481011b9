//! One request's audit record, built from what each step returns.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use http::StatusCode;

use crate::auth::{Identity, Permit};
use crate::telemetry::{Asked, AuditLog, AuditRecord, Decision, Ending, Traffic, timestamp};
use crate::wire::NodeName;

/// The record of one request. It is written on drop, so a cancelled request counts too.
pub(crate) struct RequestAudit {
    record: AuditRecord,
    log: Arc<AuditLog>,
    started: Instant,
}

impl RequestAudit {
    pub(super) fn new(record: AuditRecord, log: Arc<AuditLog>) -> Self {
        Self { record, log, started: Instant::now() }
    }

    /// Starts the record of a request inside this one, by the same user and to the same port.
    pub(crate) fn inner(&self, route: &'static str) -> Self {
        let AuditRecord { peer, claimed_source, protocol, ref user, ref node, ref asked, .. } = self.record;
        let asked = Asked { route, ..asked.clone() };
        let known = AuditRecord { user: user.clone(), node: node.clone(), asked, ..AuditRecord::default() };
        Self::new(AuditRecord { peer, claimed_source, protocol, ..known }, self.log.clone())
    }

    /// Records who the caller is.
    pub(crate) fn authenticated(&mut self, identity: &Identity) {
        self.record.user = Some(identity.name.clone());
    }

    /// Records which node the request is for.
    pub(crate) fn located(&mut self, node: &NodeName) {
        self.record.node = Some(node.clone());
    }

    /// Records the request as allowed. The user and the node are the permit's, so the two cannot disagree.
    pub(crate) fn permitted(&mut self, permit: &Permit) {
        self.record.user = Some(permit.user().into());
        self.located(permit.node());
        self.record.decision = Decision::Allow;
    }

    /// Records a request as allowed that concerns all nodes and opens no stream.
    pub(crate) fn permitted_on_all_nodes(&mut self, identity: &Identity) {
        self.authenticated(identity);
        self.record.decision = Decision::Allow;
    }

    /// Writes a line now, so that a crash of the gateway hides no access.
    pub(crate) fn stream_starts(&mut self) {
        self.record.id = Some(format!("{:016x}", fastrand::u64(..)));
        self.record.time = timestamp(SystemTime::now());
        self.end(Ending::Open);
        self.log.write(&self.record);
        self.end(Ending::Dropped);
    }

    /// Records the status that the caller gets.
    pub(crate) fn answered(&mut self, status: StatusCode) {
        self.record.status = Some(status.as_u16());
    }

    /// Returns the counters of the bytes carried.
    pub(crate) fn traffic(&mut self) -> &mut Traffic {
        &mut self.record.traffic
    }

    /// Records how the request ended.
    pub(crate) fn end(&mut self, ending: Ending) {
        self.record.ending = ending;
    }
}

impl Drop for RequestAudit {
    fn drop(&mut self) {
        self.record.time = timestamp(SystemTime::now());
        self.record.duration_ms = self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        self.log.finish(&self.record);
    }
}
