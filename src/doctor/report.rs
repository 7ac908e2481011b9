//! What `doctor` prints.

use std::fmt;

use serde::Serialize;

use super::finding::{FLAPPING, Finding, Hop, NodeReport, OFFLINE, Status, culprit, first_broken};
use super::fleet::{EdgeStreamJob, write_groups};

/// All that `doctor` has found.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    pub ok: bool,
    pub(super) workloads: Vec<Hop>,
    pub nodes: Vec<NodeReport>,
    /// Whether there are edge nodes that were not examined.
    pub(super) more_nodes: bool,
    pub(super) config_update_job: Option<EdgeStreamJob>,
}

impl Report {
    /// Makes the report, which is `ok` if nothing is broken.
    pub(crate) fn new(workloads: Vec<Hop>, nodes: Vec<NodeReport>) -> Self {
        let ok = first_broken(&workloads).is_none() && nodes.iter().all(|node| node.cause.is_none());
        Self { ok, workloads, nodes, more_nodes: false, config_update_job: None }
    }
}

/// Several nodes are grouped by cause, except with `{:#}`.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        section(f, "Workloads", &self.workloads, first_broken(&self.workloads))?;
        if self.nodes.len() > 1 && !f.alternate() {
            write_groups(f, &self.nodes)?;
        } else {
            for node in &self.nodes {
                section(f, node.node.as_str(), &node.hops, culprit(&self.workloads, &node.hops))?;
            }
        }
        self.config_update_job.iter().try_for_each(|job| write!(f, "{job}"))?;
        if first_broken(&self.workloads).is_some() {
            f.write_str("A workload has a fault. ")?;
        } else if self.workloads.iter().any(|it| it.finding.status == Status::Ok) {
            f.write_str("No fault was found in the workloads. ")?;
        }
        let broken = self.nodes.iter().filter(|node| node.cause.is_some()).count();
        match self.nodes.len() {
            0 => f.write_str("There is no edge node to try.")?,
            all => write!(f, "{broken} of {all} edge nodes have a fault.")?,
        }
        for (cause, words) in [(OFFLINE, "Offline and not Ready"), (FLAPPING, "With a link that flaps")] {
            match self.nodes.iter().filter(|node| node.hops.iter().any(|it| it.finding.cause == Some(cause))).count() {
                0 => {}
                count => write!(f, " {words}: {count}.")?,
            }
        }
        match self.nodes.iter().filter(|node| !node.tried).count() {
            0 => {}
            untried => write!(f, " Not checked through the API server: {untried}.")?,
        }
        match self.more_nodes {
            true => f.write_str(" None got as far as a gateway, so the rest were not tried."),
            false => Ok(()),
        }
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, hops: &[Hop], culprit: Option<&Hop>) -> fmt::Result {
    writeln!(f, "{title}")?;
    for Hop { hop, finding } in hops {
        writeln!(f, "  {:8} {hop:13} {}", finding.status, finding.detail)?;
        if let (Status::Warning, Some(fix)) = (finding.status, &finding.fix) {
            writeln!(f, "  {:22} {fix}", "")?;
        }
    }
    if let Some(Hop { hop, finding: Finding { cause: Some(cause), fix: Some(fix), .. } }) = culprit {
        writeln!(f, "  First broken hop: {hop} ({cause})\n  Fix: {fix}")?;
    }
    writeln!(f)
}
