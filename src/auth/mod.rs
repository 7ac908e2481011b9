//! Who is calling, and whether they may.

mod cache;
mod insiders;
mod review;
mod turns;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

pub(crate) use insiders::Insiders;
pub(crate) use review::Reviewer;

use crate::telemetry::printable;
use crate::wire::NodeName;

/// An open stream's right is looked up this often, which the cache mostly answers.
const RECHECK_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Identity {
    pub name: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    pub extra: Option<BTreeMap<String, Vec<String>>>,
}

/// A verb on any one of some subresources of `nodes`, tried in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub verb: &'static str,
    pub subresources: &'static [&'static str],
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} nodes/{}", self.verb, self.subresources.join(" or nodes/"))
    }
}

/// What a request is for on its node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Kubelet,
    NodePort(u16),
    PodPort { namespace: String, name: String, port: u16 },
}

/// Proof that a caller may reach a target on a node. Only this module makes one.
#[derive(Clone, Debug)]
pub(crate) struct Permit {
    node: NodeName,
    target: Target,
    caller: Arc<Identity>,
    access: Access,
}

impl Permit {
    pub(crate) fn node(&self) -> &NodeName {
        &self.node
    }

    pub(crate) fn user(&self) -> &str {
        &self.caller.name
    }

    pub(crate) fn target(&self) -> &Target {
        &self.target
    }
}

/// There is no answer from the API server, so nothing is allowed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ReviewFailed {
    #[error("{0}")]
    Unanswered(Arc<str>),
    #[error("too many tokens from {0} wait to be checked, or have failed; try again later")]
    Crowded(IpAddr),
}

pub(crate) enum Gatekeeper {
    /// With no cluster: these common names may do everything, and nobody else anything.
    Subjects(HashSet<String>),
    Cluster(Box<Reviewer>),
}

impl Gatekeeper {
    pub(crate) async fn identify_token(
        &self,
        token: &str,
        source: IpAddr,
    ) -> Result<Option<Arc<Identity>>, ReviewFailed> {
        match self {
            Self::Subjects(_) => Ok(None),
            Self::Cluster(reviewer) => reviewer.token(token, None, source).await,
        }
    }

    pub(crate) async fn authorize(
        &self,
        caller: &Arc<Identity>,
        access: Access,
        node: NodeName,
        target: Target,
    ) -> Result<Option<Permit>, ReviewFailed> {
        let is_allowed = self.allows(caller, access, Some(&node)).await?;
        Ok(is_allowed.then(|| Permit { node, target, caller: caller.clone(), access }))
    }

    /// Resolves, with the reason, once the right behind `permit` is gone. An API server that is
    /// away revokes nothing.
    pub(crate) async fn revocation(&self, permit: &Permit) -> String {
        let Permit { node, caller, access, .. } = permit;
        loop {
            tokio::time::sleep(RECHECK_EVERY).await;
            if matches!(Box::pin(self.allows(caller, *access, Some(node))).await, Ok(false)) {
                return format!("user \"{}\" may no longer {access} here", printable(&caller.name));
            }
        }
    }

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
