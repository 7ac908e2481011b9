//! Waiting for an edge that is about to dial again.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Phase, Registry, Session, TunnelHold};
use crate::nodes::Node;
use crate::wire::NodeName;

/// What to do with a new connection that a relay has brought for one node.
pub(crate) enum Reception {
    /// With the promise that the node's tunnel, if it is here, stays for the first request.
    Serve(Option<TunnelHold>),
    /// The relay should try another gateway.
    PassOn,
}

/// How a wait for a tunnel ends.
pub(super) enum Whereabouts {
    Here(Arc<Session>),
    AtAnotherGateway,
    Unknown,
}

impl Registry {
    /// Returns the other gateway that has the node's tunnel, going by the Node.
    pub(crate) fn other_holder(&self, node: &Node) -> Option<IpAddr> {
        let may_be_up = node.condition.is_none() || node.is_said_connected();
        node.holder?.address.filter(|ip| may_be_up && self.waiters.is_another(*ip))
    }

    /// Wakes those who wait whenever their Node changes, since it may name another gateway now.
    pub(crate) async fn follow_directory(self: Arc<Self>) {
        let mut changes = self.waiters.directory.changes();
        loop {
            changes.next().await.iter().for_each(|node| self.waiters.wake(node));
        }
    }

    /// Notes that the gateway is stopping.
    pub(crate) fn enter(&self, phase: Phase) {
        self.waiters.enter(phase);
    }

    /// Waits for the node's tunnel, until `patience` has passed since it was lost or the gateway started.
    pub(crate) async fn await_redial(&self, node: &NodeName, patience: Duration) {
        self.look_for(node, patience, Phase::Serving).await;
    }

    /// Waits like `await_redial`, and then for a sign that the tunnel is alive. This is for what must not be sent twice.
    pub(crate) async fn await_sound_tunnel(&self, node: &NodeName) {
        let patience = self.waiters.redial_wait;
        let checking = async {
            while let Whereabouts::Here(session) = self.look_for(node, patience, Phase::Serving).await
                && session.should_be_checked()
                && !session.answers().await
            {}
        };
        tokio::time::timeout(patience, checking).await.ok();
    }

    /// Holds a relay's connection until it is clear which gateway has the node's tunnel.
    pub(crate) async fn receive(&self, node: &NodeName) -> Reception {
        let receiving = async {
            let mut slot = None;
            loop {
                let woken = self.waiters.signal(node).notified();
                match self.look_for(node, self.waiters.redial_wait, Phase::HandingOver).await {
                    Whereabouts::Here(session) => match session.admit_hold() {
                        None if self.waiters.has_slot(node, &mut slot) => woken.await,
                        hold => return Some(Reception::Serve(hold)),
                    },
                    Whereabouts::AtAnotherGateway => return Some(Reception::PassOn),
                    Whereabouts::Unknown => return None,
                }
            }
        };
        let decided = tokio::time::timeout(self.waiters.handshake_wait, receiving).await.ok().flatten();
        decided.unwrap_or(if self.waiters.phase() == Phase::Serving {
            Reception::Serve(None)
        } else {
            Reception::PassOn
        })
    }

    /// Waits only while the gateway serves, or is in the phase `also_in`.
    pub(super) async fn look_for(&self, node: &NodeName, patience: Duration, also_in: Phase) -> Whereabouts {
        let waiters = &self.waiters;
        let mut slot = None;
        loop {
            let woken = waiters.signal(node).notified();
            let absent_for = match self.session(node) {
                Ok(session) if !session.has_ended() => return Whereabouts::Here(session),
                Ok(_) => Duration::ZERO,
                Err(absence) if absence.is_refused() => return Whereabouts::Unknown,
                Err(absence) => {
                    absence.lost.map_or(waiters.started.elapsed(), |(lost, _)| lost.elapsed().unwrap_or_default())
                }
            };
            let Some(left) = patience.checked_sub(absent_for) else { return Whereabouts::Unknown };
            if waiters.is_held_elsewhere(node) {
                return Whereabouts::AtAnotherGateway;
            }
            let may_come =
                [Phase::Serving, also_in].contains(&waiters.phase()) && waiters.directory.node(node.as_str()).is_some();
            if !may_come
                || !self.waiters.has_slot(node, &mut slot)
                || timeout_at(Instant::now() + left, woken).await.is_err()
            {
                return Whereabouts::Unknown;
            }
        }
    }
}
