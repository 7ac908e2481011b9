//! Keeps the packet rules in step with the cluster, and repairs them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use tracing::{debug, info, warn};

use super::capture::rules::{Difference, Ruleset};
use super::firewall::{Firewall, filters_bridges};
use super::owner::Owner;
use super::routes::Routes;
use super::steering_watch::{Plans, SteeringWatch};
use crate::nodes::Subscription;
use crate::reach::ReachAddresses;
use crate::telemetry::warn_throttled;
use crate::wire::{Address, NodeName};

const UPKEEP_EVERY: Duration = Duration::from_secs(2);
/// A check is cheap because it only samples the set of targets. This repairs what it can miss.
const REWRITE_EVERY: Duration = Duration::from_mins(5);
/// Gathers a burst of changes into one write.
const DEBOUNCE: Duration = Duration::from_millis(20);

/// Why the rules are not in force, or `None` while they are.
pub(super) type Fault = watch::Sender<Option<String>>;

pub(super) struct Keeper<'a> {
    firewall: &'a Firewall,
    routes: &'a Routes,
    fault: &'a Fault,
    owner: Option<&'a Owner>,
    rules: Ruleset,
    /// `None` until a write has succeeded, and again after one has failed.
    written: Option<Instant>,
    checked: Instant,
}

enum Wake {
    /// The targets at these addresses may have changed.
    Addresses(BTreeSet<IpAddr>),
    AllAddresses,
    Steering,
    Check,
    Upkeep,
}

impl<'a> Keeper<'a> {
    pub(super) fn new(
        firewall: &'a Firewall,
        routes: &'a Routes,
        fault: &'a Fault,
        owner: Option<&'a Owner>,
        rules: Ruleset,
    ) -> Self {
        Self { firewall, routes, fault, owner, rules, written: None, checked: Instant::now() }
    }

    /// Stops only between writes, so that none can land after the rules are removed.
    pub(super) async fn run_until<Why>(mut self, stop: impl Future<Output = Why>) -> Why {
        let mut stop = pin!(stop);
        // Until the cluster's state has loaded, the rules that an earlier relay left stay as they are.
        tokio::select! {
            biased;
            why = &mut stop => return why,
            () = self.routes.loaded() => {}
        }
        let mut changes = Watched::new(self.routes);
        let mut replicas = self.routes.directory.replicas();
        let mut plans = self.routes.steering_watch.as_ref().map(SteeringWatch::plans);
        let mut upkeep = interval(UPKEEP_EVERY);
        upkeep.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.update_steering(plans.as_mut());
        self.upkeep().await;
        loop {
            let wake = tokio::select! {
                biased;
                why = &mut stop => return why,
                _ = upkeep.tick() => Wake::Upkeep,
                () = self.firewall.check_is_due(self.checked), if self.written.is_some() => Wake::Check,
                Some(()) = OptionFuture::from(plans.as_mut().map(Plans::changed)) => Wake::Steering,
                Ok(()) = replicas.changed() => Wake::AllAddresses,
                changed = changes.next() => Wake::Addresses(changed),
            };
            if !matches!(wake, Wake::Check | Wake::Upkeep) {
                sleep(DEBOUNCE).await;
            }
            match wake {
                Wake::Addresses(changed) => self.amend(changed.into_iter().chain(changes.take()).collect()).await,
                Wake::AllAddresses => self.amend(self.all_addresses()).await,
                Wake::Steering if self.update_steering(plans.as_mut()) => self.rewrite_all().await,
                Wake::Steering => {}
                Wake::Check => self.check().await,
                Wake::Upkeep => self.upkeep().await,
            }
        }
    }

    /// Says whether the steering has changed.
    fn update_steering(&mut self, plans: Option<&mut Plans>) -> bool {
        let steering = plans.map(Plans::current);
        let has_changed = steering != self.rules.steering;
        self.routes.steering.store(steering.clone().map(Arc::new));
        self.rules.steering = steering;
        has_changed
    }

    async fn upkeep(&mut self) {
        let have_ranges_moved =
            OptionFuture::from(self.routes.reach.as_ref().map(ReachAddresses::refresh_cloud_ranges)).await;
        let filtered_bridges = std::mem::replace(&mut self.rules.filters_bridges, filters_bridges());
        if filtered_bridges != self.rules.filters_bridges || self.written.is_none_or(|it| it.elapsed() >= REWRITE_EVERY)
        {
            return self.rewrite_all().await;
        }
        if have_ranges_moved == Some(true) {
            self.amend(self.all_addresses()).await;
        }
    }

    async fn check(&mut self) {
        self.checked = Instant::now();
        if !self.firewall.is_intact(&self.rules).await {
            match self.owner.is_some_and(Owner::is_rolling) {
                true => info!("the rules differ from ours, as they may during a rollout; writing them again"),
                false => warn!("the rules were changed by someone else; repairing them"),
            }
            self.rewrite().await;
        }
    }

    fn all_addresses(&self) -> BTreeSet<IpAddr> {
        self.routes.facts().addresses().into_iter().chain(self.rules.targets.iter().map(SocketAddr::ip)).collect()
    }

    fn update_targets(&mut self, stale: BTreeSet<IpAddr>) -> Difference {
        let facts = self.routes.facts();
        for (node, port) in stale.iter().flat_map(|ip| facts.left_out_at(*ip)) {
            warn_throttled!(self.routes.warnings, %node, "its kubelet port {port} is outside --ports, and is not captured");
        }
        self.rules.update(stale, |ip| facts.targets_at(ip))
    }

    async fn amend(&mut self, stale: BTreeSet<IpAddr>) {
        let difference = self.update_targets(stale);
        if difference.is_empty() || self.written.is_none() {
            return;
        }
        match self.firewall.amend(&difference).await {
            Ok(()) => self.log_write(difference.added.len() + difference.removed.len()),
            Err(_) => self.rewrite().await,
        }
    }

    async fn rewrite_all(&mut self) {
        self.update_targets(self.all_addresses());
        self.rewrite().await;
    }

    async fn rewrite(&mut self) {
        let began = Instant::now();
        if let Err(error) = self.firewall.apply(&self.rules).await {
            let fault = format!("cannot write the rules: {error:#}");
            if self.fault.send_replace(Some(fault.clone())).as_ref() != Some(&fault) {
                warn!("{fault}; retrying");
            }
            self.written = None;
            return;
        }
        self.firewall.remove_others().await;
        self.fault.send_replace(None);
        match self.written.replace(began) {
            Some(_) => self.log_write(self.rules.targets.len()),
            None => info!("capturing {} addresses and ports", self.rules.targets.len()),
        }
    }

    fn log_write(&self, count: usize) {
        debug!("capturing {} addresses and ports, after writing {count}", self.rules.targets.len());
    }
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
        let addresses = routes.directory.address_changes();
        let nodes = routes.directory.changes();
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
