//! The setting `access`: rules that limit what may be done on some nodes.

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use derive_more::Display;
use serde::{Deserialize, Deserializer};

use super::units;
use crate::wire::NodeName;

/// A kind of access that a rule can allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, ValueEnum)]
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
#[derive(Clone, Debug, PartialEq, Deserialize)]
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
    /// Reads the rules as the chart stores them, in format 1.
    pub fn parse_list(yaml: &[u8]) -> anyhow::Result<Vec<Self>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Stored {
            version: u32,
            access: Vec<AccessRule>,
        }
        let Stored { version, access } =
            serde_saphyr::from_slice(yaml).map_err(|error| anyhow!("{}", error.without_snippet()))?;
        ensure!(version == 1, "it has the format {version}");
        access.iter().try_for_each(Self::validate).map(|()| access)
    }

    /// Says whether it leaves nothing to gain at edged's own port.
    pub fn allows_all_that_edged_serves(&self) -> bool {
        AccessKind::value_variants().iter().all(|kind| *kind == AccessKind::Reach || self.allow.contains(kind))
    }

    /// Says whether the rule applies to the node with this name, whose labels `has_label` knows.
    pub fn covers(&self, node: &NodeName, has_label: impl Fn(&str, &str) -> bool) -> bool {
        let names_it = |pattern: &String| match pattern.strip_suffix('*') {
            Some(start) => node.as_str().get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start)),
            None => node.as_str().eq_ignore_ascii_case(pattern),
        };
        let has = |(key, value): (&String, &String)| has_label(key, value);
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
