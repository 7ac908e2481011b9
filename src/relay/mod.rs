//! The relay: carries a connection's original destination to the gateway that holds its tunnel.

mod firewall;
mod hop;
mod iptables;
mod nftables;
mod program;
mod routes;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;
use tracing::{debug, info, warn};

pub use firewall::Backend;
pub use program::run as run_program;
pub use routes::Policy;

use self::firewall::{Firewall, Ruleset};
use self::routes::Routes;
use crate::cluster::{Cluster, TunnelPorts, feed_directory};
use crate::net::{Listener, raise_descriptor_limit};
use crate::nodes::{Directory, NamePolicy};
use crate::telemetry::Throttle;

const CHECK_EVERY: Duration = Duration::from_secs(2);
/// The check is cheap because it only samples the set. This repairs what it can miss.
const REWRITE_EVERY: Duration = Duration::from_mins(5);
/// Gathers a burst of changes into one write.
const DEBOUNCE: Duration = Duration::from_millis(20);
const DRAIN: Duration = Duration::from_secs(5);

pub struct Relay {
    pub backend: Backend,
    pub port: u16,
    pub host_addresses: Vec<IpAddr>,
    pub names: NamePolicy,
    pub policy: Policy,
}

impl Relay {
    pub async fn run_until(self, cluster: Cluster, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        raise_descriptor_limit();
        // Holding the port first keeps a second relay away from the first one's rules.
        let listener = Listener::bind((Ipv6Addr::UNSPECIFIED, self.port).into(), "--port", "Stop the other relay")?;
        let firewall = Firewall::find(self.backend).await?;
        info!(address = %listener.address(), backend = %firewall, "relaying");
        let (ports, record) = watch::channel(TunnelPorts::new());
        let routes = Arc::new(Routes {
            directory: Arc::new(Directory::new(self.names)),
            record,
            policy: self.policy,
            complaints: Throttle::default(),
        });
        let rules =
            Ruleset { targets: [].into(), port: listener.address().port(), host_addresses: self.host_addresses };
        let connections = TaskTracker::new();
        // It serves on meanwhile: taking the rules away would break the open connections too.
        let draining = async {
            shutdown.await;
            connections.close();
            timeout(DRAIN, connections.wait()).await.ok();
        };
        let feeding = tokio::spawn(feed_directory(cluster, routes.directory.clone(), ports));
        let accepting = tokio::spawn(hop::accept_from(listener, routes.clone(), connections.clone()));
        let kept = tokio::select! {
            kept = keep_rules(&firewall, &routes, rules, draining) => kept,
            ended = feeding => Err(anyhow::anyhow!("the node watch ended: {ended:?}")),
            ended = accepting => Err(anyhow::anyhow!("the listener ended: {ended:?}")),
        };
        kept.and(firewall.remove().await.context("cannot remove the rules"))
    }
}

/// Stops only between writes, so that none can land after the rules are removed.
async fn keep_rules(
    firewall: &Firewall,
    routes: &Routes,
    mut rules: Ruleset,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = std::pin::pin!(stop);
    // Until then, the rules that a killed relay left stay as they are.
    tokio::select! {
        () = routes.directory.completed() => {}
        () = &mut stop => return Ok(()),
    }
    let (mut changes, mut record) = (routes.directory.changes(), routes.record.clone());
    rules.targets = routes.targets();
    firewall.apply(&rules).await.context("cannot install the rules")?;
    info!("capturing {} addresses and ports", rules.targets.len());
    let (mut written, mut checks) = (Some(Instant::now()), tokio::time::interval(CHECK_EVERY));
    checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let changed = tokio::select! {
            () = &mut stop => return Ok(()),
            _ = changes.recv() => true,
            _ = record.changed() => true,
            _ = checks.tick() => false,
        };
        if changed {
            sleep(DEBOUNCE).await;
            changes = changes.resubscribe();
            let targets = routes.targets();
            if targets == rules.targets {
                continue;
            }
            rules.targets = targets;
        } else if written.is_some_and(|when| when.elapsed() < REWRITE_EVERY) {
            if firewall.is_intact(&rules).await {
                continue;
            }
            warn!("the rules were changed by someone else; repairing them");
        }
        let applied =
            firewall.apply(&rules).await.inspect_err(|error| warn!("cannot write the rules: {error:#}; retrying"));
        written = applied.ok().map(|()| Instant::now());
        debug!("capturing {} addresses and ports", rules.targets.len());
    }
}
