//! The breaks that this gateway has seen, until they are stored.

use std::collections::HashMap;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::{Session, TunnelEnd};
use crate::status::{BreakCause, History, News};
use crate::wire::NodeName;

/// Each node's entry has a fixed size. Where nothing stores them, they stay until the node is deleted.
#[derive(Default)]
pub(crate) struct BreakLog(Mutex<HashMap<NodeName, News>>);

impl BreakLog {
    pub(super) fn opened(&self, session: &Session) {
        self.0.lock().entry(session.node.clone()).or_default().opened(session.since);
    }

    pub(super) fn ended(&self, session: &Session, reason: &TunnelEnd) {
        let unheard_since = SystemTime::now() - session.unheard_for();
        let lost = match reason {
            _ if reason.is_planned() => None,
            TunnelEnd::Silent(_) => Some((unheard_since, BreakCause::Silent)),
            TunnelEnd::Replaced | TunnelEnd::Moved => Some((unheard_since, BreakCause::Redialled)),
            TunnelEnd::Closed | TunnelEnd::ClosedWith(_) | TunnelEnd::Io(_) => {
                Some((SystemTime::now(), BreakCause::Closed))
            }
            TunnelEnd::Breach(_) => Some((SystemTime::now(), BreakCause::Protocol)),
            _ => Some((SystemTime::now(), BreakCause::Ended)),
        };
        let mut log = self.0.lock();
        let news = log.entry(session.node.clone()).or_default();
        // Again, since another gateway may have stored the break before this tunnel only after the first time.
        news.opened(session.since);
        if let Some((at, cause)) = lost {
            news.lost(at.max(session.since + std::time::Duration::from_millis(1)), cause);
        }
    }

    pub(super) fn forget(&self, node: &NodeName) {
        self.0.lock().remove(node);
    }

    /// Returns a node's stored history with what this gateway knows besides.
    pub(crate) fn complete(&self, node: &NodeName, mut stored: History, session: Option<&Session>) -> History {
        let mut news = self.0.lock().get(node).cloned().unwrap_or_default();
        session.into_iter().for_each(|session| news.opened(session.since));
        stored.apply(&news);
        stored
    }

    /// Takes the news of the nodes that are `wanted`, to store them.
    pub(crate) fn take(&self, wanted: impl Fn(&NodeName) -> bool) -> HashMap<NodeName, News> {
        let mut log = self.0.lock();
        let taken = log.extract_if(|node, _| wanted(node)).collect();
        log.shrink_to_fit();
        taken
    }

    /// Puts back what could not be stored.
    pub(crate) fn put_back(&self, taken: HashMap<NodeName, News>) {
        let mut log = self.0.lock();
        for (node, mut news) in taken {
            log.get(&node).into_iter().for_each(|later| news.extend(later));
            log.insert(node, news);
        }
    }
}
