//! What relays have said about stopping.

use std::collections::{HashSet, VecDeque};

use tokio::sync::watch;

use crate::wire::proxy::{Notice, RelayId};

/// A large rollout stops half this many relays at once, and each gives two notices.
const REMEMBERED_DEPARTURES: usize = 8192;

/// The relays that have said that they are stopping.
#[derive(Clone, Default)]
pub(crate) struct Departures(watch::Sender<VecDeque<(RelayId, Notice)>>);

impl Departures {
    /// Notes a relay's notice.
    pub(crate) fn announce(&self, relay: RelayId, notice: Notice) {
        self.0.send_if_modified(|departed| {
            // A relay repeats its notice.
            let is_news = !departed.contains(&(relay, notice));
            if is_news {
                departed.truncate(REMEMBERED_DEPARTURES - 1);
                departed.push_front((relay, notice));
            }
            is_news
        });
    }

    /// Resolves once one of `relays` has given `notice`, or a later one.
    pub(crate) fn of_any(&self, relays: &[RelayId], notice: Notice) -> impl Future<Output = ()> + use<> {
        let departures = self.0.clone();
        let relays = relays.to_vec();
        async move {
            let is_ours = |(relay, given): &(RelayId, Notice)| *given >= notice && relays.contains(relay);
            departures.subscribe().wait_for(|notices| notices.iter().any(is_ours)).await.ok();
        }
    }

    /// Returns the relays that have given `notice` or a later one, and a future that resolves at the next news.
    pub(super) fn all(&self, notice: Notice) -> (HashSet<RelayId>, impl Future<Output = ()> + use<>) {
        let mut notices = self.0.subscribe();
        let relays = notices.borrow_and_update().iter().filter(|it| it.1 >= notice).map(|it| it.0).collect();
        (relays, async move { notices.changed().await.unwrap_or_default() })
    }
}
