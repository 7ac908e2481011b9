//! What the Secrets hold, and which single write brings them closest to what the cache holds.
//!
//! The API server stores a whole Secret at each write, however little has changed. So a certificate has no fixed
//! place. All new ones go into the emptiest Secret together, and the newest item for a subject counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::entry;
use crate::pki::{Serving, Subject};

/// The API server allows the values of one Secret 1 MiB. The rest is for a replica that writes at the same moment.
pub(super) const SECRET_SIZE: usize = 1_000_000;
/// Another replica can store a certificate before this one has heard of the node.
const NEW_NODE_GRACE: Duration = Duration::from_mins(10);

/// The items of each Secret by their names, or `None` for a Secret that is missing or has not been read.
pub(super) struct Ledger(Vec<Option<HashMap<Box<str>, Item>>>);

struct Item {
    size: usize,
    content: Content,
}

enum Content {
    Certificate { subject: Subject, issued_at: SystemTime, not_after: SystemTime },
    Damaged,
    UnknownFormat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Keep,
    /// It goes when its Secret is written anyway.
    Outdated,
    /// It is worth a write of its own.
    Unwanted,
}

/// What was new in a Secret.
#[derive(Default)]
pub(super) struct News {
    pub certificates: Vec<Serving>,
    pub damaged: Vec<(String, anyhow::Error)>,
}

pub(super) struct Plan {
    /// The cache's certificates that no Secret holds.
    pub unstored: usize,
    pub write: Option<Write>,
}

pub(super) struct Write {
    pub secret: usize,
    pub added: Vec<(String, Vec<u8>)>,
    pub removed: Vec<Box<str>>,
    /// The size of the Secret's values afterwards.
    pub size: usize,
}

impl Ledger {
    pub(super) fn new(secrets: usize) -> Self {
        Self((0..secrets).map(|_| None).collect())
    }

    pub(super) fn first_missing(&self) -> Option<usize> {
        self.0.iter().position(Option::is_none)
    }

    pub(super) fn size(&self) -> usize {
        self.0.iter().flatten().flat_map(HashMap::values).map(|item| item.size).sum()
    }

    /// Notes what a Secret holds now. `items` is `None` once it is deleted.
    pub(super) fn put(&mut self, secret: usize, items: Option<impl Iterator<Item = (String, Vec<u8>)>>) -> News {
        let mut news = News::default();
        let Some(slot) = self.0.get_mut(secret) else { return news };
        let mut before = slot.take().unwrap_or_default();
        let read = |(name, value): (String, Vec<u8>)| {
            let content = match before.remove(name.as_str()).map(|item| item.content) {
                _ if !entry::is_known(&name) => Content::UnknownFormat,
                Some(known @ Content::Certificate { .. }) if entry::is_whole(&name, &value) => known,
                known => match entry::decode(&name, &value) {
                    Ok(serving) => {
                        let Serving { issued_at, not_after, .. } = serving;
                        let subject = serving.spec.subject.clone();
                        news.certificates.push(serving);
                        Content::Certificate { subject, issued_at, not_after }
                    }
                    Err(error) => {
                        news.damaged.extend((!matches!(known, Some(Content::Damaged))).then(|| (name.clone(), error)));
                        Content::Damaged
                    }
                },
            };
            (name.into(), Item { size: value.len(), content })
        };
        *slot = items.map(|items| items.map(read).collect());
        news
    }

