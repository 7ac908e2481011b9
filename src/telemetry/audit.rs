//! The audit log: a JSON line for each request or refusal, and one more when a stream starts.
//! Routine reads share a line.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use parking_lot::Mutex;
use serde::{Serialize, Serializer};
use smart_default::SmartDefault;

use super::logging::{precise_timestamp, timestamp};
use super::output::Output;
use super::summary::Summaries;
use super::{Metrics, Throttle, warn_throttled};
use crate::config;
use crate::wire::NodeName;

/// Past this many unwritten bytes, lines are dropped and counted: a stuck disk stops no shell.
const BACKLOG_BYTES: usize = 16 << 20;
const SUMMARY_EVERY: Duration = Duration::from_mins(1);
const MAX_PORTS: usize = 1024;

/// One line of the audit log.
#[derive(Clone, Debug, SmartDefault, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AuditRecord {
    #[default(SystemTime::now())]
    #[serde(serialize_with = "in_seconds")]
    pub time: SystemTime,
    #[default(SystemTime::now())]
    #[serde(serialize_with = "in_milliseconds")]
    pub start_time: SystemTime,
    /// Ties a stream's last line to the record of its start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub peer: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claimed_source: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<&'static str>,
    pub user: Option<String>,
    pub node: Option<NodeName>,
    #[serde(flatten)]
    pub asked: Asked,
    pub decision: Decision,
    pub status: Option<u16>,
    #[serde(flatten)]
    pub traffic: Arc<Traffic>,
    pub duration_ms: u64,
    #[serde(flatten)]
    pub ending: Ending,
    /// Whether it may be counted in a summary, unless it is refused.
    #[serde(skip)]
    pub is_routine: bool,
}

impl AuditRecord {
    /// Returns the record of a request that is still open.
    pub(crate) fn as_of_now(&self) -> Self {
        let duration_ms = self.start_time.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX);
        Self { time: SystemTime::now(), duration_ms, ..self.clone() }
    }
}

fn in_seconds<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&timestamp(*time))
}

fn in_milliseconds<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&precise_timestamp(*time))
}

/// What a request asks for, as far as its head tells.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Asked {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub container: Option<String>,
    /// The port of a node or a pod that is reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub route: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// The header by which kubectl ties one command's requests together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubectl_session: Option<String>,
    /// The id of the stream that is to be ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<String>,
    /// The user is a relay, and anyone could be behind it.
    #[serde(skip)]
    pub is_anonymous: bool,
}

impl Asked {
    /// Describes a request that names no pod and no port.
    pub(crate) fn route(route: &'static str) -> Self {
        Self { route, ..Self::default() }
    }
}

/// Whether the request was authorized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Decision {
    Allow,
    #[default]
    Deny,
}

/// What a request has carried so far.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Traffic {
    pub(super) bytes_to_edge: AtomicU64,
    pub(super) bytes_to_caller: AtomicU64,
    #[serde(skip_serializing_if = "has_none")]
    ports: Mutex<BTreeSet<u16>>,
}

fn has_none(ports: &Mutex<BTreeSet<u16>>) -> bool {
    ports.lock().is_empty()
}

impl Traffic {
    /// Counts bytes that go to the edge.
    pub(crate) fn count_to_edge(&self, bytes: usize) {
        self.bytes_to_edge.fetch_add(bytes as u64, Relaxed);
    }

    /// Counts bytes that go to the caller.
    pub(crate) fn count_to_caller(&self, bytes: usize) {
        self.bytes_to_caller.fetch_add(bytes as u64, Relaxed);
    }

    /// Says whether the caller has been sent anything.
    pub(crate) fn has_answered(&self) -> bool {
        self.bytes_to_caller.load(Relaxed) > 0
    }

    /// Notes a port that a port-forward asks for.
    pub(crate) fn note_port(&self, port: u16) {
        let mut ports = self.ports.lock();
        if ports.len() < MAX_PORTS {
            ports.insert(port);
        }
    }
}

/// How a request ended, with the reason.
#[derive(Clone, Debug, Default)]
pub(crate) enum Ending {
    /// Only in the record of a start.
    Open,
    Complete,
    /// The request was dropped, which happens when its caller leaves.
    #[default]
    Dropped,
    /// The caller left first.
    Cancelled(String),
    /// The caller's doing: no credentials, no rights, or a bad request.
    Refused(String),
    /// The gateway could not get an answer from the edge.
    Failed(String),
    /// The answer had begun, and did not finish.
    Cut(String),
}

impl Ending {
    pub(super) fn word_and_reason(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::Open => ("open", None),
            Self::Complete => ("complete", None),
            Self::Dropped => ("cancelled", None),
            Self::Cancelled(reason) => ("cancelled", Some(reason)),
            Self::Refused(reason) => ("refused", Some(reason)),
            Self::Failed(reason) => ("failed", Some(reason)),
            Self::Cut(reason) => ("cut", Some(reason)),
        }
    }
}

impl Serialize for Ending {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (word, reason) = self.word_and_reason();
        serializer.collect_map([("ending", Some(word)), ("reason", reason)])
    }
}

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
    /// Opens the file that the settings name, or else standard output.
    pub(crate) fn open(settings: &config::Audit, metrics: Arc<Metrics>) -> anyhow::Result<Arc<Self>> {
        let destination: Option<Box<dyn Write + Send>> = match (settings.enabled, &settings.file) {
            (false, _) => None,
            (true, None) => Some(Box::new(io::stdout())),
            (true, Some(path)) => Some(Box::new(
                (OpenOptions::new().append(true).create(true).mode(0o600).open(path))
                    .with_context(|| format!("cannot open {}; change audit.file", path.display()))?,
            )),
        };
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
