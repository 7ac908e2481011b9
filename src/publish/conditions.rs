//! Writes the condition `EdgeTunnelUnavailable` on Nodes that have no tunnel. The publisher writes it for those that have one.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::events::node_reference;
use super::no_gateway::mark_unknown;
use super::outage::{Duties, Part, condition_for};
use super::write::{NodeWrite, SECOND, WRITES_A_SECOND};
use crate::config::{self, Port};
use crate::kube::{Cluster, record_warning};
use crate::local::is_local_address;
use crate::nodes::{Directory, Node, Reason, TunnelCondition};
use crate::telemetry::{Metrics, Throttle, timestamp, warn_throttled};
use crate::tunnel::Registry;
use crate::wire::NodeName;

/// A break that is shorter than this writes nothing.
const DAMPING: Duration = Duration::from_secs(20);
/// How long the last gateway spends on the conditions when it stops.
const FAREWELL: Duration = Duration::from_secs(2);

/// Reports the outages that last.
pub(crate) struct Conditions {
    pub cluster: Cluster,
    pub directory: Arc<Directory>,
    pub tunnels: Arc<Registry>,
    pub settings: config::Cluster,
    pub metrics: Arc<Metrics>,
}

impl Conditions {
    /// Follows the tunnels, the Nodes and the gateways for ever.
    pub(crate) async fn run(self: Arc<Self>) {
        self.directory.completed().await;
        let mut nodes = self.directory.changes();
        let mut tunnels = self.tunnels.changes();
        let mut replicas = self.directory.replicas();
        replicas.mark_changed();
        let mut ticks = interval(SECOND);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut sweep = Sweep {
            duties: self.duties(),
            noticed: BTreeMap::new(),
            unwritten: HashMap::new(),
            overruled: HashMap::new(),
        };
        let warnings = Throttle::default();
        loop {
            let changed: Vec<_> = tokio::select! {
                changed = nodes.next() => changed.into_iter().collect(),
                changed = tunnels.next() => changed.into_iter().collect(),
                Ok(()) = replicas.changed() => self.with_new_duties(&mut sweep),
                _ = ticks.tick(), if !sweep.noticed.is_empty() => self.write_due(&mut sweep, &warnings).await,
            };
            changed.into_iter().for_each(|name| self.look_at(name, &mut sweep));
        }
    }

    /// Sets the condition of this gateway's nodes to `Unknown`, unless another gateway is there to take them.
    pub(crate) async fn leave(&self) {
        let duties = self.duties();
        if self.directory.replicas().borrow().ready().all(|ip| duties.own.contains(&ip)) {
            let is_ours = |node: &Node| duties.part(node) == Part::Holder;
            timeout(FAREWELL, mark_unknown(&self.cluster, &self.directory, is_ours, Duration::ZERO, &self.metrics))
                .await
                .ok();
        }
    }

    fn with_new_duties(&self, sweep: &mut Sweep) -> Vec<NodeName> {
        sweep.duties = self.duties();
        sweep.overruled.clear();
        self.directory.names()
    }

    fn duties(&self) -> Duties {
        let replicas = self.directory.replicas().borrow().clone();
        let local = replicas.all().map(|replica| replica.ip).filter(|ip| is_local_address(*ip));
        let own = self.settings.advertise_address.map_or_else(|| local.collect(), |advertised| vec![advertised]);
        Duties::new(own, self.settings.kubelet_port.map(Port::get), &replicas)
    }

