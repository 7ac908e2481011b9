//! What the relay captures, as plain functions from the cluster's facts to a set of rules.
//!
//! `targets` decides which of the edges' ports go to the relay, and `steering` which of cloudStream's do.
//! Together they fill a `Ruleset`, which `chains` spells out. `firewall` then writes that.

pub(super) mod chains;
pub(super) mod rules;
pub(super) mod steering;
pub(super) mod targets;