    /// `held` is what the cache holds, and `exists` says whether the directory knows a subject.
    pub(super) fn plan(&self, held: &[Arc<Serving>], exists: impl Fn(&Subject) -> bool, now: SystemTime) -> Plan {
        let mut newest = self.newest();
        let is_unstored = |serving: &&Arc<Serving>| {
            let Serving { spec, issued_at, not_after, .. } = &***serving;
            newest.get(&spec.subject).is_none_or(|(stored, ..)| stored < issued_at)
                && now < *not_after
                && exists(&spec.subject)
        };
        let unstored: Vec<_> = held.iter().filter(is_unstored).collect();
        // Otherwise full Secrets would have no room for a renewal.
        unstored.iter().for_each(|serving| _ = newest.remove(&serving.spec.subject));
        let fate = |secret, name, item: &Item| match &item.content {
            Content::UnknownFormat => Fate::Keep,
            Content::Damaged => Fate::Unwanted,
            Content::Certificate { subject, issued_at, .. }
                if *issued_at + NEW_NODE_GRACE < now && !exists(subject) =>
            {
                Fate::Unwanted
            }
            Content::Certificate { subject, issued_at, not_after } => {
                let counts = now < *not_after && newest.get(subject) == Some(&(*issued_at, name, secret));
                if counts { Fate::Keep } else { Fate::Outdated }
            }
        };
        let clearings = self.secrets().map(|(secret, items)| {
            let mut write = Write { secret, added: Vec::new(), removed: Vec::new(), size: 0 };
            let mut is_worth_it = false;
            for (name, item) in items {
                match fate(secret, name, item) {
                    Fate::Keep => write.size += item.size,
                    fate => {
                        is_worth_it |= fate == Fate::Unwanted;
                        write.removed.push(name.clone());
                    }
                }
            }
            (write, is_worth_it)
        });
        let mut clearings: Vec<_> = clearings.collect();
        clearings.sort_by_key(|(write, _)| write.size);
        if let Some((emptiest, is_worth_it)) = clearings.first_mut() {
            emptiest.fill(unstored.iter().map(|serving| entry::encode(serving)));
            *is_worth_it |= !emptiest.added.is_empty();
        }
        let write = clearings.into_iter().find_map(|(write, is_worth_it)| is_worth_it.then_some(write));
        Plan { unstored: unstored.len(), write }
    }

    /// The item that counts for each subject. Every replica picks the same one, also among equals.
    fn newest(&self) -> HashMap<&Subject, (SystemTime, &str, usize)> {
        let mut newest = HashMap::new();
        for (secret, items) in self.secrets() {
            for (name, item) in items {
                if let Content::Certificate { subject, issued_at, .. } = &item.content {
                    let rank = (*issued_at, &**name, secret);
                    newest.entry(subject).and_modify(|best| *best = rank.max(*best)).or_insert(rank);
                }
            }
        }
        newest
    }

    fn secrets(&self) -> impl Iterator<Item = (usize, &HashMap<Box<str>, Item>)> {
        self.0.iter().enumerate().filter_map(|(secret, items)| Some((secret, items.as_ref()?)))
    }
}

