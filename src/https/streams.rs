//! The streams that are open, so that an operator can list them and end one.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::auth::Revocation;
use crate::telemetry::{AuditRecord, printable};
use crate::wire::NodeName;

/// The open streams, by the id in their audit lines. The limits on each node's streams bound its size.
#[derive(Default)]
pub(crate) struct OpenStreams(Mutex<HashMap<String, Arc<OpenStream>>>);

pub(super) struct OpenStream {
    /// The record of its start, which shares the counters of bytes with the request.
    record: AuditRecord,
    reason: OnceLock<String>,
    ended: CancellationToken,
}

impl OpenStream {
    pub(super) async fn ended(self: Arc<Self>) -> Revocation {
        self.ended.cancelled().await;
        Revocation::EndedByOperator(self.reason.get().cloned())
    }
}

impl OpenStreams {
    pub(super) fn add(&self, id: String, record: AuditRecord) -> Arc<OpenStream> {
        let stream = Arc::new(OpenStream { record, reason: OnceLock::new(), ended: CancellationToken::new() });
        self.0.lock().insert(id, stream.clone());
        stream
    }

    pub(super) fn remove(&self, id: &str) {
        self.0.lock().remove(id);
    }

    /// Returns each stream's audit record as it stands now, the oldest first.
    pub(crate) fn list(&self) -> Vec<Value> {
        let mut streams: Vec<_> = self.0.lock().values().cloned().collect();
        streams.sort_by_key(|stream| stream.record.start_time);
        streams.iter().map(|stream| serde_json::json!(stream.record.as_of_now())).collect()
    }

    /// Ends the stream, and says whether there is one with that id. A permit for one `node` reaches only its streams.
    pub(crate) fn end(&self, node: Option<&NodeName>, id: &str, reason: Option<&str>) -> bool {
        let streams = self.0.lock();
        let Some(stream) = streams.get(id).filter(|it| node.is_none() || it.record.node.as_ref() == node) else {
            return false;
        };
        reason.map(|reason| stream.reason.set(printable(reason)));
        stream.ended.cancel();
        true
    }
}
