//! Deadlines and retries for requests to the API server.

use std::time::Duration;

use super::ApiError;
use super::error::is_transient;

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_MILLIS: [u64; 4] = [100, 300, 900, 1800];
/// Whatever Retry-After says, so that every attempt fits in the deadline.
const LONGEST_PAUSE_MILLIS: u64 = 2000;

/// One request, with a deadline.
pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(ApiError::Unreachable(format!("no answer in {CALL_TIMEOUT:?}"))),
    }
}

/// A request that is safe to repeat. As a kubelet does, it is tried again while the API server is
/// busy or restarting, all within the deadline of one call.
pub(crate) async fn call_retrying<T, Request>(request: impl Fn() -> Request) -> Result<T, ApiError>
where
    Request: Future<Output = kube::Result<T>>,
{
    call(async {
        let mut pauses = RETRY_MILLIS.into_iter();
        loop {
            let answer = request().await;
            let asked_for = match &answer {
                Err(kube::Error::Api(status)) if is_transient(status.code) => {
                    status.details.as_ref().map_or(0, |details| u64::from(details.retry_after_seconds) * 1000)
                }
                Err(kube::Error::Service(_) | kube::Error::HyperError(_)) => 0,
                _ => return answer,
            };
            let Some(pause) = pauses.next() else { return answer };
            let pause = asked_for.clamp(pause, LONGEST_PAUSE_MILLIS) + fastrand::u64(..pause / 4);
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    })
    .await
}
