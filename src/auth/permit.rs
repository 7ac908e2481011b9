//! The proof of authorization that every stream needs, and the ways in which it ends.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};

use super::{Access, Gatekeeper, Identity, ReviewFailed, Target};
use crate::telemetry::printable;
use crate::wire::NodeName;

/// An open stream's right is looked up this often, which the cache mostly answers.
const RECHECK_EVERY: Duration = Duration::from_secs(10);

/// Proof that a caller may reach a target on a node. Only `Gatekeeper::authorize` makes one.
#[derive(Clone)]
pub(crate) struct Permit {
    node: NodeName,
    target: Target,
    caller: Arc<Identity>,
    access: Access,
    gatekeeper: Arc<Gatekeeper>,
    other_ends: Vec<Arc<dyn Fn() -> BoxFuture<'static, Revocation> + Send + Sync>>,
}

/// Why a permit no longer holds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Revocation {
    #[error("user \"{}\" may no longer {access} here", printable(.user))]
    RightLost { user: String, access: Access },
    #[error("the relay that carries it is stopping")]
    RelayStops,
    /// With the words in which a new request would be refused.
    #[error("{0}")]
    Withdrawn(String),
    /// With the reason that the operator gave.
    #[error("an operator ended it{}", .0.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default())]
    EndedByOperator(Option<String>),
}

impl Gatekeeper {
    /// Returns a permit if the caller has `access` on `node`.
    pub(crate) async fn authorize(
        self: &Arc<Self>,
        caller: Arc<Identity>,
        access: Access,
        node: NodeName,
        target: Target,
    ) -> Result<Option<Permit>, ReviewFailed> {
        let is_allowed = self.allows(&caller, access, Some(&node)).await?;
        Ok(is_allowed.then(|| Permit { node, target, caller, access, gatekeeper: self.clone(), other_ends: vec![] }))
    }
}

impl Permit {
    /// Returns the node that may be reached.
    pub(crate) fn node(&self) -> &NodeName {
        &self.node
    }

    /// Returns the name of the user who may reach it.
    pub(crate) fn user(&self) -> &str {
        &self.caller.name
    }

    /// Returns what may be reached on the node.
    pub(crate) fn target(&self) -> &Target {
        &self.target
    }

    /// Narrows the permit, so that it is also revoked when a future from `end` resolves.
    pub(crate) fn until(mut self, end: impl Fn() -> BoxFuture<'static, Revocation> + Send + Sync + 'static) -> Self {
        self.other_ends.push(Arc::new(end));
        self
    }

    /// Resolves once the permit no longer holds. An API server that is away revokes nothing.
    pub(crate) async fn revoked(&self) -> Revocation {
        let Self { node, caller, access, gatekeeper, .. } = self;
        let right_lost = async {
            loop {
                tokio::time::sleep(RECHECK_EVERY).await;
                if matches!(Box::pin(gatekeeper.allows(caller, *access, Some(node))).await, Ok(false)) {
                    return Revocation::RightLost { user: caller.name.clone(), access: *access };
                }
            }
        };
        select_all([right_lost.boxed()].into_iter().chain(self.other_ends.iter().map(|end| end().boxed()))).await.0
    }
}
