//! Bounds what resuming costs an edge.
//!
//! When a tunnel drops, edged keeps each of its followed logs open until the container next writes, and nothing can
//! make it let go. Each holds an inotify instance, of which many hosts allow 128.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::wire::NodeName;

/// How often one log is resumed while no new line comes. This also ends a replay that never gets to its place.
const FOR_ONE_LOG: usize = 3;
/// The same for all of a node's logs together, besides the first resume of each.
const FOR_ONE_NODE: usize = 24;

/// The room that each node has for more such resumes.
#[derive(Default)]
pub(in crate::kubelet) struct Leftovers(Mutex<HashMap<NodeName, Arc<Semaphore>>>);

/// One log's resumes since its last new line.
#[derive(Default)]
pub(super) struct QuietResumes(Vec<Option<OwnedSemaphorePermit>>);

impl QuietResumes {
    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    /// Counts one more, and says whether it is within the bounds.
    pub(super) fn add(&mut self, leftovers: &Leftovers, node: &NodeName) -> bool {
        let permit = match self.count() {
            0 => None,
            1..FOR_ONE_LOG => {
                let mut nodes = leftovers.0.lock();
                nodes.retain(|_, room| room.available_permits() < FOR_ONE_NODE);
                let room = nodes.entry(node.clone()).or_insert_with(|| Arc::new(Semaphore::new(FOR_ONE_NODE)));
                let Ok(permit) = room.clone().try_acquire_owned() else { return false };
                Some(permit)
            }
            _ => return false,
        };
        self.0.push(permit);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_quiet_logs_share_their_nodes_bound_and_a_new_line_gives_it_back() {
        let leftovers = Leftovers::default();
        let mut logs: Vec<_> = (0..40).map(|_| QuietResumes::default()).collect();
        let mut resumed =
            |node: &str| logs.iter_mut().map(|it| it.add(&leftovers, &node.parse().unwrap())).filter(|ok| *ok).count();
        assert_eq!([resumed("a"), resumed("a"), resumed("a")], [40, FOR_ONE_NODE, 0]);
        logs.clear();
        let mut log = QuietResumes::default();
        assert_eq!([(); 4].map(|()| log.add(&leftovers, &"a".parse().unwrap())), [true, true, true, false]);
    }
}
