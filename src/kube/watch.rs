//! Following a set of objects through errors and relists.

use std::collections::HashSet;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tracing::warn;

use super::ApiError;
use super::call::PAGE_SIZE;

/// Short, so that a change is seen within 10 s of the API server's return.
const RETRY_MILLIS: std::ops::Range<u64> = 1000..3000;
const COMPLAIN_EVERY: Duration = Duration::from_secs(30);
/// The API server is asked to end each watch after this many seconds. One that lasts 5 s more has gone silent.
const WATCH_SECONDS: u32 = 30;
const PAGE_WAIT: Duration = Duration::from_secs(35);

/// What a watch tells its follower.
pub(crate) enum Update<K> {
    /// With its key: `NAMESPACE/NAME`, or `NAME` for an object without a namespace.
    /// The object is `None` once it is deleted.
    Changed(String, Option<K>),
    /// Every object that exists has been seen.
    Listed,
}

/// Watches for ever, and gives `apply` every change.
pub(crate) async fn follow<K>(api: Api<K>, mut config: Config, mut apply: impl FnMut(Update<K>))
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    config.timeout.get_or_insert(WATCH_SECONDS);
    let start = || watcher::watcher(api.clone(), config.clone().page_size(PAGE_SIZE)).boxed();
    let mut events = start();
    let mut is_listing = true;
    let mut known = HashSet::new();
    let mut not_relisted = HashSet::new();
    let mut complained: Option<Instant> = None;
    loop {
        let Ok(event) = timeout(if is_listing { PAGE_WAIT } else { Duration::MAX }, events.next()).await else {
            warn!("cannot list {}: no answer in {PAGE_WAIT:?}; retrying", K::plural(&()));
            events = start();
            continue;
        };
        let Some(event) = event else { return };
        match event {
            Ok(Event::Init) => {
                is_listing = true;
                not_relisted.extend(known.drain());
            }
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let key = key(&object);
                not_relisted.remove(&key);
                known.insert(key.clone());
                apply(Update::Changed(key, Some(object)));
            }
            Ok(Event::Delete(object)) => {
                known.remove(&key(&object));
                apply(Update::Changed(key(&object), None));
            }
            Ok(Event::InitDone) => {
                is_listing = false;
                std::mem::take(&mut not_relisted).into_iter().for_each(|key| apply(Update::Changed(key, None)));
                apply(Update::Listed);
            }
            // The watch fell behind, and a relist follows.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
            Err(error) => {
                if complained.is_none_or(|last| last.elapsed() > COMPLAIN_EVERY) {
                    complained = Some(Instant::now());
                    warn!("cannot watch {}: {}; retrying", K::plural(&()), explain(error));
                }
                tokio::time::sleep(Duration::from_millis(fastrand::u64(RETRY_MILLIS))).await;
            }
        }
    }
}

/// Selects one object by its name, so that RBAC can grant this one alone.
pub(crate) fn only(name: &str) -> Config {
    Config::default().fields(&format!("metadata.name={name}"))
}

fn key(object: &impl Resource) -> String {
    let name = object.meta().name.as_deref().unwrap_or_default();
    object.meta().namespace.as_ref().map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

fn explain(error: watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => ApiError::from(error).to_string(),
        error => error.to_string(),
    }
}
