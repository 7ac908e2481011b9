//! Hands the edge's data to the streams that it belongs to, and decides what happens when one is full.
//!
//! A stream whose backlog has no room left is cut, so that the others on its tunnel go on. If it
//! is the only one, the tunnel stops reading instead, and nothing is lost.

use std::sync::Arc;

use super::Cut;
use super::inbox::Inbox;
use super::mux::NeverOpened;
use super::session::Session;

pub(super) struct Delivery {
    session: Arc<Session>,
    /// The edge sends 256 bytes a message. Consecutive ones are joined, so that they wake the caller once.
    batch: Option<(u64, Vec<u8>)>,
    full: Option<(u64, Arc<Inbox>)>,
}

impl Delivery {
    pub(super) fn new(session: Arc<Session>) -> Self {
        Self { session, batch: None, full: None }
    }

    /// The full stream for which the tunnel has stopped reading.
    pub(super) fn blocked_by(&self) -> Option<Arc<Inbox>> {
        self.full.as_ref().map(|(_, inbox)| inbox.clone())
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.full.is_some()
    }

    /// Tries again to make room in the full stream.
    pub(super) async fn retry(&mut self) {
        if let Some((id, inbox)) = self.full.take() {
            self.make_room(id, inbox).await;
        }
    }

    /// The data may wait here until `flush`.
    pub(super) async fn data(&mut self, id: u64, data: &[u8]) -> Result<(), NeverOpened> {
        match &mut self.batch {
            Some((batched, joined)) if *batched == id => joined.extend_from_slice(data),
            _ => {
                self.flush().await?;
                self.batch = Some((id, data.to_vec()));
            }
        }
        Ok(())
    }

    /// The edge has ended the stream.
    pub(super) async fn end(&mut self, id: u64) -> Result<(), NeverOpened> {
        self.flush().await?;
        let removed = self.session.state.lock().mux.remove_from_edge(id)?;
        self.full.take_if(|(full, _)| *full == id);
        removed.inspect(|(inbox, _)| inbox.finish(Ok(())));
        Ok(())
    }

    pub(super) async fn flush(&mut self) -> Result<(), NeverOpened> {
        let Some((id, data)) = self.batch.take() else { return Ok(()) };
        let inbox = self.session.state.lock().mux.data_from_edge(id)?.map(|(inbox, _)| inbox.clone());
        if let Some(inbox) = inbox.filter(|inbox| inbox.put(data)) {
            self.make_room(id, inbox).await;
        }
        Ok(())
    }

    async fn make_room(&mut self, id: u64, inbox: Arc<Inbox>) {
        let spilled = inbox.spill().await;
        if let Err(cut @ (Cut::Overflow(_) | Cut::Disk(_))) = &spilled {
            self.session.context.spool.warn(&self.session.node, cut);
        }
        match spilled {
            Ok(()) => {}
            Err(Cut::Overflow(_)) if self.session.state.lock().mux.attached() == 1 => self.full = Some((id, inbox)),
            Err(cut) => {
                inbox.discard(Err(cut));
                self.session.abandon(id);
            }
        }
    }
}
