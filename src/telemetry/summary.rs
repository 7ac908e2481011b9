//! One audit line a minute in place of a line for each routine read, so that scrapes do not rotate the rest away.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::logging::{precise_timestamp, timestamp};
use super::record::{AuditRecord, Decision};
use crate::wire::NodeName;

/// Past this many in a minute, a further kind of read gets its own lines.
const MAX_KINDS: usize = 1024;

#[derive(PartialEq, Eq, Hash)]
struct Kind {
    user: Option<String>,
    source: Option<IpAddr>,
    route: &'static str,
    decision: Decision,
    status: Option<u16>,
    ending: &'static str,
}

struct Tally {
    since: SystemTime,
    count: u64,
    nodes: HashSet<NodeName>,
    bytes_to_caller: u64,
    first_reason: Option<String>,
}

/// The routine reads since the last lines were taken.
#[derive(Default)]
pub(super) struct Summaries(HashMap<Kind, Tally>);

impl Summaries {
    /// Counts the record, unless there is no room for its kind.
    pub(super) fn add(&mut self, record: &AuditRecord) -> bool {
        let (ending, reason) = record.ending.word_and_reason();
        let kind = Kind {
            user: record.user.clone(),
            source: record.claimed_source.or(record.peer).map(|address| address.ip()),
            route: record.asked.route,
            decision: record.decision,
            status: record.status,
            ending,
        };
        if self.0.len() >= MAX_KINDS && !self.0.contains_key(&kind) {
            return false;
        }
        let tally = self.0.entry(kind).or_insert_with(|| Tally {
            since: record.start_time,
            count: 0,
            nodes: HashSet::new(),
            bytes_to_caller: 0,
            first_reason: reason.map(String::from),
        });
        tally.count += 1;
        tally.nodes.extend(record.node.clone());
        tally.bytes_to_caller += record.traffic.bytes_to_caller.load(Relaxed);
        true
    }

    pub(super) fn into_lines(self) -> impl Iterator<Item = Value> {
        self.0.into_iter().map(|(Kind { user, source, route, decision, status, ending }, tally)| {
            json!({
                "time": timestamp(SystemTime::now()),
                "startTime": precise_timestamp(tally.since),
                "count": tally.count,
                "source": source,
                "user": user,
                "nodes": tally.nodes.len(),
                "route": route,
                "decision": decision,
                "status": status,
                "bytesToCaller": tally.bytes_to_caller,
                "ending": ending,
                "reason": tally.first_reason,
            })
        })
    }
}
