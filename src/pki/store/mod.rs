//! Where signed certificates are kept, so that a gateway that starts asks for none again.

mod folder;

use std::sync::Arc;

pub(crate) use folder::Folder;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Serving, Subject};

/// The place where a gateway keeps its certificates.
pub enum Store {
    /// They are not kept, since signing with a CA's own key is quicker than reading them.
    Nowhere,
    Folder(Folder),
    /// All replicas share these.
    Secrets(Arc<SharedStore>),
}

/// What the cache and the task that writes the Secrets tell each other.
pub struct SharedStore {
    is_our_duty: Box<dyn Fn(&Subject) -> bool + Send + Sync>,
    pub(super) loaded: CancellationToken,
    pub(super) changed: Notify,
    pub(super) fault: Mutex<Option<String>>,
}

impl SharedStore {
    pub(super) fn new(is_our_duty: impl Fn(&Subject) -> bool + Send + Sync + 'static) -> Self {
        let is_our_duty = Box::new(is_our_duty);
        Self { is_our_duty, loaded: CancellationToken::new(), changed: Notify::new(), fault: Mutex::default() }
    }
}

impl Store {
    /// Resolves once the cache has been given what was stored.
    pub(super) async fn loaded(&self) {
        if let Self::Secrets(secrets) = self {
            secrets.loaded.cancelled().await;
        }
    }

    pub(super) fn is_loaded(&self) -> bool {
        !matches!(self, Self::Secrets(secrets) if !secrets.loaded.is_cancelled())
    }

    /// Says whether another replica will have this certificate signed, and store it for all.
    pub(super) fn is_left_to_another(&self, subject: &Subject) -> bool {
        matches!(self, Self::Secrets(secrets) if !(secrets.is_our_duty)(subject))
    }

    /// Call it once the cache holds `serving`.
    pub(super) async fn save(&self, serving: &Serving) {
        match self {
            Self::Nowhere => {}
            Self::Folder(folder) => folder.save(serving).await,
            Self::Secrets(secrets) => secrets.changed.notify_one(),
        }
    }

    /// The Secrets find out by themselves which nodes are gone.
    pub(super) async fn remove(&self, subject: &Subject) {
        if let Self::Folder(folder) = self {
            folder.remove(subject).await;
        }
    }

    /// Says why certificates are not being stored, and what to do about it.
    pub(super) fn fault(&self) -> Option<String> {
        if let Self::Secrets(secrets) = self { secrets.fault.lock().clone() } else { None }
    }
}
