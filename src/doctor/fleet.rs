//! The findings about many nodes, grouped by cause so that they fit one screen.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Value, json};

use super::finding::{FLAPPING, Finding, NodeReport, OFFLINE, Status};
use crate::nodes::{NAMES_SHOWN, some_names};
use crate::wire::NodeName;

/// A job for more nodes than this is only in the JSON output.
const NAMES_IN_TEXT: usize = 20;

struct Group<'a> {
    example: &'a Finding,
    nodes: Vec<&'a NodeName>,
}

/// Writes each cause once, the faults first, with its nodes and the first one's finding.
pub(super) fn write_groups(f: &mut fmt::Formatter<'_>, nodes: &[NodeReport]) -> fmt::Result {
    let mut groups = BTreeMap::new();
    for report in nodes {
        let findings = || report.hops.iter().map(|hop| &hop.finding);
        // What lies behind a node's first fault only follows from it.
        let first = findings().find(|it| it.is_broken()).or_else(|| findings().find(|it| it.cause == Some(OFFLINE)));
        for finding in first.into_iter().chain(findings().filter(|it| first.is_none() && it.status == Status::Warning))
        {
            let key = (!finding.is_broken(), finding.cause.unwrap_or_default());
            let group = groups.entry(key).or_insert(Group { example: finding, nodes: Vec::new() });
            if group.nodes.last() != Some(&&report.node) {
                group.nodes.push(&report.node);
            }
        }
    }
    let (tried, untried): (Vec<_>, Vec<_>) = nodes.iter().partition(|report| report.tried);
    let answering = tried.iter().filter(|report| report.answers).count();
    writeln!(f, "Edge nodes")?;
    if !tried.is_empty() {
        let status = if answering > 0 { "ok" } else { "" };
        writeln!(f, "  {status:8} {answering} of {} answer through the API server", tried.len())?;
    }
    if !untried.is_empty() {
        let has_tunnel =
            |it: &NodeReport| it.hops.iter().any(|it| it.hop == "tunnel" && it.finding.status == Status::Ok);
        let (all, with_tunnel) = (untried.len(), untried.iter().filter(|report| has_tunnel(report)).count());
        writeln!(
            f,
            "  {:8} not checked through the API server: {all}. The gateways have a working tunnel to {with_tunnel} of them",
            Status::Unseen
        )?;
    }
    for ((_, cause), Group { example, nodes }) in groups {
        writeln!(f, "  {:8} {cause} ({}): {}", example.status, nodes.len(), some_names(nodes.iter().copied()))?;
        match cause {
            _ if nodes.len() <= NAMES_SHOWN => {}
            OFFLINE | "no-tunnel" => writeln!(f, "  {:8} `edgegate nodes --offline` lists them all.", "")?,
            FLAPPING => writeln!(f, "  {:8} `edgegate nodes --flapping` lists them all.", "")?,
            _ => writeln!(f, "  {:8} `edgegate doctor -o wide` shows them all.", "")?,
        }
        writeln!(f, "  {:8} {}: {}", "", some_names(nodes.into_iter().take(1)), example.detail)?;
        example.fix.iter().try_for_each(|fix| writeln!(f, "  {:8} Fix: {fix}", ""))?;
    }
    writeln!(f)
}

/// KubeEdge's job that turns edgeStream on for these nodes.
#[derive(Debug)]
pub(super) struct EdgeStreamJob(pub Vec<NodeName>);

impl EdgeStreamJob {
    pub(super) const API: &str = "operations.kubeedge.io/v1alpha2";
    /// The first KubeEdge release whose edges run it.
    pub(super) const SINCE_RELEASE: u8 = 21;

    fn object(&self) -> Value {
        json!({
            "apiVersion": Self::API,
            "kind": "ConfigUpdateJob",
            "metadata": { "generateName": "edge-stream-" },
            "spec": { "nodeNames": self.0, "concurrency": 10, "failureTolerate": "1", "updateFields": { "modules.edgeStream.enable": "true" } },
        })
    }
}

impl serde::Serialize for EdgeStreamJob {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.object().serialize(serializer)
    }
}

impl fmt::Display for EdgeStreamJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Some Ready nodes have never opened a tunnel, while others have one. If edgeStream is off on them, this\n\
             job turns it on and restarts edgecore.\n\
             Give it to `kubectl create -f`. It needs KubeEdge's taskManager, in cloudcore and on those edges.\n"
        )?;
        match self.0.len() > NAMES_IN_TEXT {
            true => writeln!(
                f,
                "  It is for {} nodes. Add `-o json | jq .configUpdateJob >job.json` to this command to save it.\n",
                self.0.len()
            ),
            false => writeln!(f, "  {}\n", self.object()),
        }
    }
}
