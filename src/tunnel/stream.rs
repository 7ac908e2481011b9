//! The caller's end of one stream.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::backlog::Backlog;
use super::inbox::{Inbox, PendingRead};
use super::quota::StreamSlot;
use super::session::{OpenError, Purpose, Session};
use super::{Cut, Flow, TunnelEnd};
use crate::auth::Permit;
use crate::telemetry::Held;
use crate::wire::holding;
use crate::wire::tunnel::EdgeRequest;

/// Messages of one stream that may wait for the tunnel's socket.
const OUTBOX: usize = 4;

/// The caller's end of one stream. Dropping it ends the stream on the edge, if the edge does not do so first.
pub(crate) struct Stream {
    session: Arc<Session>,
    id: u64,
    inbox: Arc<Inbox>,
    purpose: Purpose,
    pending: PendingRead,
    _revocation: AbortOnDropHandle<()>,
    /// The edge may end the stream first, and its backlog still counts.
    _slot: Arc<StreamSlot>,
    _counted: Held,
}

impl Stream {
    /// Opens a stream in the tunnel of the permit's node. It is cut, backlog and all, when `permit` is revoked. That
    /// needs no help from the caller.
    pub(super) fn open(
        session: Arc<Session>,
        permit: &Permit,
        request: &EdgeRequest,
        purpose: &Purpose,
    ) -> Result<Self, OpenError> {
        let (id, inbox, slot) = session.add_stream(request, purpose)?;
        let revocation = tokio::spawn(cut_when_revoked(permit.clone(), session.clone(), id, inbox.clone()));
        let counted = Held::new(&session.context.metrics.streams);
        Ok(Self {
            session,
            id,
            inbox,
            purpose: purpose.clone(),
            pending: None,
            _revocation: AbortOnDropHandle::new(revocation),
            _slot: slot,
            _counted: counted,
        })
    }

    /// Returns the next bytes from edged, or `None` at their end. Safe to cancel.
    pub(crate) async fn recv(&mut self) -> Result<Option<Bytes>, Cut> {
        if self.session.context.out_of_time.load(Ordering::Relaxed) {
            return Err(Cut::TunnelEnded(TunnelEnd::GatewayStops));
        }
        self.inbox.take(&mut self.pending).await
    }

    /// Lets the request go without an answer. Dropping the stream then still ends it on the edge.
    pub(crate) fn allow_silence(&self) {
        self.session.update(|state| state.mux.allow_silence(self.id));
    }

    /// Asks the edge to end the stream. If the edge has it open, `recv` then sees the end.
    pub(crate) fn ask_to_end(&self) {
        self.session.update(|state| state.mux.remove_now(self.id));
    }

    /// Notes whether the caller's input can move, for `stuck_for`.
    pub(crate) fn note_input(&self, input: Flow) {
        self.inbox.note_input(input);
    }

    /// Returns how long both directions have stood still.
    pub(crate) fn stuck_for(&self) -> Duration {
        self.inbox.stuck_for()
    }

    /// Returns how long the edge has had nothing to send. That is unknown, and so zero, while the tunnel is not being
    /// read.
    pub(crate) fn quiet_for(&self) -> Duration {
        if self.session.state.lock().pushing_back { Duration::ZERO } else { self.inbox.since_last_heard() }
    }

    /// Returns an empty queue, for input that the edge cannot take yet.
    pub(crate) fn new_backlog(&self) -> Backlog {
        Backlog::new(Inbox::new(&self.session.context.spool, self.purpose.share.kind))
    }

    /// Returns the sending half, for use after a 101 only: before one, edged would read the bytes as a new request.
    pub(crate) fn sender(&self) -> Sender {
        Sender { session: self.session.clone(), id: self.id, room: Arc::new(Semaphore::new(OUTBOX)) }
    }
}

async fn cut_when_revoked(permit: Permit, session: Arc<Session>, id: u64, inbox: Arc<Inbox>) {
    inbox.discard(Err(Cut::Revoked(permit.revoked().await)));
    session.abandon(id);
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.session.abandon(self.id);
        self.session.note_caller_left(self.id);
        self.inbox.discard(Ok(()));
    }
}

/// The half of a stream that sends to the edge.
pub(crate) struct Sender {
    session: Arc<Session>,
    id: u64,
    room: Arc<Semaphore>,
}

impl Sender {
    /// Sends `data` as one message. If cancelled, nothing was sent.
    pub(crate) async fn send(&self, data: Bytes) {
        if let Ok(room) = self.room.clone().acquire_owned().await {
            self.session.send(self.id, holding(data, room));
        }
    }
}
