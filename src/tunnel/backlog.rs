//! A queue of bytes that waits in memory and then in the spool, within the same limits as a stream's output.

use std::sync::Arc;

use bytes::Bytes;

use super::Cut;
use super::inbox::{Inbox, PendingRead};

/// Bytes that wait for the edge to take them.
pub(crate) struct Backlog {
    inbox: Arc<Inbox>,
    pending: PendingRead,
    size: usize,
}

impl Backlog {
    pub(super) fn new(inbox: Arc<Inbox>) -> Self {
        Self { inbox, pending: None, size: 0 }
    }

    /// Says whether nothing waits.
    pub(crate) fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Returns whether there is room for more. The data is kept either way, and also if this is cancelled.
    pub(crate) async fn push(&mut self, data: Vec<u8>) -> bool {
        self.size += data.len();
        !self.inbox.put(data) || self.inbox.spill().await.is_ok()
    }

    /// Takes the oldest bytes. Safe to cancel.
    pub(crate) async fn pop(&mut self) -> Result<Bytes, Cut> {
        let data = self.inbox.take(&mut self.pending).await?.unwrap_or_default();
        self.size -= data.len();
        Ok(data)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.inbox.discard(Ok(()));
    }
}
