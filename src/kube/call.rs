//! Deadlines and retries for requests to the API server.

use std::fmt::Debug;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use kube::Api;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

use super::ApiError;
use super::error::is_transient;

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Bounds the memory that listing a large fleet takes.
pub(super) const PAGE_SIZE: u32 = 250;
/// Four more attempts, of which the first waits 100 ms.
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_factor(2.5)
    .with_jitter()
    .with_max_times(4);
/// Whatever Retry-After says, so that every attempt fits in the deadline.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Makes one request, with a deadline.
pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(ApiError::Unreachable(format!("no answer in {CALL_TIMEOUT:?}"))),
    }
}

/// Lists objects page by page, and gives `take` each.
pub(crate) async fn list_each<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    selection: ListParams,
    mut take: impl FnMut(K),
) -> Result<(), ApiError> {
    let mut page = selection.limit(PAGE_SIZE);
    loop {
        let list = call_retrying(|| api.list(&page)).await?;
        list.items.into_iter().for_each(&mut take);
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Makes a request that is safe to repeat. As a kubelet does, it is tried again while the API server is busy or
/// restarting, all within the deadline of one call.
pub(crate) async fn call_retrying<T, Request>(request: impl Fn() -> Request) -> Result<T, ApiError>
where
    Request: Future<Output = kube::Result<T>>,
{
    let may_pass = |error: &kube::Error| match error {
        kube::Error::Api(status) => is_transient(status.code),
        error => matches!(error, kube::Error::Service(_) | kube::Error::HyperError(_)),
    };
    let pause = |error: &kube::Error, planned: Option<Duration>| {
        let details = if let kube::Error::Api(status) = error { status.details.as_ref() } else { None };
        let asked_for = Duration::from_secs(details.map_or(0, |details| details.retry_after_seconds.into()));
        Some(planned?.max(asked_for).min(LONGEST_PAUSE))
    };
    call(request.retry(RETRIES).when(may_pass).adjust(pause)).await
}
