//! The audit log: one JSON line for each request or refusal.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Context;
use prometheus_client::metrics::counter::Counter;
use serde::Serialize;
use tracing::{info, warn};

use super::logging::ALWAYS;
use super::output::Output;
use super::{Throttle, printable};
use crate::config;
use crate::wire::NodeName;

/// Past this many unwritten bytes, lines are dropped and counted: a stuck disk stops no shell.
const BACKLOG_BYTES: usize = 16 << 20;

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
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub container: Option<String>,
    /// The port of a node or a pod that is reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub route: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    pub decision: Decision,
    pub status: Option<u16>,
    pub bytes_to_edge: u64,
    pub bytes_to_caller: u64,
    pub duration_ms: u128,
    pub ending: Ending,
    pub reason: Option<String>,
    /// `user` is a relay, and anyone could be behind it.
    #[serde(skip)]
    pub is_anonymous: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Decision {
    Allow,
    #[default]
    Deny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Only in the record of a start.
    Open,
    Complete,
    /// The caller left first.
    #[default]
    Cancelled,
    /// The caller's doing: no credentials, no rights, or a bad request.
    Refused,
    /// The gateway could not get an answer from the edge.
    Failed,
    /// The answer had begun, and did not finish.
    Cut,
}

impl Ending {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Complete => "complete",
            Self::Cancelled => "cancelled",
            Self::Refused => "refused",
            Self::Failed => "failed",
            Self::Cut => "cut",
        }
    }
}

impl Serialize for Ending {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

pub(crate) struct AuditLog {
    /// `None` when the audit log is off.
    output: Option<Output>,
    holds_starts: bool,
    pub exec_arguments: bool,
}

impl AuditLog {
    pub(crate) fn open(settings: &config::Audit, dropped: Counter) -> anyhow::Result<Self> {
        let destination: Option<Box<dyn Write + Send>> = match (settings.enabled, &settings.file) {
            (false, _) => None,
            (true, None) => Some(Box::new(io::stdout())),
            (true, Some(path)) => Some(Box::new(
                (OpenOptions::new().append(true).create(true).mode(0o600).open(path))
                    .with_context(|| format!("cannot open {}; change audit.file", path.display()))?,
            )),
        };
        let warnings = Throttle::default();
        let complain = move |error| {
            if warnings.allow() {
                warn!("cannot write the audit log: {error}");
            }
        };
        let output = destination.map(|to| Output::spawn(to, BACKLOG_BYTES, dropped, complain)).transpose()?;
        Ok(Self { output, holds_starts: settings.starts, exec_arguments: settings.exec_arguments })
    }

    pub(crate) fn write(&self, record: &AuditRecord) {
        let Some(output) = &self.output else { return };
        let mut line = serde_json::to_vec(record).unwrap_or_default();
        line.push(b'\n');
        match record.user {
            Some(_) if !record.is_anonymous => output.push(line),
            _ => output.push_if_roomy(line),
        }
    }

    /// By default this goes to the ordinary log, because programs count on one audit line a request.
    pub(crate) fn write_start(&self, record: &AuditRecord) {
        if self.holds_starts || self.output.is_none() {
            return self.write(record);
        }
        let AuditRecord { id, peer, user, node, namespace, pod, container, port, route, .. } = record;
        let (peer, node) = (peer.map(tracing::field::display), node.as_ref().map(NodeName::as_str));
        let user = user.as_deref().map(printable);
        info!(target: ALWAYS, id, peer, user, node, namespace, pod, container, port, route, "stream started");
    }

    /// Blocks for a second at most.
    pub(crate) fn flush(&self) {
        self.output.iter().for_each(Output::flush);
    }
}
