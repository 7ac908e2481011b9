//! How a relay stops: its connections end first, and then its rules go, unless another relay needs them.
//!
//! The rules have no time limit, because one would reopen cloudStream whenever a relay stayed down for long.

use std::time::Duration;

use anyhow::Context;
use futures::future::OptionFuture;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::owner::Owner;
use super::running::{OTHER_RELAY, Running};
use crate::net::Listener;
use crate::wire::proxy::Notice;

/// After the drain, how long the gateways get to end the remaining streams with the reason.
const LAST_WORDS: Duration = Duration::from_secs(5);

const SUCCESSOR_WAIT: Duration = Duration::from_secs(5);

/// Whether a newer relay runs on this host.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Successor {
    Running,
    None,
}

impl Running {
    /// Lets the open connections finish, for as long as `--drain` allows.
    pub(super) async fn drain(&mut self) -> anyhow::Result<()> {
        let last_call = CancellationToken::new();
        let successor = self.offer_port(&last_call).await;
        let drain = async {
            tokio::select! {
                () = sleep(self.drain) => {}
                Some(()) = OptionFuture::from(self.owner.as_deref().map(Owner::deleted)) => {}
            }
            last_call.cancel();
        };
        // With no successor, a tunnel that is let go would only come back here.
        let notice = if successor == Successor::Running { Notice::HandingOver } else { Notice::Draining };
        self.end_connections(notice, drain).await;
        last_call.cancel();
        match (&self.owner, successor) {
            (Some(owner), _) if owner.is_deleted() => self.clean_host().await?,
            (Some(owner), Successor::None) if owner.is_disowned().await && self.stays_alone().await => {
                self.clean_host().await?
            }
            (None, Successor::None) => self.firewall.remove().await.context("cannot remove the rules")?,
            _ => info!("leaving the rules to the relay that follows"),
        }
        Ok(())
    }

    /// Ends the connections at once, removes the rules, and waits to be stopped.
    pub(super) async fn uninstall(&self, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        self.fault.send_replace(Some("edgegate has been uninstalled".into()));
        self.end_connections(Notice::Draining, async {}).await;
        self.clean_host().await?;
        // A process that exited now would be started again.
        tokio::select! {
            () = shutdown => {}
            Some(()) = OptionFuture::from(self.owner.as_deref().map(Owner::recreated)) => {}
        }
        Ok(())
    }

    /// Closes the listener. If the port is then free, no newer relay has it, and this one goes on until `last_call`.
    async fn offer_port(&mut self, last_call: &CancellationToken) -> Successor {
        if !self.hands_over {
            return Successor::None;
        }
        self.closing.cancel();
        self.accepting.join_next().await;
        let Ok(listener) = Listener::bind(self.address, "--port", OTHER_RELAY).and_then(Listener::transparent) else {
            return Successor::Running;
        };
        self.accepting.spawn(self.forwarder.clone().accept_from(listener, self.connections.clone(), last_call.clone()));
        Successor::None
    }

    /// A token is refused after an uninstall, but also when its pod was deleted by force. A new relay then follows.
    async fn stays_alone(&self) -> bool {
        sleep(SUCCESSOR_WAIT).await;
        !self.hands_over || Listener::bind(self.address, "--port", OTHER_RELAY).is_ok()
    }

    /// Call it while the rules stand: taking them away breaks the open connections.
    async fn end_connections(&self, notice: Notice, drain: impl Future<Output = ()>) {
        self.connections.close();
        let draining = async {
            tokio::select! {
                _ = self.forwarder.keep_telling_gateways(notice) => {}
                () = drain => {}
            }
            // The gateways end the remaining streams with the reason. If the relay closed them, an exec would exit 0.
            timeout(LAST_WORDS, self.forwarder.keep_telling_gateways(Notice::Leaving)).await.ok();
        };
        tokio::select! {
            biased;
            () = self.connections.wait() => {}
            () = draining => {}
        }
    }

    async fn clean_host(&self) -> anyhow::Result<()> {
        let removed = self.firewall.remove().await.context("cannot remove the rules");
        self.firewall.remove_others().await;
        removed.inspect(|()| info!("edgegate has been uninstalled, so the rules are removed"))
    }
}
