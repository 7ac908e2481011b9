//! Who is calling, and whether they may.

mod cache;
mod insiders;
mod lent;
mod permit;
mod review;
mod turns;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use derive_more::Display;
pub(crate) use insiders::Insiders;
pub(crate) use permit::{Permit, Revocation};
pub(crate) use review::Reviewer;
use serde::Serialize;
pub(crate) use turns::Turns;

use crate::wire::NodeName;

/// An authenticated user.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Identity {
    pub name: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    pub extra: Option<BTreeMap<String, Vec<String>>>,
}

/// A verb on any one of some subresources of `nodes`, tried in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("{verb} nodes/{}", subresources.join(" or nodes/"))]
pub struct Access {
    pub verb: &'static str,
    pub subresources: &'static [&'static str],
}

/// What a request is for on its node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Kubelet,
    NodePort(u16),
    PodPort { namespace: String, name: String, port: u16 },
}

/// Why a review has no result. There is no answer from the API server, so nothing is allowed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ReviewFailed {
    #[error("{0}")]
    Unanswered(Arc<str>),
    /// The gateway may not ask.
    #[error("{0}")]
    LacksRights(Arc<str>),
    #[error("too many tokens from {0} wait to be checked, or have failed; try again later")]
    Crowded(IpAddr),
}

/// Authenticates and authorizes callers, by asking the API server or by the settings alone.
pub(crate) enum Gatekeeper {
    /// With no cluster: these common names may do everything, and nobody else anything.
    Subjects(HashSet<String>),
    Cluster(Box<Reviewer>),
}

impl Gatekeeper {
    /// Returns the user behind a bearer token, or `None` if the token is not valid. With no `audience`, it must be
    /// meant for the API server.
    pub(crate) async fn identify_token(
        &self,
        token: &str,
        audience: Option<&str>,
        source: IpAddr,
    ) -> Result<Option<Arc<Identity>>, ReviewFailed> {
        match self {
            Self::Subjects(_) => Ok(None),
            Self::Cluster(reviewer) => reviewer.token(token, audience, source).await,
        }
    }

    /// Says whether a caller has `access` to every node.
    pub(crate) async fn allows_on_all_nodes(&self, caller: &Identity, access: Access) -> Result<bool, ReviewFailed> {
        self.allows(caller, access, None).await
    }

    async fn allows(&self, caller: &Identity, access: Access, node: Option<&NodeName>) -> Result<bool, ReviewFailed> {
        match self {
            Self::Subjects(subjects) => Ok(subjects.contains(&caller.name)),
            Self::Cluster(reviewer) => reviewer.allows(caller, access, node).await,
        }
    }
}
