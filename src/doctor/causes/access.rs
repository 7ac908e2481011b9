//! Causes in the access rules.

use crate::doctor::facts::ClusterFacts;
use crate::doctor::finding::Finding;
use crate::telemetry::printable;

pub(super) fn bad_rules(facts: &ClusterFacts) -> Option<Finding> {
    let fault = facts.reports.as_ref().ok()?.rules.fault.as_ref()?;
    let fix = "Correct `access` in the settings. With the chart, run `helm upgrade`, and leave its ConfigMap alone.";
    Some(Finding::broken("bad-rules", printable(fault), fix))
}

pub(super) fn unused_rules(facts: &ClusterFacts) -> Option<Finding> {
    Some(match facts.reports.as_ref().map(|reports| &reports.rules.covering_no_node[..]) {
        Err(why) => Finding::not_checked(why),
        Ok([]) => Finding::ok("the rules are in force, and each covers a node"),
        Ok(names) => Finding::warning(
            "rule-covers-no-node",
            printable(&format!("these rules cover no node, and so limit nothing: {}", names.join(", "))),
            "Compare their `nodes` and `labels` with `kubectl get nodes --show-labels`. With the chart, the rules are in \
             the ConfigMap edgegate-access.",
        ),
    })
}
