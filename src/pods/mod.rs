//! What is known of pods: a table of those that are watched, and look-ups of single ones.

mod lookup;
mod table;

pub(crate) use lookup::Pods;
pub(crate) use table::{Pod, PodTable, REACH_LABEL};
