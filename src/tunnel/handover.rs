//! How tunnels leave a gateway or relay that is stopping, or a gateway that has too many, without failing a request.
//!
//! New connections for a node are held, its short requests finish, and its tunnel is ended. The edge dials another
//! gateway, and the relay takes the held connections to each in turn until it finds that one. An edge that
//! leaves a relay comes back through the next one, and the held connections go on here.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::router::Seeker;
use super::{Departures, Router, Session, TunnelEnd};
use crate::wire::proxy::{Notice, RelayId};

/// The tunnels that may be between two gateways. Each arrival lets the next one go, so the new gateway sets the pace.
const AT_ONCE: usize = 512;
/// A stream of this age keeps its tunnel here. Younger ones get this long to finish while new requests wait.
const SHORT_REQUEST: Duration = Duration::from_secs(3);
/// A request can cross the notice that its connection is closing.
const CROSSING: Duration = Duration::from_millis(200);
/// A younger tunnel may have a followed log that is about to resume.
const SETTLED_AFTER: Duration = Duration::from_secs(15);
/// Each such move takes two writes, and its requests wait for both. So only this many are under way at a time.
const SHED_AT_ONCE: usize = 100;
const LOOK_EVERY: Duration = Duration::from_millis(20);

impl Router {
    /// Ends each tunnel once it is idle, and returns when none is left.
    pub(crate) async fn hand_over(&self) {
        if !self.registry.is_empty() {
            sleep(CROSSING).await;
        }
        while !self.registry.is_empty() {
            stream::iter(self.registry.sessions())
                .for_each_concurrent(AT_ONCE, |session| self.let_go(session, TunnelEnd::GatewayStops))
                .await;
            sleep(LOOK_EVERY).await;
        }
    }

    /// Ends the tunnels of each relay that stops, for ever: once they are idle, or at once when it is about to exit.
    pub(crate) async fn follow_relays(self: Arc<Self>, departures: Departures) {
        let handing_over = async {
            loop {
                let sessions = self.carried_by(&departures, Notice::HandingOver).await;
                stream::iter(sessions)
                    .for_each_concurrent(AT_ONCE, |session| self.let_go(session, TunnelEnd::RelayStops))
                    .await;
                sleep(CROSSING).await;
            }
        };
        let leaving = async {
            loop {
                self.carried_by(&departures, Notice::Leaving)
                    .await
                    .iter()
                    .for_each(|it| drop(it.end(TunnelEnd::RelayStops)));
                sleep(CROSSING).await;
            }
        };
        tokio::join!(handing_over, leaving);
    }

    /// Ends up to `count` of a relay's tunnels that nobody is using, so that it can take them to other gateways.
    pub(super) fn shed(&self, relay: RelayId, count: usize) {
        let is_settled = |session: &Session| session.since.elapsed().is_ok_and(|age| age >= SETTLED_AFTER);
        let mut sessions = self.registry.sessions();
        sessions.retain(|session| session.relay == Some(relay) && is_settled(session));
        let mut moving = self.shed.lock();
        moving.retain(|(node, since)| since.elapsed() < SETTLED_AFTER && self.other_holder(node).is_none());
        let room = count.min(SHED_AT_ONCE - moving.len());
        let ended = sessions.iter().filter(|session| session.end_if_unused(TunnelEnd::Rebalanced)).take(room);
        moving.extend(ended.map(|session| (session.node.clone(), Instant::now())));
    }

    /// Waits until there are tunnels whose relay has given `notice`, and returns them.
    async fn carried_by(&self, departures: &Departures, notice: Notice) -> Vec<Arc<Session>> {
        loop {
            let (relays, news) = departures.all(notice);
            let mut sessions = self.registry.sessions();
            sessions.retain(|session| session.relay.is_some_and(|relay| relays.contains(&relay)));
            if !sessions.is_empty() {
                return sessions;
            }
            news.await;
        }
    }

    async fn let_go(&self, session: Arc<Session>, reason: TunnelEnd) {
        if session.has_finite_stream_older_than(SHORT_REQUEST) {
            return;
        }
        session.state.lock().is_leaving = true;
        let deadline = Instant::now() + SHORT_REQUEST;
        while !session.is_idle() {
            if Instant::now() >= deadline {
                session.state.lock().is_leaving = false;
                return self.waiters.wake(&session.node);
            }
            sleep(LOOK_EVERY).await;
        }
        session.end(reason);
        self.look_for(&session.node, self.redial_wait, Seeker::Handover).await;
    }
}
