//! Keeps the packet rules in step with the cluster, and repairs them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use futures::future::OptionFuture;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use tracing::{debug, info, warn};

use super::firewall::Firewall;
use super::links::on_link_ranges;
use super::routes::Routes;
use super::rules::Ruleset;
use crate::nodes::Subscription;
use crate::wire::{Address, NodeName};

const CHECK_EVERY: Duration = Duration::from_secs(2);
/// The check is cheap because it only samples the set. This repairs what it can miss.
const REWRITE_EVERY: Duration = Duration::from_mins(5);
/// Gathers a burst of changes into one write.
const DEBOUNCE: Duration = Duration::from_millis(20);

/// Stops only between writes, so that none can land after the rules are removed.
pub(super) async fn keep_rules(
    firewall: &Firewall,
    routes: &Routes,
    mut rules: Ruleset,
    is_capturing: &AtomicBool,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = pin!(stop);
    // Wait for the directory. Until then, any rules that a killed relay left stay as they are.
    tokio::select! {
        () = routes.loaded() => {}
        () = &mut stop => return Ok(()),
    }
    let (mut changes, mut record) = (Watched::new(routes), routes.record.clone());
    note_cloud_ranges(routes).await;
    rules.update(routes.addresses(), |ip| routes.targets_at(ip));
    firewall.apply(&rules).await.context("cannot install the rules")?;
    is_capturing.store(true, Ordering::Relaxed);
    info!("capturing {} addresses and ports", rules.targets.len());
    let (mut written, mut checks) = (Some(Instant::now()), interval(CHECK_EVERY));
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (stale, is_check) = tokio::select! {
            () = &mut stop => return Ok(()),
            changed = changes.next() => (Some(changed), false),
            Ok(()) = record.changed() => (None, false),
            _ = checks.tick() => (Some(BTreeSet::new()), true),
        };
        if !is_check {
            sleep(DEBOUNCE).await;
        }
        let is_rewrite_due = is_check && written.is_none_or(|when| when.elapsed() >= REWRITE_EVERY);
        let have_ranges_moved = is_check && note_cloud_ranges(routes).await;
        let stale = match stale.filter(|_| !is_rewrite_due && !have_ranges_moved) {
            Some(stale) => stale.into_iter().chain(changes.take()).collect(),
            None => routes.addresses().into_iter().chain(rules.targets.iter().map(std::net::SocketAddr::ip)).collect(),
        };
        let difference = rules.update(stale, |ip| routes.targets_at(ip));
        let mut needs_rewrite =
            is_rewrite_due || (!difference.is_empty() && firewall.amend(&difference).await.is_err());
        if is_check && !needs_rewrite && !firewall.is_intact(&rules).await {
            warn!("the rules were changed by someone else; repairing them");
            needs_rewrite = true;
        }
        if needs_rewrite {
            let applied = firewall.apply(&rules).await;
            written = applied
                .inspect_err(|error| warn!("cannot write the rules: {error:#}; retrying"))
                .ok()
                .map(|()| Instant::now());
        }
        if needs_rewrite || !difference.is_empty() {
            let count =
                if needs_rewrite { rules.targets.len() } else { difference.added.len() + difference.removed.len() };
            debug!("capturing {} addresses and ports, after writing {count}", rules.targets.len());
        }
    }
}

/// Says whether they have changed, as they do when they are first set.
async fn note_cloud_ranges(routes: &Routes) -> bool {
    let Some(reach) = routes.reach.as_ref().filter(|reach| reach.pods.is_complete()) else { return false };
    let on_link = on_link_ranges().await;
    reach.set_cloud_ranges(routes.directory.cloud_pod_ranges().into_iter().chain(on_link))
}

/// The addresses whose targets may have changed.
struct Watched<'a> {
    routes: &'a Routes,
    addresses: Subscription<Address>,
    /// A node's pods count as the cloud's until it is known as an edge.
    nodes: Subscription<NodeName>,
    pods: Option<Subscription<IpAddr>>,
}

impl<'a> Watched<'a> {
    fn new(routes: &'a Routes) -> Self {
        let (addresses, nodes) = (routes.directory.address_changes(), routes.directory.changes());
        Self { routes, addresses, nodes, pods: routes.reach.as_ref().map(|reach| reach.pods.changes()) }
    }

    async fn next(&mut self) -> BTreeSet<IpAddr> {
        tokio::select! {
            addresses = self.addresses.next() => addresses.iter().filter_map(Address::ip).collect(),
            Some(ips) = OptionFuture::from(self.pods.as_mut().map(Subscription::next)) => ips,
        }
    }

    /// Every change of a node also changes an address, so `next` need not wait for nodes.
    fn take(&mut self) -> BTreeSet<IpAddr> {
        let mut ips = self.pods.as_mut().map(Subscription::take).unwrap_or_default();
        ips.extend(self.addresses.take().iter().filter_map(Address::ip));
        for node in self.nodes.take() {
            ips.extend(self.routes.reach.iter().flat_map(|reach| reach.pods.ips_on(&node)));
        }
        ips
    }
}
