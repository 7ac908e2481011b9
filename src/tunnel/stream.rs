//! The caller's end of one stream.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use super::backlog::Backlog;
use super::inbox::{Cut, Inbox, PendingRead};
use super::quota::StreamPlace;
use super::session::{Purpose, SHUTTING_DOWN, Session};
use crate::telemetry::Held;

/// Messages of one stream that may wait for the tunnel's socket.
const OUTBOX: usize = 4;

/// Dropping it ends the stream on the edge, if the edge does not do so first.
pub(crate) struct Stream {
    session: Arc<Session>,
    id: u64,
    inbox: Arc<Inbox>,
    purpose: Purpose,
    pending: PendingRead,
    revocation: Option<AbortOnDropHandle<()>>,
    /// The edge may end the stream first, and its backlog still counts.
    _place: Arc<StreamPlace>,
    _counted: Held,
}

impl Stream {
    pub(super) fn new(
        session: Arc<Session>,
        id: u64,
        inbox: Arc<Inbox>,
        purpose: Purpose,
        place: Arc<StreamPlace>,
        counted: Held,
    ) -> Self {
        Self { session, id, inbox, purpose, pending: None, revocation: None, _place: place, _counted: counted }
    }

    /// Cuts the stream, backlog and all, when `revoked` resolves. That needs no help from the caller.
    pub(crate) fn cut_when(&mut self, revoked: impl Future<Output = String> + Send + 'static) {
        let (session, id, inbox) = (self.session.clone(), self.id, self.inbox.clone());
        self.revocation = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            inbox.discard(Err(Cut::Revoked(revoked.await.into())));
            session.abandon(id);
        })));
    }

    /// The next bytes from edged, or `None` at their end. Safe to cancel.
    pub(crate) async fn recv(&mut self) -> Result<Option<Bytes>, Cut> {
        if self.session.context.out_of_time.load(Ordering::Relaxed) {
            return Err(Cut::TunnelEnded(SHUTTING_DOWN.into()));
        }
        self.inbox.take(&mut self.pending).await
    }

    /// For a request that may get no answer. Dropping the stream then still ends it on the edge.
    pub(crate) fn allow_silence(&self) {
        self.session.update(|state| state.mux.allow_silence(self.id));
    }

    /// Asks the edge to end the stream. If the edge has it open, `recv` then sees the end.
    pub(crate) fn ask_to_end(&self) {
        self.session.update(|state| state.mux.remove_now(self.id));
    }

    pub(crate) fn set_input_blocked(&self, blocked: bool) {
        self.inbox.set_input_blocked(blocked);
    }

    pub(crate) fn stuck_for(&self) -> Duration {
        self.inbox.stuck_for()
    }

    /// How long the edge has had nothing to send. That is unknown, and so zero, while the tunnel is not being read.
    pub(crate) fn quiet_for(&self) -> Duration {
        if self.session.state.lock().pushing_back { Duration::ZERO } else { self.inbox.since_last_heard() }
    }

    /// An empty queue, for input that the edge cannot take yet.
    pub(crate) fn new_backlog(&self) -> Backlog {
        Backlog::new(Inbox::new(&self.session.context.spool, self.purpose.share.kind))
    }

    /// Only for use after a 101: before one, edged would read the bytes as a new request.
    pub(crate) fn sender(&self) -> Sender {
        Sender { session: self.session.clone(), id: self.id, room: Arc::new(Semaphore::new(OUTBOX)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.session.abandon(self.id);
        self.session.note_caller_left(&self.purpose);
        self.inbox.discard(Ok(()));
    }
}

pub(crate) struct Sender {
    session: Arc<Session>,
    id: u64,
    room: Arc<Semaphore>,
}

impl Sender {
    /// Sends `data` as one message. If cancelled, nothing was sent.
    pub(crate) async fn send(&self, data: Bytes) {
        if let Ok(room) = self.room.clone().acquire_owned().await {
            self.session.send(self.id, Bytes::from_owner(Queued { data, _room: room }));
        }
    }
}

struct Queued {
    data: Bytes,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}
