//! The API server's errors, in words that name the cause and the fix.

use kube::client::AuthError;
use kube::core::Status;

/// Names the way round where Go's client accepts more than this one.
pub(super) fn explain(error: kube::Error) -> String {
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

/// Why a request to the API server failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{}{}", .0.message, if .0.code == 403 { "; restore the rights with `helm upgrade`, or without the chart apply deploy/rbac.yaml" } else { "" })]
    Refused(Box<Status>),
    #[error("the API server cannot be reached: {0}")]
    Unreachable(String),
}

impl ApiError {
    /// Says whether the same request may work later.
    pub(crate) fn is_transient(&self) -> bool {
        self.code().is_none_or(is_transient)
    }

    /// Says whether a conditional write has found the object changed.
    pub(crate) fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Words it for someone who runs a command, and whose rights are not those of edgegate's own accounts.
    pub(crate) fn for_a_person(self) -> anyhow::Error {
        match self {
            Self::Refused(status) if status.code == 403 => {
                anyhow::anyhow!("{}; docs/fleet.md shows how to give the role edgegate:reader", status.message)
            }
            other => other.into(),
        }
    }

    /// Returns the HTTP status, if the API server answered.
    pub(crate) fn code(&self) -> Option<u16> {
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

pub(super) fn is_transient(code: u16) -> bool {
    code == 429 || code >= 500
}
