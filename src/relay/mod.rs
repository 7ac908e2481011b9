//! The relay: keeps a host's packet rules, and carries the connections that they redirect to a gateway.

mod balance;
mod capture;
mod conntrack;
mod firewall;
mod heartbeat;
mod hop;
mod introduction;
mod keeper;
mod listener;
mod metrics;
mod owner;
mod port;
mod routes;
mod running;
mod settings;
mod start;
mod steering_watch;
mod stop;
mod takeover;
mod tunnel;

use std::pin::pin;

use anyhow::anyhow;
pub(crate) use firewall::remove_rules;
pub(crate) use settings::Relay;

use self::running::Stop;
use crate::kube::Cluster;

impl Relay {
    /// Runs the relay until `shutdown`, and then drains it.
    pub(crate) async fn run_until(self, cluster: Cluster, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let mut shutdown = pin!(shutdown);
        let mut relay = self.start(&cluster).await?;
        let ended = match relay.serve(&mut shutdown).await {
            Stop::Signal => relay.drain().await,
            Stop::Uninstall => relay.uninstall(shutdown).await,
            Stop::Disowned => {
                relay.drain().await.and(Err(anyhow!("the API server no longer accepts the relay's token")))
            }
            Stop::Failure(error) => relay.drain().await.and(Err(error)),
        };
        // A watch that was still at work when the runtime drops its connection would report the API server lost.
        relay.watches.shutdown().await;
        ended
    }
}
