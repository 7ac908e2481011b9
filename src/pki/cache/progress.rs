//! How far the signing has come.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::CertificateCache;

/// How many certificates a gateway has, and how many it still needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Progress {
    pub signed: usize,
    pub waiting: usize,
    /// Why certificates are not being stored, and what to do about it.
    pub store_fault: Option<String>,
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} certificates are signed", self.signed, self.signed + self.waiting)
    }
}

impl CertificateCache {
    /// Counts the certificates. A node is counted once its tunnel has arrived or a caller has asked for it.
    pub(crate) fn progress(&self) -> Progress {
        let epoch = self.issuer.epoch();
        let mut progress = Progress { store_fault: self.store.fault(), ..Progress::default() };
        for slot in &self.slots {
            match slot.state.lock().fitting(epoch.as_ref()) {
                Some(_) => progress.signed += 1,
                None => progress.waiting += 1,
            }
        }
        progress
    }
}
