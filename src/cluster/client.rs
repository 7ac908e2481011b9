//! Connecting to the API server, and explaining its errors.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::client::AuthError;
use kube::core::Status;
use kube::{Client, Config};

use super::kubeconfig;
use crate::pki::accept_version_1_identities;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_MILLIS: [u64; 4] = [100, 300, 900, 1800];
/// Whatever Retry-After says, so that every attempt fits in the deadline.
const LONGEST_PAUSE_MILLIS: u64 = 2000;

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    /// The API server's name or address, as we dial it.
    pub host: String,
    /// KubeEdge's namespace.
    pub namespace: String,
}

impl Cluster {
    /// With no file, uses the pod's service account. Nothing is sent yet.
    pub fn connect(kubeconfig: Option<&Path>, namespace: &str) -> anyhow::Result<Self> {
        let config = match kubeconfig {
            Some(path) => kubeconfig::load(&[path.to_owned()])?,
            None => Config::incluster().ok().context("no in-cluster credentials were found, so give a kubeconfig")?,
        };
        Self::new(config, namespace)
    }

    /// With no file, looks where kubectl does.
    pub fn connect_as_kubectl(kubeconfig: Option<&Path>, namespace: &str) -> anyhow::Result<Self> {
        match kubeconfig::default_files() {
            files if kubeconfig.is_none() && !files.is_empty() => Self::new(kubeconfig::load(&files)?, namespace),
            _ => Self::connect(kubeconfig, namespace)
                .with_context(|| "cannot connect to the cluster; check --kubeconfig, KUBECONFIG or ~/.kube/config"),
        }
    }

    fn new(mut config: Config, namespace: &str) -> anyhow::Result<Self> {
        config.connect_timeout = Some(CALL_TIMEOUT);
        // Callers have their own deadlines and backoff, and `doctor` must see a 503 as it is.
        config.default_retry = false;
        let host = config.cluster_url.host().unwrap_or_default().to_owned();
        accept_version_1_identities();
        let client = Client::try_from(config)
            .map_err(|error| anyhow!("the kubeconfig's credentials are unusable: {}", explain(error)))?;
        Ok(Self { client, host, namespace: namespace.to_owned() })
    }

    /// The user name of a service account in KubeEdge's namespace.
    pub fn service_account(&self, name: &str) -> String {
        format!("system:serviceaccount:{}:{name}", self.namespace)
    }
}

/// Names the way round where Go's client accepts more than this one.
fn explain(error: kube::Error) -> String {
    const USE_A_TOKEN: &str = "Put a token from `kubectl create token` in the kubeconfig instead";
    const USE_A_PROXY: &str =
        "If kubectl accepts it, run `kubectl proxy` and give a kubeconfig whose server is its address";
    match error {
        // These would quote the plugin's output, which can hold a token.
        kube::Error::Auth(AuthError::AuthExecRun { out, .. }) => {
            format!("its credential plugin failed ({}); run that command by hand to see why", out.status)
        }
        kube::Error::Auth(AuthError::AuthExecParse(_)) => "its credential plugin printed no ExecCredential".into(),
        kube::Error::Auth(AuthError::AuthExecStart(cause)) => {
            format!("its credential plugin cannot be started ({cause}); install it. Otherwise: {USE_A_TOKEN}")
        }
        kube::Error::Auth(cause) => format!("{cause}. {USE_A_TOKEN}"),
        kube::Error::RustlsTls(cause) => {
            format!("{cause}. A client key must be RSA of 2048 bits or more, ECDSA or Ed25519. {USE_A_PROXY}")
        }
        error => match anyhow::Error::new(error).root_cause().to_string() {
            cause if cause.contains("invalid peer certificate") => {
                format!("{cause}. Check certificate-authority and tls-server-name in the kubeconfig. {USE_A_PROXY}")
            }
            cause => cause,
        },
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}{}", .0.message, if .0.code == 403 { "; restore the rights with `helm upgrade`, or without the chart apply deploy/rbac.yaml" } else { "" })]
    Refused(Box<Status>),
    #[error("the API server cannot be reached: {0}")]
    Unreachable(String),
}

impl ApiError {
    /// Whether the same request may work later.
    pub fn is_passing(&self) -> bool {
        self.code().is_none_or(is_passing)
    }

    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            Self::Unreachable(_) => None,
        }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            error => Self::Unreachable(explain(error)),
        }
    }
}

/// One request, with a deadline.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(ApiError::Unreachable(format!("no answer in {CALL_TIMEOUT:?}"))),
    }
}

/// A request that is safe to repeat. As a kubelet does, it is tried again while the API server is
/// busy or restarting, all within the deadline of one call.
pub async fn call_retrying<T, Request>(request: impl Fn() -> Request) -> Result<T, ApiError>
where
    Request: Future<Output = kube::Result<T>>,
{
    call(async {
        let mut pauses = RETRY_MILLIS.into_iter();
        loop {
            let answer = request().await;
            let asked_for = match &answer {
                Err(kube::Error::Api(status)) if is_passing(status.code) => {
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

fn is_passing(code: u16) -> bool {
    code == 429 || code >= 500
}