    fn look_at(&self, name: NodeName, sweep: &mut Sweep) {
        let node = self.directory.node(name.as_str());
        // A gateway that is not ready can still have tunnels. It shows that by putting its condition back.
        if let Some((node, (holder, since))) = node.as_ref().zip(sweep.overruled.get(&name))
            && node.holder.is_some_and(|it| it.address == Some(*holder))
            && node.is_said_connected()
            && node.condition.as_ref().is_some_and(|it| it.since > *since)
        {
            sweep.duties.leave_alone(*holder);
        }
        match node {
            Some(node) if node.keeps_conditions() => drop(sweep.unwritten.remove(&name)),
            Some(_) if let Ok(session) = self.tunnels.session(&name) => {
                sweep.unwritten.insert(name.clone(), TunnelCondition::connected(session.since));
            }
            Some(_) => {}
            None => drop(sweep.unwritten.remove(&name)),
        }
        match self.outdated(&name, sweep, SystemTime::now()) {
            Some(_) => drop(sweep.noticed.entry(name).or_insert_with(SystemTime::now)),
            None => drop(sweep.noticed.remove(&name)),
        }
    }

    fn outdated(&self, name: &NodeName, sweep: &Sweep, noticed: SystemTime) -> Option<Change> {
        let absence = self.tunnels.session(name).err()?;
        let node = self.directory.node(name.as_str())?;
        let current = if node.keeps_conditions() { node.condition.as_ref() } else { sweep.unwritten.get(name) };
        let part = sweep.duties.part(&node);
        let renamed = || current.filter(|_| node.has_former_condition && part != Part::Bystander).cloned();
        let new = condition_for(current, &absence, part, noticed).or_else(renamed)?;
        Some(Change {
            is_new_outage: new.reason != Reason::NeverConnected
                && current.is_none_or(|old| !old.is_down() || old.since != new.since),
            since: absence.lost.map_or(noticed, |(when, _)| when.max(noticed)),
            node,
            new,
        })
    }

    /// Returns the nodes to look at again.
    async fn write_due(&self, sweep: &mut Sweep, warnings: &Throttle) -> Vec<NodeName> {
        let has_lasted = |since: &SystemTime| since.elapsed().is_ok_and(|age| age >= DAMPING);
        let old = sweep.noticed.iter().filter(|(_, noticed)| has_lasted(noticed));
        let due: Vec<_> = (old.map(|(name, noticed)| (name.clone(), self.outdated(name, sweep, *noticed))))
            .filter(|(_, change)| change.as_ref().is_none_or(|change| has_lasted(&change.since)))
            .take(WRITES_A_SECOND)
            .collect();
        let apply = async |Change { node, new, is_new_outage, .. }: &Change| {
            if node.keeps_conditions()
                && let Err(error) = NodeWrite::of(new.clone()).send(&self.cluster, node, &self.metrics).await
            {
                if !error.is_conflict() {
                    warn_throttled!(warnings, node = %node.name, "cannot write its condition: {error}");
                }
                return Some(node.name.clone());
            }
            if *is_new_outage {
                let message = format!("The node has had no tunnel since {}. {}", timestamp(new.since), new.message);
                record_warning(&self.cluster, node_reference(&node.name), "TunnelDown", &message).await;
            }
            None
        };
        let failed = join_all(due.iter().filter_map(|(_, change)| change.as_ref()).map(apply)).await;
        for (name, change) in due {
            sweep.noticed.remove(&name);
            if let Some(Change { node, new, .. }) = &change
                && sweep.duties.part(node) == Part::Substitute
            {
                sweep.overruled.extend(node.holder.and_then(|it| it.address).map(|ip| (name.clone(), (ip, new.since))));
            }
            sweep.unwritten.extend(change.filter(|it| !it.node.keeps_conditions()).map(|it| (name, it.new)));
        }
        failed.into_iter().flatten().collect()
    }
}

struct Sweep {
    duties: Duties,
    /// The nodes whose condition is outdated, and since when.
    noticed: BTreeMap<NodeName, SystemTime>,
    /// The conditions of the edges that would erase them. They still decide on Events.
    unwritten: HashMap<NodeName, TunnelCondition>,
    /// The holders that this gateway has spoken for, by node, and the time that it gave the outage.
    overruled: HashMap<NodeName, (IpAddr, SystemTime)>,
}

struct Change {
    node: Arc<Node>,
    new: TunnelCondition,
    since: SystemTime,
    is_new_outage: bool,
}
