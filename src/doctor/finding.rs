//! What `doctor` says about one hop, and about one node.

use std::fmt;

use serde::Serialize;

use crate::wire::NodeName;
use crate::wire::diagnosis::Diagnosis;

/// The cause for a node that is away, which is no fault of the install.
pub(super) const OFFLINE: &str = "offline";
pub(super) const FLAPPING: &str = "flapping";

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

    /// Makes a finding about a hop that `doctor` may not look at.
    pub(crate) fn not_checked(why: impl fmt::Display) -> Self {
        Self::unseen(format!("not checked: {why}"))
    }

    /// Makes a finding about a fault.
    pub(crate) fn broken(cause: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Broken, cause: Some(cause), detail: detail.into(), fix: Some(fix.into()) }
    }

    /// Makes a finding about a fault that a gateway has explained.
    pub(crate) fn diagnosed(cause: &'static str, Diagnosis { detail, fix, .. }: Diagnosis) -> Self {
        Self::broken(cause, detail, format!("{}.", fix.as_deref().unwrap_or("The gateway's log says more")))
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
    /// Whether `doctor` had the right to make that request.
    pub tried: bool,
    pub(super) hops: Vec<Hop>,
}

impl NodeReport {
    /// Makes the report, and names the cause that comes first. `answers` is `None` for a node that was not tried.
    pub(crate) fn new(node: NodeName, answers: Option<bool>, workloads: &[Hop], hops: Vec<Hop>) -> Self {
        Self {
            node,
            cause: culprit(workloads, &hops).and_then(|hop| hop.finding.cause),
            answers: answers == Some(true),
            tried: answers.is_some(),
            hops,
        }
    }
}

pub(super) fn first_broken(hops: &[Hop]) -> Option<&Hop> {
    hops.iter().find(|hop| hop.finding.is_broken())
}

/// A broken workload comes before whatever it breaks on a node's path.
pub(super) fn culprit<'a>(workloads: &'a [Hop], hops: &'a [Hop]) -> Option<&'a Hop> {
    first_broken(hops).map(|own| first_broken(workloads).unwrap_or(own))
}
