//! What the audit log says of one request.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Serialize, Serializer};
use smart_default::SmartDefault;

use super::logging::{precise_timestamp, timestamp};
use crate::wire::NodeName;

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
    /// How long an open stream has carried nothing but pings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_ms: Option<u64>,
    #[serde(flatten)]
    pub ending: Ending,
    /// Whether it may be counted in a summary, unless it is refused.
    #[serde(skip)]
    pub is_routine: bool,
}

impl AuditRecord {
    /// Returns the record of a request that is still open.
    pub(crate) fn as_of_now(&self) -> Self {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let duration_ms = millis(self.start_time.elapsed().unwrap_or_default());
        let idle_ms = Some(self.traffic.last_active.lock().map_or(duration_ms, |last| millis(last.elapsed())));
        Self { time: SystemTime::now(), duration_ms, idle_ms, ..self.clone() }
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
    #[serde(skip)]
    last_active: Mutex<Option<Instant>>,
}

fn has_none(ports: &Mutex<BTreeSet<u16>>) -> bool {
    ports.lock().is_empty()
}

impl Traffic {
    /// Counts bytes that go to the edge.
    pub(crate) fn count_to_edge(&self, bytes: usize) {
        self.count_keepalive(bytes);
        self.note_activity(bytes);
    }

    /// Counts bytes that go to the edge, and that leave the stream idle.
    pub(crate) fn count_keepalive(&self, bytes: usize) {
        self.bytes_to_edge.fetch_add(bytes as u64, Relaxed);
    }

    fn note_activity(&self, bytes: usize) {
        if bytes > 0 {
            *self.last_active.lock() = Some(Instant::now());
        }
    }

    /// Counts bytes that go to the caller.
    pub(crate) fn count_to_caller(&self, bytes: usize) {
        self.bytes_to_caller.fetch_add(bytes as u64, Relaxed);
        self.note_activity(bytes);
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
