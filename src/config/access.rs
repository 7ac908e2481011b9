//! The setting `access`: rules that limit what may be done on some nodes.

use std::collections::BTreeMap;

use anyhow::ensure;
use derive_more::Display;
use serde::{Deserialize, Deserializer};

use super::units;
use crate::wire::NodeName;

/// A kind of access that a rule can allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, clap::ValueEnum)]
#[value(rename_all = "camelCase")]
#[display(rename_all = "camelCase")]
pub enum AccessKind {
    Logs,
    Exec,
    Attach,
    PortForward,
    Metrics,
    Pods,
    Configz,
    NodeLogs,
    Reach,
}

impl<'de> Deserialize<'de> for AccessKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        units::choice(deserializer)
    }
}

/// Limits the nodes that it names, and those that have all its labels, to some kinds of access.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AccessRule {
    pub name: String,
    /// Each is a name, or the start of one and a `*`.
    #[serde(default)]
    pub nodes: Vec<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub allow: Vec<AccessKind>,
}

impl AccessRule {
    /// Says whether the rule applies to a node with this name and these labels.
    pub fn covers(&self, node: &NodeName, labels: &[(String, String)]) -> bool {
        let names_it = |pattern: &String| match pattern.strip_suffix('*') {
            Some(start) => node.as_str().get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start)),
            None => node.as_str().eq_ignore_ascii_case(pattern),
        };
        let has = |wanted: (&String, &String)| labels.iter().any(|(key, value)| (key, value) == wanted);
        self.nodes.iter().any(names_it) || (!self.labels.is_empty() && self.labels.iter().all(has))
    }

    /// A rule that can match no node would leave open what it was meant to close.
    pub(super) fn validate(&self) -> anyhow::Result<()> {
        let Self { name, nodes, labels, .. } = self;
        ensure!(
            !nodes.is_empty() || !labels.is_empty(),
            "the access rule {name:?} covers no node; give it `nodes` or `labels`, or `nodes: [\"*\"]` for all"
        );
        for pattern in nodes {
            let example = pattern.strip_suffix('*').map_or_else(|| pattern.clone(), |start| format!("{start}a"));
            ensure!(
                example.parse::<NodeName>().is_ok(),
                "the access rule {name:?} lists {pattern:?}; give a node's name, or the start of one and a *"
            );
        }
        let is_label_text = |text: &String| text.chars().all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it));
        ensure!(
            labels.keys().chain(labels.values()).all(is_label_text),
            "the access rule {name:?} has a label that no Node can have; write them as in `labels: {{site: plant}}`"
        );
        Ok(())
    }
}