impl Write {
    fn fill(&mut self, items: impl Iterator<Item = (String, Vec<u8>)>) {
        for (name, value) in items {
            if self.size + value.len() > SECRET_SIZE {
                break;
            }
            self.size += value.len();
            // A damaged item is mended under its own name.
            self.removed.retain(|removed| **removed != name);
            self.added.push((name, value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::pki::Spec;
    use crate::sim::TestCa;

    const MINUTE: Duration = Duration::from_mins(1);

    /// A ledger, and the Secrets that its writes lead to.
    struct Cluster {
        ledger: Ledger,
        secrets: Vec<BTreeMap<String, Vec<u8>>>,
    }

    impl Cluster {
        fn new(secrets: usize) -> Self {
            let mut cluster = Self { ledger: Ledger::new(secrets), secrets: vec![BTreeMap::new(); secrets] };
            (0..secrets).for_each(|secret| _ = cluster.show(secret));
            cluster
        }

        fn show(&mut self, secret: usize) -> News {
            self.ledger.put(secret, Some(self.secrets[secret].clone().into_iter()))
        }

        /// Writes until the plan has no write, and returns their number and what is left unstored.
        fn settle(&mut self, held: &[Arc<Serving>], exists: fn(&Subject) -> bool, later: Duration) -> (usize, usize) {
            for writes in 0..20 {
                let Plan { unstored, write } = self.ledger.plan(held, exists, SystemTime::now() + later);
                let Some(Write { secret, added, removed, size }) = write else { return (writes, unstored) };
                self.secrets[secret].extend(added);
                self.secrets[secret].retain(|name, _| !removed.contains(&name.as_str().into()));
                assert_eq!(self.secrets[secret].values().map(Vec::len).sum::<usize>(), size);
                assert!(size <= SECRET_SIZE);
                self.show(secret);
            }
            panic!("the writes do not end");
        }

        fn counts(&self) -> Vec<usize> {
            self.secrets.iter().map(BTreeMap::len).collect()
        }
    }

    fn signed(nodes: std::ops::Range<usize>, later: Duration) -> Vec<Arc<Serving>> {
        let authority = TestCa::new("ca").unwrap().authority().unwrap();
        let sign = |number| {
            let name = format!("n{number}");
            let spec = Spec { subject: Subject::Node(name.parse().unwrap()), addresses: vec![name.parse().unwrap()] };
            Serving::new(authority.sign(&spec, MINUTE * 60).unwrap(), SystemTime::now() + later).unwrap().into()
        };
        nodes.map(sign).collect()
    }

    #[test]
    fn a_batch_takes_one_write_and_what_it_outdates_takes_none() {
        let mut cluster = Cluster::new(2);
        assert_eq!(cluster.settle(&signed(0..30, Duration::ZERO), |_| true, MINUTE), (1, 0));
        assert_eq!(cluster.settle(&signed(0..10, MINUTE), |_| true, MINUTE), (1, 0));
        assert_eq!(cluster.counts(), [30, 10]);
        // A replica that still holds older ones does not bring them back.
        assert_eq!(cluster.settle(&signed(0..10, MINUTE / 2), |_| true, MINUTE), (0, 0));
        assert_eq!(cluster.settle(&signed(10..30, MINUTE), |_| true, MINUTE), (1, 0));
        assert_eq!(cluster.counts(), [20, 10]);
    }

    #[test]
    fn full_secrets_leave_the_rest_unstored_and_still_take_a_renewal() {
        let mut cluster = Cluster::new(1);
        cluster.secrets[0].insert("v2.of-a-later-release".into(), vec![0; SECRET_SIZE - 5000]);
        cluster.show(0);
        let (_, unstored) = cluster.settle(&signed(0..20, Duration::ZERO), |_| true, MINUTE);
        assert!((1..20).contains(&unstored));
        assert_eq!(cluster.settle(&signed(0..3, MINUTE), |_| true, MINUTE), (1, 0));
        assert!(cluster.secrets[0].contains_key("v2.of-a-later-release"));
    }

    #[test]
    fn the_key_of_an_unknown_node_goes_once_it_cannot_be_a_new_one() {
        let mut cluster = Cluster::new(1);
        let held = signed(0..1, Duration::ZERO);
        cluster.settle(&held, |_| true, MINUTE);
        assert_eq!(cluster.settle(&held, |_| false, MINUTE), (0, 0));
        assert_eq!(cluster.settle(&held, |_| false, NEW_NODE_GRACE + MINUTE), (1, 0));
        assert_eq!(cluster.counts(), [0]);
    }

    #[test]
    fn a_damaged_item_is_reported_once_and_mended_from_memory() {
        let mut cluster = Cluster::new(1);
        let held = signed(0..3, Duration::ZERO);
        cluster.settle(&held, |_| true, MINUTE);
        let whole = cluster.secrets.clone();
        cluster.secrets[0].values_mut().next().unwrap()[100] ^= 1;
        assert_eq!([(); 2].map(|()| cluster.show(0).damaged.len()), [1, 0]);
        assert_eq!(cluster.settle(&held, |_| true, MINUTE), (1, 0));
        assert!(cluster.secrets == whole);
    }
}
