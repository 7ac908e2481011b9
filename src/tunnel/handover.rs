//! How a gateway that is stopping lets its tunnels go without failing a request.
//!
//! New connections for a node are held, its short requests finish, and its tunnel is ended. The edge dials another
//! gateway, which writes its address on the Node. The held connections are then passed on to that one.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{Phase, Registry, SHUTTING_DOWN, Session};

/// The tunnels that may be between two gateways. Each arrival lets the next one go, so the new gateway sets the pace.
const AT_ONCE: usize = 256;
/// A stream of this age keeps its tunnel here. Younger ones get this long to finish while new requests wait.
const SHORT_REQUEST: Duration = Duration::from_secs(3);
/// A request can cross the notice that its connection is closing.
const CROSSING: Duration = Duration::from_millis(200);
const LOOK_EVERY: Duration = Duration::from_millis(20);

impl Registry {
    /// Ends each tunnel once it is idle, and returns when none is left.
    pub(crate) async fn hand_over(&self) {
        if !self.is_empty() {
            sleep(CROSSING).await;
        }
        while !self.is_empty() {
            stream::iter(self.sessions()).for_each_concurrent(AT_ONCE, |session| self.let_go(session)).await;
            sleep(LOOK_EVERY).await;
        }
    }

    async fn let_go(&self, session: Arc<Session>) {
        if session.has_finite_stream_older_than(SHORT_REQUEST) {
            return;
        }
        session.state.lock().is_leaving = true;
        let deadline = Instant::now() + SHORT_REQUEST;
        while !session.is_idle() {
            if Instant::now() >= deadline {
                session.state.lock().is_leaving = false;
                return self.waiting.wake(&session.node);
            }
            sleep(LOOK_EVERY).await;
        }
        session.end(SHUTTING_DOWN);
        self.look_for(&session.node, self.waiting.redial_wait, Phase::HandingOver).await;
    }
}
