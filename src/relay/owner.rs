//! The DaemonSet that runs the relay. Its deletion is what tells an uninstall from a restart.
//!
//! An uninstall deletes the relay's rights at the same moment, so asking when the signal comes would be too late.
//! A watch that is already open goes on without them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Api;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::kube::{Cluster, Update, call, follow, only};

/// The longest that kube allows, because the next watch may find its right gone.
const WATCH_SECONDS: u32 = 290;
const ASK_EVERY: Duration = Duration::from_secs(15);
/// An API server that is starting can refuse a good token for a moment.
const REFUSALS_TO_GIVE_UP: u32 = 4;

pub(super) struct Owner {
    api: Api<DaemonSet>,
    name: String,
    /// `None` until the first listing.
    exists: watch::Sender<Option<bool>>,
    is_rolling: AtomicBool,
}

impl Owner {
    pub(super) fn new(cluster: &Cluster, name: String) -> Arc<Self> {
        Arc::new(Self { api: cluster.own(), name, exists: watch::Sender::new(None), is_rolling: false.into() })
    }

    pub(super) async fn follow(self: Arc<Self>) {
        let apply = |update: Update<DaemonSet>| {
            if let Update::Changed(_, Some(DaemonSet { metadata, status: Some(status), .. })) = &update {
                let is_updated = status.observed_generation == metadata.generation
                    && status.updated_number_scheduled == Some(status.desired_number_scheduled);
                self.is_rolling.store(!is_updated, Relaxed);
            }
            self.exists.send_modify(|exists| match update {
                Update::Changed(_, it) => *exists = Some(it.is_some_and(|it| it.metadata.deletion_timestamp.is_none())),
                Update::Listed => *exists = exists.or(Some(false)),
            });
        };
        follow(self.api.clone(), only(&self.name).timeout(WATCH_SECONDS), apply).await;
    }

    /// Says whether an old and a new relay may be running side by side.
    pub(super) fn is_rolling(&self) -> bool {
        self.is_rolling.load(Relaxed)
    }

    pub(super) fn is_deleted(&self) -> bool {
        *self.exists.borrow() == Some(false)
    }

    pub(super) async fn deleted(&self) {
        self.exists.subscribe().wait_for(|exists| *exists == Some(false)).await.ok();
    }

    pub(super) async fn recreated(&self) {
        self.exists.subscribe().wait_for(|exists| *exists == Some(true)).await.ok();
    }

    /// Resolves when the API server has stopped knowing the relay's account. A relay that was cut off during the
    /// uninstall learns no more of it than that.
    pub(super) async fn disowned(&self) {
        let mut refusals = 0;
        while refusals < REFUSALS_TO_GIVE_UP {
            sleep(ASK_EVERY).await;
            refusals = if self.is_disowned().await { refusals + 1 } else { 0 };
        }
    }

    pub(super) async fn is_disowned(&self) -> bool {
        call(self.api.get_metadata(&self.name)).await.is_err_and(|error| error.code() == Some(401))
    }
}
