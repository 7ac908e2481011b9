//! Connecting to the API server, and explaining its errors.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Status;
use kube::{Client, Config};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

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
    pub async fn connect(kubeconfig: Option<&Path>, namespace: &str) -> anyhow::Result<Self> {
        let config = match kubeconfig {
            Some(path) => {
                from_file(path).await.with_context(|| format!("cannot use the kubeconfig {}", path.display()))?
            }
            None => Config::incluster().ok().context("this is no pod with a service account, so give a kubeconfig")?,
        };
        Self::new(config, namespace)
    }

    pub fn new(mut config: Config, namespace: &str) -> anyhow::Result<Self> {
        config.connect_timeout = Some(CALL_TIMEOUT);
        // Callers have their own deadlines and backoff, and `doctor` must see a 503 as it is.
        config.default_retry = false;
        let host = config.cluster_url.host().unwrap_or_default().to_owned();
        let client = Client::try_from(config).context("the kubeconfig's credentials are unusable")?;
        Ok(Self { client, host, namespace: namespace.to_owned() })
    }

    /// The user that a gateway in cloudcore's pod acts as.
    pub fn cloudcore_account(&self) -> String {
        format!("system:serviceaccount:{}:cloudcore", self.namespace)
    }
}

async fn from_file(path: &Path) -> anyhow::Result<Config> {
    let file = Kubeconfig::read_from(path).map_err(|error| match error {
        // The parser would quote the file, keys and tokens included.
        kube::config::KubeconfigError::Parse(_) => {
            anyhow::anyhow!("it is not valid; check it with `kubectl config view`")
        }
        kube::config::KubeconfigError::ReadConfig(cause, _) => cause.into(),
        error => anyhow::anyhow!("{error}"),
    })?;
    Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{}{}", .0.message, if .0.code == 403 { "; grant the rights in deploy/rbac.yaml" } else { "" })]
    Refused(Box<Status>),
    #[error("the API server cannot be reached: {0}")]
    Unreachable(String),
}

impl ApiError {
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
            error => Self::Unreachable(anyhow::Error::new(error).root_cause().to_string()),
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
