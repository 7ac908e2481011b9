//! What `doctor` prints.

use std::fmt;

use serde::Serialize;

use crate::nodes::NodeName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warning,
    Broken,
    /// The request did not get this far, or it cannot be seen from here.
    Unseen,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub status: Status,
    /// A stable name, for scripts.
    pub cause: Option<&'static str>,
    pub detail: String,
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(detail: impl Into<String>) -> Self {
        Self { status: Status::Ok, cause: None, detail: detail.into(), fix: None }
    }

    pub fn unseen(detail: impl Into<String>) -> Self {
        Self { status: Status::Unseen, ..Self::ok(detail) }
    }

    pub fn broken(cause: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Broken, cause: Some(cause), detail: detail.into(), fix: Some(fix.into()) }
    }

    pub fn warning(cause: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Warning, ..Self::broken(cause, detail, fix) }
    }

    /// A fault that does not explain the failure at hand is only a warning.
    pub fn broken_only_if(self, explains: bool) -> Self {
        Self { status: if explains { Status::Broken } else { Status::Warning }, ..self }
    }
}

#[derive(Debug, Serialize)]
pub struct Hop {
    pub hop: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Debug, Serialize)]
pub struct NodeReport {
    node: NodeName,
    /// That of the first broken hop.
    cause: Option<&'static str>,
    hops: Vec<Hop>,
}

impl NodeReport {
    pub fn new(node: NodeName, hops: Vec<Hop>) -> Self {
        Self { node, cause: first_broken(&hops).and_then(|hop| hop.finding.cause), hops }
    }
}

fn first_broken(hops: &[Hop]) -> Option<&Hop> {
    hops.iter().find(|hop| hop.finding.status == Status::Broken)
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub ok: bool,
    nodes: Vec<NodeReport>,
    more_nodes: bool,
}

impl Report {
    pub fn new(nodes: Vec<NodeReport>, more_nodes: bool) -> Self {
        Self { ok: nodes.iter().all(|node| node.cause.is_none()), nodes, more_nodes }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.nodes.iter().try_for_each(|node| writeln!(f, "{node}"))?;
        let broken = self.nodes.iter().filter(|node| node.cause.is_some()).count();
        write!(f, "{broken} of {} edge nodes have a fault.", self.nodes.len())?;
        match self.more_nodes {
            true => f.write_str(" There are more; name one to examine it."),
            false => Ok(()),
        }
    }
}

impl fmt::Display for NodeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.node)?;
        for Hop { hop, finding } in &self.hops {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Broken => "BROKEN",
                Status::Unseen => "unseen",
            };
            writeln!(f, "  {status:8} {hop:13} {}", finding.detail)?;
            if let (Status::Warning, Some(fix)) = (finding.status, &finding.fix) {
                writeln!(f, "  {:22} {fix}", "")?;
            }
        }
        match first_broken(&self.hops) {
            Some(Hop { hop, finding: Finding { cause: Some(cause), fix: Some(fix), .. } }) => {
                writeln!(f, "  First broken hop: {hop} ({cause})\n  Fix: {fix}")
            }
            _ => Ok(()),
        }
    }
}
