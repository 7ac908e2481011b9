//! The audit log: one JSON line for each request or refusal.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use prometheus_client::metrics::counter::Counter;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tracing::warn;

use super::Throttle;
use crate::config;
use crate::nodes::NodeName;

/// Past this many unwritten bytes, lines are dropped and counted: a stuck disk stops no shell.
const BACKLOG_BYTES: u32 = 16 << 20;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditRecord {
    pub time: String,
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
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Allow,
    #[default]
    Deny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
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
    pub fn as_str(self) -> &'static str {
        match self {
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

pub struct AuditLog {
    lines: Option<mpsc::UnboundedSender<(Vec<u8>, OwnedSemaphorePermit)>>,
    backlog: Arc<Semaphore>,
    dropped: Counter,
    pub exec_arguments: bool,
}

impl AuditLog {
    pub fn open(settings: &config::Audit, dropped: Counter) -> anyhow::Result<Self> {
        let lines = match (settings.enabled, &settings.file) {
            (false, _) => None,
            (true, None) => Some(spawn_writer(io::stdout(), dropped.clone())?),
            (true, Some(path)) => {
                let file = (OpenOptions::new().append(true).create(true).mode(0o600).open(path))
                    .with_context(|| format!("cannot open {}; change audit.file", path.display()))?;
                Some(spawn_writer(file, dropped.clone())?)
            }
        };
        let backlog = Arc::new(Semaphore::new(BACKLOG_BYTES as usize));
        Ok(Self { lines, backlog, dropped, exec_arguments: settings.exec_arguments })
    }

    pub fn write(&self, record: &AuditRecord) {
        let Some(lines) = &self.lines else { return };
        let queued = serde_json::to_vec(record).ok().and_then(|mut line| {
            line.push(b'\n');
            let room = self.backlog.clone().try_acquire_many_owned(line.len().try_into().ok()?).ok()?;
            lines.send((line, room)).ok()
        });
        if queued.is_none() {
            self.dropped.inc();
        }
    }

    pub async fn flush(&self) {
        tokio::time::timeout(Duration::from_secs(1), self.backlog.acquire_many(BACKLOG_BYTES)).await.ok();
    }
}

fn spawn_writer(
    mut output: impl Write + Send + 'static,
    dropped: Counter,
) -> io::Result<mpsc::UnboundedSender<(Vec<u8>, OwnedSemaphorePermit)>> {
    let (sender, mut lines) = mpsc::unbounded_channel::<(Vec<u8>, OwnedSemaphorePermit)>();
    std::thread::Builder::new().name("audit".into()).spawn(move || {
        let complaints = Throttle::default();
        while let Some((line, _room)) = lines.blocking_recv() {
            if let Err(error) = output.write_all(&line) {
                dropped.inc();
                if complaints.allow() {
                    warn!("cannot write the audit log: {error}");
                }
            }
        }
    })?;
    Ok(sender)
}
