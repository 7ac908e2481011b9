//! When each certificate next needs work, so that nothing has to scan them all.

use std::collections::{BTreeSet, HashMap};

use crate::pki::Subject;

/// Holds one time for each subject.
pub(super) struct Agenda<Time> {
    by_time: BTreeSet<(Time, Subject)>,
    by_subject: HashMap<Subject, Time>,
}

impl<Time> Default for Agenda<Time> {
    fn default() -> Self {
        Self { by_time: BTreeSet::new(), by_subject: HashMap::new() }
    }
}

impl<Time: Copy + Ord> Agenda<Time> {
    pub(super) fn set(&mut self, subject: &Subject, time: Time) {
        self.remove(subject);
        self.by_subject.insert(subject.clone(), time);
        self.by_time.insert((time, subject.clone()));
    }

    pub(super) fn remove(&mut self, subject: &Subject) {
        if let Some((subject, time)) = self.by_subject.remove_entry(subject) {
            self.by_time.remove(&(time, subject));
        }
    }

    pub(super) fn pop_due(&mut self, now: Time) -> Option<Subject> {
        let (_, subject) = self.by_time.first().filter(|(time, _)| *time <= now)?.clone();
        self.remove(&subject);
        Some(subject)
    }
}
