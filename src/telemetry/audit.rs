//! The audit log: a JSON line for each request or refusal, and one more when a stream starts.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::Context;
use serde::{Serialize, Serializer};

use super::output::Output;
use super::{Metrics, Throttle, warn_throttled};
use crate::config;
use crate::wire::NodeName;

/// Past this many unwritten bytes, lines are dropped and counted: a stuck disk stops no shell.
const BACKLOG_BYTES: usize = 16 << 20;

/// One line of the audit log.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AuditRecord {
    pub time: String,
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
    pub traffic: Traffic,
    pub duration_ms: u64,
    #[serde(flatten)]
    pub ending: Ending,
}

/// What a request asks for, as far as its path and query tell.
#[derive(Clone, Debug, Default, Serialize)]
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
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Decision {
    Allow,
    #[default]
    Deny,
}

/// The bytes that a request has carried.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Traffic {
    pub bytes_to_edge: u64,
    pub bytes_to_caller: u64,
}

/// How a request ended, with the reason.
#[derive(Debug, Default)]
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
    fn word_and_reason(&self) -> (&'static str, Option<&str>) {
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
        Ok(Arc::new(Self { output: output.transpose()?, holds_starts: settings.starts, metrics }))
    }

    /// Queues one line, without waiting for it to be written.
    pub(crate) fn write(&self, record: &AuditRecord) {
        let is_wanted = self.holds_starts || !matches!(record.ending, Ending::Open);
        let Some(output) = self.output.as_ref().filter(|_| is_wanted) else { return };
        let mut line = serde_json::to_vec(record).unwrap_or_default();
        line.push(b'\n');
        match record.user {
            Some(_) if !record.asked.is_anonymous => output.push(line),
            _ => output.push_if_roomy(line),
        }
    }

    /// Writes a request's last line, and counts the request in the metrics.
    pub(crate) fn finish(&self, record: &AuditRecord) {
        let Metrics { requests, stream_bytes, .. } = &*self.metrics;
        requests.get_or_create(&[("route", record.asked.route), ("ending", record.ending.word_and_reason().0)]).inc();
        stream_bytes.get_or_create(&[("direction", "to_edge")]).inc_by(record.traffic.bytes_to_edge);
        stream_bytes.get_or_create(&[("direction", "to_caller")]).inc_by(record.traffic.bytes_to_caller);
        self.write(record);
    }

    /// Waits for the queued lines to be written, for a second at most.
    pub(crate) fn flush(&self) {
        self.output.iter().for_each(Output::flush);
    }
}
