//! What `doctor` prints.

use std::fmt;

use serde::Serialize;

use super::fleet::{EdgeStreamJob, OFFLINE, write_groups};
use crate::wire::NodeName;

/// How a hop fares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Ok,
    Warning,
    Broken,
    /// The request did not get this far, or it cannot be seen from here.
    Unseen,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Broken => "BROKEN",
            Self::Unseen => "unseen",
        })
    }
}

/// What `doctor` says about one hop.
#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub status: Status,
    /// A stable name, for scripts.
    pub cause: Option<&'static str>,
    pub detail: String,
    pub fix: Option<String>,
}

impl Finding {
    /// Makes a finding about a hop that works.
    pub(crate) fn ok(detail: impl Into<String>) -> Self {
        Self { status: Status::Ok, cause: None, detail: detail.into(), fix: None }
    }

    /// Makes a finding about a hop that cannot be judged.
    pub(crate) fn unseen(detail: impl Into<String>) -> Self {
        Self { status: Status::Unseen, ..Self::ok(detail) }
    }

    /// Makes a finding about a fault.
    pub(crate) fn broken(cause: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Broken, cause: Some(cause), detail: detail.into(), fix: Some(fix.into()) }
    }

    /// Makes a finding about a fault that lets requests through.
    pub(crate) fn warning(cause: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Warning, ..Self::broken(cause, detail, fix) }
    }

    /// Lowers a fault to a warning unless it explains the failure at hand.
    #[expect(clippy::fn_params_excessive_bools, reason = "it is given a condition, and never a literal")]
    pub(crate) fn broken_only_if(self, explains: bool) -> Self {
        Self { status: if self.is_broken() && !explains { Status::Warning } else { self.status }, ..self }
    }

    /// Says whether this is a fault and not only a warning.
    pub(crate) fn is_broken(&self) -> bool {
        self.status == Status::Broken
    }
}

/// One step of the examination, with its finding.
#[derive(Debug, Serialize)]
pub(crate) struct Hop {
    pub hop: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

/// The findings on the way to one node.
#[derive(Debug, Serialize)]
pub(crate) struct NodeReport {
    pub node: NodeName,
    /// That of the first broken hop.
    pub cause: Option<&'static str>,
    /// Whether a request through the API server works.
    pub answers: bool,
    pub(super) hops: Vec<Hop>,
}

impl NodeReport {
    /// Makes the report, and names the cause that comes first.
    #[expect(clippy::fn_params_excessive_bools, reason = "it is given a condition, and never a literal")]
    pub(crate) fn new(node: NodeName, answers: bool, workloads: &[Hop], hops: Vec<Hop>) -> Self {
        Self { node, cause: culprit(workloads, &hops).and_then(|hop| hop.finding.cause), answers, hops }
    }
}

fn first_broken(hops: &[Hop]) -> Option<&Hop> {
    hops.iter().find(|hop| hop.finding.is_broken())
}

/// A broken workload comes before whatever it breaks on a node's path.
fn culprit<'a>(workloads: &'a [Hop], hops: &'a [Hop]) -> Option<&'a Hop> {
    first_broken(hops).map(|own| first_broken(workloads).unwrap_or(own))
}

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
        }
        let broken = self.nodes.iter().filter(|node| node.cause.is_some()).count();
        match self.nodes.len() {
            0 => f.write_str("There is no edge node to try.")?,
            all => write!(f, "{broken} of {all} edge nodes have a fault.")?,
        }
        match self.nodes.iter().filter(|node| node.hops.iter().any(|it| it.finding.cause == Some(OFFLINE))).count() {
            0 => {}
            offline => write!(f, " Offline, which is no fault of the install: {offline}.")?,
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
