//! Applying the access rules to a request that its caller has the right to make.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use clap::ValueEnum;
use http::StatusCode;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::auth::{Permit, Revocation, Target};
use crate::config::{self, AccessKind, AccessRule};
use crate::exchange::PortGuard;
use crate::https::Cause;
use crate::nodes::{Directory, Node};
use crate::status::RulesStatus;
use crate::telemetry::{Metrics, printable};
use crate::wire::NodeName;
use crate::wire::diagnosis::Code;

/// An open stream ends this soon after a rule has come to forbid it.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

/// Why the rules refuse a request.
#[derive(Debug, thiserror::Error)]
pub(super) enum RuledOut {
    #[error("the access rule \"{}\" does not allow {kind} on node {node}", printable(.rule))]
    Kind { rule: String, kind: AccessKind, node: NodeName },
    #[error("port {port} on node {node} may be edgecore's own, and so a way round the access rule \"{}\"", printable(.rule))]
    Port { rule: String, port: u16, node: NodeName },
    #[error("the access rules have not loaded, so nothing is allowed; `edgegate doctor` says why")]
    Unknown,
}

impl Cause for RuledOut {
    fn status(&self) -> StatusCode {
        StatusCode::FORBIDDEN
    }

    fn code(&self) -> Option<Code> {
        Some(if let Self::Unknown = self { Code::NotReady } else { Code::RuleForbids })
    }
}

/// The rules that are in force, which can be replaced at any time.
pub(crate) struct AccessRules {
    rules: ArcSwapOption<Vec<AccessRule>>,
    /// Why the latest rules were not taken.
    fault: ArcSwapOption<String>,
    edge: config::Edge,
    directory: Arc<Directory>,
    metrics: Arc<Metrics>,
}

impl AccessRules {
    /// Starts with `rules`. Without them it allows nothing until some are offered.
    pub(crate) fn new(
        rules: Option<Vec<AccessRule>>,
        edge: config::Edge,
        directory: Arc<Directory>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            rules: ArcSwapOption::from_pointee(rules),
            fault: ArcSwapOption::empty(),
            edge,
            directory,
            metrics,
        })
    }

    /// Takes the rules if they have loaded, and otherwise keeps the last good ones and says so.
    pub(crate) fn offer(&self, loaded: anyhow::Result<Vec<AccessRule>>, source: &str) {
        Metrics::count_result(&self.metrics.reloads, &loaded);
        let fault = loaded.as_ref().err().map(|error| {
            let outcome = if self.are_loaded() { "The earlier ones stay in force" } else { "Nothing is allowed" };
            format!("the access rules in {source} cannot be used: {error:#}. {outcome}")
        });
        fault.iter().for_each(|fault| warn!("{fault}"));
        self.fault.store(fault.map(Arc::new));
        if let Ok(rules) = loaded {
            info!("the access rules in {source} are in force, {} in all", rules.len());
            self.rules.store(Some(Arc::new(rules)));
        }
    }

    /// Says whether there are rules, if only an empty list.
    pub(crate) fn are_loaded(&self) -> bool {
        self.rules.load().is_some()
    }

    /// Returns why the latest rules were not taken.
    pub(crate) fn fault(&self) -> Option<String> {
        self.fault.load().as_deref().cloned()
    }

    /// Returns what is wrong with the rules.
    pub(crate) fn status(&self) -> RulesStatus {
        let (rules, nodes) = (self.rules.load_full().unwrap_or_default(), self.directory.nodes());
        let unused = rules.iter().filter(|rule| !nodes.iter().any(|node| covers(rule, &node.name, Some(node))));
        RulesStatus { fault: self.fault(), covering_no_node: unused.map(|rule| rule.name.clone()).collect() }
    }

    /// Returns the names of the rules that cover a node, and what they all allow, unless there is none.
    pub(crate) fn on(&self, node: &Node) -> (Vec<String>, Option<Vec<String>>) {
        let Some(rules) = self.rules.load_full() else { return (Vec::new(), Some(Vec::new())) };
        let covering: Vec<_> = rules.iter().filter(|rule| covers(rule, &node.name, Some(node))).collect();
        let kinds =
            AccessKind::value_variants().iter().filter(|kind| covering.iter().all(|it| it.allow.contains(kind)));
        let allows = (!covering.is_empty()).then(|| kinds.map(ToString::to_string).collect());
        (covering.iter().map(|rule| rule.name.clone()).collect(), allows)
    }

    /// Returns a permit that also ends when a rule comes to forbid it, and the guard for the ports that it forwards to.
    pub(super) fn admit(
        self: &Arc<Self>,
        permit: Permit,
        kind: AccessKind,
    ) -> Result<(Permit, Arc<Admitted>), RuledOut> {
        let admitted =
            Arc::new(Admitted { rules: self.clone(), node: permit.node().clone(), kind, own_port: 0.into() });
        if let Target::NodePort(port) | Target::PodPort { port, .. } = permit.target() {
            admitted.note_port(*port);
        }
        admitted.check()?;
        let watched = admitted.clone();
        Ok((permit.until(move || Box::pin(watched.clone().withdrawal())), admitted))
    }
}

fn covers(rule: &AccessRule, name: &NodeName, node: Option<&Node>) -> bool {
    rule.covers(name, |key, value| node.is_some_and(|node| node.labels.has(key, value)))
}

/// One request that the rules have allowed so far.
pub(super) struct Admitted {
    rules: Arc<AccessRules>,
    node: NodeName,
    kind: AccessKind,
    /// One of edgecore's own ports that it has asked for, or else 0.
    own_port: AtomicU16,
}

impl Admitted {
    /// A pod on the host's network shares edgecore's loopback. Which pod that is can change, so every pod counts.
    fn note_port(&self, port: u16) {
        if self.rules.edge.is_own_port(&self.node, port) {
            self.own_port.store(port, Relaxed);
        }
    }

    /// Every rule that covers the node must allow the access, so a label that an edge adds gains it nothing.
    fn check(&self) -> Result<(), RuledOut> {
        let Self { node, kind, .. } = self;
        let (rules, listed) = (self.rules.rules.load(), self.rules.directory.node(node.as_str()));
        for rule in rules.as_ref().ok_or(RuledOut::Unknown)?.iter().filter(|it| covers(it, node, listed.as_deref())) {
            if !rule.allow.contains(kind) {
                return Err(RuledOut::Kind { rule: rule.name.clone(), kind: *kind, node: node.clone() });
            }
            if let port @ 1.. = self.own_port.load(Relaxed)
                && !rule.allows_all_that_edged_serves()
            {
                return Err(RuledOut::Port { rule: rule.name.clone(), port, node: node.clone() });
            }
        }
        Ok(())
    }

    /// Checks a port that a port-forward asks for.
    pub(super) fn check_port(&self, port: u16) -> Result<(), RuledOut> {
        self.note_port(port);
        self.check()
    }

    /// Counts a port-forward whose ports cannot be read as one to edged's.
    pub(super) fn check_any_port(&self) -> Result<(), RuledOut> {
        self.check_port(self.rules.edge.port_of(&self.node))
    }

    async fn withdrawal(self: Arc<Self>) -> Revocation {
        loop {
            sleep(RECHECK_EVERY).await;
            if let Err(ruled_out) = self.check() {
                return Revocation::Withdrawn(ruled_out.to_string());
            }
        }
    }
}

impl PortGuard for Admitted {
    fn admit(&self, port: u16) -> Result<(), Revocation> {
        self.check_port(port).map_err(|ruled_out| Revocation::Withdrawn(ruled_out.to_string()))
    }
}
