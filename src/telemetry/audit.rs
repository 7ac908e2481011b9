//! The audit log: a JSON line for each request or refusal, and one more when a stream starts.
//! Routine reads share a line.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::output::Output;
use super::record::{AuditRecord, Ending};
use super::summary::Summaries;
use super::{Metrics, Throttle, warn_throttled};
use crate::config;

/// Past this many unwritten bytes, lines are dropped and counted: a stuck disk stops no shell.
const BACKLOG_BYTES: usize = 16 << 20;
const SUMMARY_EVERY: Duration = Duration::from_mins(1);

/// Writes audit records, and counts the requests that they describe.
pub(crate) struct AuditLog {
    /// `None` when the audit log is off.
    output: Option<Output>,
    holds_starts: bool,
    /// `None` when each read gets a line.
    summaries: Option<Mutex<Summaries>>,
    metrics: Arc<Metrics>,
}

impl AuditLog {
    /// Makes a log that writes to `destination`, or that only counts if there is none.
    pub(crate) fn new(
        settings: &config::Audit,
        destination: Option<Box<dyn Write + Send>>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let warnings = Throttle::default();
        let complain = move |error| warn_throttled!(warnings, "cannot write the audit log: {error}");
        let output = destination.map(|to| Output::spawn(to, BACKLOG_BYTES, metrics.audit_dropped.clone(), complain));
        let summaries = settings.summaries.then(Mutex::default);
        Ok(Arc::new(Self { output: output.transpose()?, holds_starts: settings.starts, summaries, metrics }))
    }

    /// Queues one line, without waiting for it to be written.
    pub(crate) fn write(&self, record: &AuditRecord) {
        let is_wanted = self.holds_starts || !matches!(record.ending, Ending::Open);
        let Some(output) = self.output.as_ref().filter(|_| is_wanted) else { return };
        let is_routine = record.is_routine && !matches!(record.ending, Ending::Refused(_));
        if is_routine && self.summaries.as_ref().is_some_and(|summaries| summaries.lock().add(record)) {
            return;
        }
        let line = line_of(record);
        match record.user {
            Some(_) if !record.asked.is_anonymous => output.push(line),
            _ => output.push_if_roomy(line),
        }
    }

    /// Writes a request's last line, and counts the request in the metrics.
    pub(crate) fn finish(&self, record: &AuditRecord) {
        let Metrics { requests, stream_bytes, .. } = &*self.metrics;
        requests.get_or_create(&[("route", record.asked.route), ("ending", record.ending.word_and_reason().0)]).inc();
        stream_bytes.get_or_create(&[("direction", "to_edge")]).inc_by(record.traffic.bytes_to_edge.load(Relaxed));
        stream_bytes.get_or_create(&[("direction", "to_caller")]).inc_by(record.traffic.bytes_to_caller.load(Relaxed));
        self.write(record);
    }

    /// Writes the summaries once a minute, for ever.
    pub(crate) async fn keep_summarizing(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SUMMARY_EVERY).await;
            self.write_summaries();
        }
    }

    fn write_summaries(&self) {
        if let Some((output, summaries)) = self.output.as_ref().zip(self.summaries.as_ref()) {
            let taken = std::mem::take(&mut *summaries.lock());
            taken.into_lines().for_each(|summary| output.push(line_of(&summary)));
        }
    }

    /// Waits for the summaries and the queued lines to be written, for a second at most.
    pub(crate) fn flush(&self) {
        self.write_summaries();
        self.output.iter().for_each(Output::flush);
    }
}

fn line_of(record: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(record).unwrap_or_default();
    line.push(b'\n');
    line
}
