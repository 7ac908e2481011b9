//! Keeps the cache and the chart's Secrets in step, in both directions.

mod entry;
mod ledger;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::{Map, json};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::ledger::{Ledger, News, Plan, Write};
use super::store::SharedStore;
use super::{CertificateCache, Spec, Store, Subject};
use crate::kube::{Cluster, Update, call, follow, only};
use crate::nodes::Directory;
use crate::telemetry::{Metrics, Throttle, printable, warn_throttled};

/// A gateway that cannot read the Secrets in this time serves without them.
const LOAD_WAIT: Duration = Duration::from_secs(20);
/// etcd keeps each version of a Secret until it is next compacted. So a write is followed by a pause that holds one
/// gateway to this many bytes a second.
const BYTES_A_SECOND: u32 = 64 << 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The time between writes that only remove something.
const TIDY_EVERY: Duration = Duration::from_mins(1);
const FLUSH_WAIT: Duration = Duration::from_secs(2);

/// Returns the name of one of the Secrets, which are numbered from 0.
fn secret_name(number: usize) -> String {
    format!("edgegate-certificates-{number}")
}

/// The Secrets in which all replicas keep their certificates.
pub(crate) struct SecretStore {
    cluster: Cluster,
    count: usize,
    directory: Arc<Directory>,
    ledger: Mutex<Ledger>,
    shared: Arc<SharedStore>,
    warnings: Throttle,
    metrics: Arc<Metrics>,
}

impl SecretStore {
    /// Makes a store of `count` Secrets. `is_our_duty` says whether this replica is the one to renew a certificate.
    pub(crate) fn new(
        cluster: Cluster,
        count: usize,
        directory: Arc<Directory>,
        is_our_duty: impl Fn(&Subject) -> bool + Send + Sync + 'static,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            count,
            directory,
            ledger: Mutex::new(Ledger::new(count)),
            shared: Arc::new(SharedStore::new(is_our_duty)),
            warnings: Throttle::default(),
            metrics,
        })
    }

    /// Returns the store to give to the cache.
    pub(crate) fn store(&self) -> Store {
        Store::Secrets(self.shared.clone())
    }

    /// Gives `cache` what any replica stores, and stores what it lacks, for ever.
    pub(crate) async fn follow(self: Arc<Self>, cache: Arc<CertificateCache>) {
        let listed: Vec<_> = (0..self.count).map(|_| CancellationToken::new()).collect();
        // RBAC can grant a watch of one name, and not of several.
        let watches = listed.iter().enumerate().map(|(number, listed)| {
            let (store, cache) = (&self, &cache);
            follow(self.cluster.own(), only(&secret_name(number)), move |update| match update {
                Update::Changed(_, secret) => store.read(number, secret, cache),
                Update::Listed => listed.cancel(),
            })
        });
        let writing = async {
            self.directory.completed().await;
            timeout(LOAD_WAIT, join_all(listed.iter().map(CancellationToken::cancelled))).await.ok();
            info!("the gateway starts with {} stored certificates", cache.held().len());
            self.shared.loaded.cancel();
            self.keep_writing(&cache).await;
        };
        tokio::join!(join_all(watches), writing);
    }

    /// Stores what is new without waiting for the pause to end, for a gateway that is stopping.
    pub(crate) async fn flush(&self, cache: &CertificateCache) {
        if let Some(write) =
            self.plan(cache).write.filter(|write| self.shared.loaded.is_cancelled() && !write.added.is_empty())
            && let Ok(Err(fault)) = timeout(FLUSH_WAIT, self.write(write)).await
        {
            warn!("{fault}");
        }
    }

    fn read(&self, number: usize, secret: Option<Secret>, cache: &CertificateCache) {
        let items = secret.map(|secret| secret.data.into_iter().flatten().map(|(name, value)| (name, value.0)));
        let News { certificates, damaged } = self.ledger.lock().put(number, items);
        certificates.into_iter().for_each(|serving| cache.adopt(serving));
        for (name, error) in damaged {
            let (name, secret) = (printable(&name), self.describe(number));
            warn_throttled!(self.warnings, "the item {name} of {secret} is damaged: {error:#}. It will be replaced");
        }
        self.shared.changed.notify_one();
    }

    async fn keep_writing(&self, cache: &CertificateCache) {
        let mut next_tidying = Instant::now();
        loop {
            let Plan { unstored, write } = self.plan(cache);
            self.metrics.certificates_unstored.set(unstored.try_into().unwrap_or(i64::MAX));
            let adds = write.as_ref().is_some_and(|write| !write.added.is_empty());
            let mut fault = (unstored > 0 && !adds).then(|| self.lack_of_room());
            let mut pause = None;
            if let Some(write) = write.filter(|_| adds || Instant::now() >= next_tidying) {
                next_tidying = Instant::now() + TIDY_EVERY;
                let for_its_size = Duration::from_secs(write.size as u64) / BYTES_A_SECOND;
                let failure = self.write(write).await.err();
                pause = Some(for_its_size.max(if failure.is_some() { PAUSE_AFTER_FAILURE } else { SHORTEST_PAUSE }));
                fault = failure.or(fault);
            }
            self.report(fault);
            sleep(pause.unwrap_or_default()).await;
            if pause.is_none() {
                let rested = sleep(SHORTEST_PAUSE);
                timeout(TIDY_EVERY, self.shared.changed.notified()).await.ok();
                rested.await;
            }
        }
    }

    fn plan(&self, cache: &CertificateCache) -> Plan {
        let ledger = self.ledger.lock();
        self.metrics.certificate_store_bytes.set(ledger.size().try_into().unwrap_or(i64::MAX));
        let exists =
            |subject: &Subject| *subject == Subject::Fleet || Spec::allowed(subject, &self.directory).is_some();
        ledger.plan(&cache.held(), exists, SystemTime::now())
    }

    async fn write(&self, Write { secret, added, removed, size }: Write) -> Result<(), String> {
        let added = added.into_iter().map(|(name, value)| (name, json!(ByteString(value))));
        let data: Map<_, _> = added.chain(removed.into_iter().map(|name| (name.into(), json!(null)))).collect();
        let patch = Patch::Merge(json!({ "data": data }));
        let params = PatchParams { field_manager: Some("edgegate".into()), ..PatchParams::default() };
        let written = call(self.cluster.own::<Secret>().patch_metadata(&secret_name(secret), &params, &patch)).await;
        Metrics::count_result(&self.metrics.certificate_store_writes, &written);
        written.map_err(|error| format!("cannot write {}: {error}", self.describe(secret)))?;
        self.metrics.certificate_store_written_bytes.inc_by(size as u64);
        Ok(())
    }

    fn lack_of_room(&self) -> String {
        match self.ledger.lock().first_missing() {
            Some(number) => {
                format!("{} is missing or cannot be read; `helm upgrade` restores it", self.describe(number))
            }
            None => format!(
                "the {} Secrets for certificates are full; raise the chart's state.secrets, or set state.existingClaim",
                self.count
            ),
        }
    }

    fn report(&self, fault: Option<String>) {
        let before = std::mem::replace(&mut *self.shared.fault.lock(), fault.clone());
        match fault {
            _ if fault == before => {}
            Some(fault) => warn!("{fault}. Every node is still served, but the next gateway has some signed again"),
            None => info!("certificates are being stored again"),
        }
    }

    fn describe(&self, number: usize) -> String {
        format!("the Secret {}/{}", self.cluster.namespace, secret_name(number))
    }
}
