//! Applying the setting `access` to a request that its caller has the right to make.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::time::sleep;

use crate::auth::{Permit, Revocation};
use crate::config::{AccessKind, AccessRule};
use crate::https::Cause;
use crate::nodes::Directory;
use crate::telemetry::printable;
use crate::wire::NodeName;
use crate::wire::diagnosis::Code;

/// An open stream ends this soon after its node has got a rule's labels.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("the access rule \"{}\" does not allow {kind} on node {node}", printable(.rule))]
pub(super) struct RuledOut {
    rule: String,
    kind: AccessKind,
    node: NodeName,
}

impl Cause for RuledOut {
    fn status(&self) -> StatusCode {
        StatusCode::FORBIDDEN
    }

    fn code(&self) -> Option<Code> {
        Some(Code::RuleForbids)
    }
}

/// The rules, and the nodes' labels.
pub(crate) struct AccessRules {
    pub rules: Vec<AccessRule>,
    pub directory: Arc<Directory>,
}

impl AccessRules {
    /// Returns a permit that also ends when a rule comes to forbid it.
    pub(super) fn admit(self: &Arc<Self>, permit: Permit, kind: Option<AccessKind>) -> Result<Permit, RuledOut> {
        let Some(kind) = kind.filter(|kind| self.rules.iter().any(|rule| !rule.allow.contains(kind))) else {
            return Ok(permit);
        };
        self.check(permit.node(), kind)?;
        let (rules, node) = (self.clone(), permit.node().clone());
        Ok(permit.until(move || Box::pin(rules.clone().withdrawal(node.clone(), kind))))
    }

    async fn withdrawal(self: Arc<Self>, node: NodeName, kind: AccessKind) -> Revocation {
        loop {
            sleep(RECHECK_EVERY).await;
            if let Err(ruled_out) = self.check(&node, kind) {
                return Revocation::Withdrawn(ruled_out.to_string());
            }
        }
    }

    /// Every rule that covers the node must allow the access, so a label that an edge adds gains it nothing.
    fn check(&self, node: &NodeName, kind: AccessKind) -> Result<(), RuledOut> {
        let listed = self.directory.node(node.as_str());
        let labels = listed.as_ref().map_or(&[][..], |node| &node.labels);
        match self.rules.iter().find(|rule| !rule.allow.contains(&kind) && rule.covers(node, labels)) {
            Some(rule) => Err(RuledOut { rule: rule.name.clone(), kind, node: node.clone() }),
            None => Ok(()),
        }
    }
}
