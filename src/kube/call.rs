//! Deadlines and retries for requests to the API server.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};

use super::ApiError;
use super::error::is_transient;

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(10);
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
