//! How far the signing has come.

use super::CertificateCache;
use crate::status::Progress;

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
