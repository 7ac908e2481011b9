//! One request's audit record, built from what each step returns.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use http::StatusCode;

use super::Context;
use crate::auth::{Identity, Permit};
use crate::telemetry::{Asked, AuditRecord, Decision, Ending, Traffic};
use crate::wire::NodeName;

/// The record of one request. It is written on drop, so a cancelled request counts too.
pub(crate) struct RequestAudit {
    record: AuditRecord,
    context: Arc<Context>,
    started: Instant,
}

impl RequestAudit {
    pub(super) fn new(record: AuditRecord, context: Arc<Context>) -> Self {
        Self { record, context, started: Instant::now() }
    }

    /// Starts the record of a request inside this one, by the same user and to the same port.
    pub(crate) fn inner(&self, route: &'static str) -> Self {
        let AuditRecord { peer, claimed_source, protocol, ref user, ref node, ref asked, .. } = self.record;
        let asked = Asked { route, ..asked.clone() };
        let known = AuditRecord { user: user.clone(), node: node.clone(), asked, ..AuditRecord::default() };
        Self::new(AuditRecord { peer, claimed_source, protocol, ..known }, self.context.clone())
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

    /// Lets a summary stand for this request, which has been allowed.
    pub(crate) fn mark_routine(&mut self) {
        self.record.is_routine = true;
    }

    /// Writes a line now, so that a crash of the gateway hides no access, and lists the stream as open. The permit
    /// that it returns also ends when an operator ends the stream.
    pub(crate) fn stream_starts(&mut self, permit: Permit) -> Permit {
        let id = format!("{:016x}", fastrand::u64(..));
        self.record.id = Some(id.clone());
        let start = AuditRecord { time: SystemTime::now(), ending: Ending::Open, ..self.record.clone() };
        self.context.audit.write(&start);
        let stream = self.context.streams.add(id, start);
        permit.until(move || Box::pin(stream.clone().ended()))
    }

    /// Records the status that the caller gets.
    pub(crate) fn answered(&mut self, status: StatusCode) {
        self.record.status = Some(status.as_u16());
    }

    /// Returns the counters of the bytes carried.
    pub(crate) fn traffic(&self) -> &Traffic {
        &self.record.traffic
    }

    /// Records how the request ended.
    pub(crate) fn end(&mut self, ending: Ending) {
        self.record.ending = ending;
        self.unlist();
    }

    fn unlist(&self) {
        self.record.id.iter().for_each(|id| self.context.streams.remove(id));
    }
}

impl Drop for RequestAudit {
    fn drop(&mut self) {
        self.unlist();
        self.record.time = SystemTime::now();
        self.record.duration_ms = self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        self.context.audit.finish(&self.record);
    }
}
