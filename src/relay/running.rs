//! A relay that has started: it takes its port, and keeps its rules until it has a reason to stop.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::info;

use super::capture::rules::Ruleset;
use super::firewall::Firewall;
use super::keeper::{Fault, Keeper};
use super::listener::Forwarder;
use super::owner::Owner;
use super::port::share_port;
use super::routes::Routes;
use crate::net::Listener;

pub(super) const OTHER_RELAY: &str = "Stop the other relay";

/// Why the relay stops keeping its rules.
pub(super) enum Stop {
    Signal,
    Uninstall,
    /// The API server no longer accepts its token.
    Disowned,
    Failure(anyhow::Error),
}

pub(super) struct Running {
    pub address: SocketAddr,
    /// Bound at the start, unless the port is shared with an earlier relay.
    pub sole_listener: Option<Listener>,
    pub hands_over: bool,
    pub drain: Duration,
    /// The rules before anything is known of the cluster.
    pub rules: Ruleset,
    pub firewall: Firewall,
    pub fault: Fault,
    pub routes: Arc<Routes>,
    pub owner: Option<Arc<Owner>>,
    pub forwarder: Arc<Forwarder>,
    pub watches: JoinSet<()>,
    pub accepting: JoinSet<()>,
    /// Closes the listener.
    pub closing: CancellationToken,
    pub connections: TaskTracker,
}

impl Running {
    /// Accepts connections and keeps the rules. The listener stays open when this returns.
    pub(super) async fn serve(&mut self, shutdown: impl Future<Output = ()>) -> Stop {
        let owner = self.owner.as_deref();
        let mut stop = pin!(reason_to_stop(shutdown, owner, &mut self.watches));
        let listener = match self.sole_listener.take() {
            Some(listener) => listener,
            // The kernel sends connections to a shared port as soon as it is bound, so the directory must load first.
            None => tokio::select! {
                listener = self.routes.loaded().then(|()| share_port(self.address, "--port", OTHER_RELAY)) => listener,
                why = &mut stop => return why,
            },
        };
        let listener = match listener.transparent() {
            Ok(listener) => listener,
            Err(error) => return Stop::Failure(error),
        };
        info!(address = %listener.address(), backend = %self.firewall, "relaying");
        let rules = Ruleset { port: listener.address().port(), ..std::mem::take(&mut self.rules) };
        let accepting = &mut self.accepting;
        accepting.spawn(self.forwarder.clone().accept_from(listener, self.connections.clone(), self.closing.clone()));
        let stop = async {
            tokio::select! {
                why = stop => why,
                ended = accepting.join_next() => Stop::Failure(anyhow!("the listener ended: {ended:?}")),
            }
        };
        Keeper::new(&self.firewall, &self.routes, &self.fault, owner, rules).run_until(stop).await
    }
}

async fn reason_to_stop(shutdown: impl Future<Output = ()>, owner: Option<&Owner>, watches: &mut JoinSet<()>) -> Stop {
    tokio::select! {
        () = shutdown => Stop::Signal,
        Some(()) = OptionFuture::from(owner.map(Owner::deleted)) => Stop::Uninstall,
        Some(()) = OptionFuture::from(owner.map(Owner::disowned)) => Stop::Disowned,
        ended = watches.join_next() => Stop::Failure(anyhow!("a watch ended: {ended:?}")),
    }
}
