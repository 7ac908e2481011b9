//! The steps of an install that need judgement. The chart runs them as its hooks.
//!
//! Facts are read first. The checks and the plan are plain functions of them, and only
//! `apply` changes anything.

mod apply;
mod checks;
mod edges;
mod facts;
mod host;
mod plan;
mod record;
mod restart;
mod signer;
#[cfg(test)]
mod tests;
mod verify;

use std::time::Duration;

use anyhow::{Context, bail};
use tokio::time::{Instant, sleep};

pub(crate) use checks::Check;
pub(crate) use host::{clean_host, own_state_folder};
pub(crate) use verify::verify;

use self::facts::Facts;
use self::plan::Step;
use crate::config::Config;
use crate::kube::Cluster;

const POLL: Duration = Duration::from_millis(500);

/// What is being installed.
pub(crate) struct Wanted {
    pub config: Config,
    /// The text of `config`.
    pub settings: String,
    pub is_behind_service: bool,
    /// Whether the gateway needs a copy of KubeEdge's CA certificate.
    pub copies_ca: bool,
    pub skipped: Vec<Check>,
}

pub(crate) struct Installer {
    pub cluster: Cluster,
    pub dry_run: bool,
    /// Tells the operator what is change.
    pub say: fn(&str),
}

impl Installer {
    /// Checks the cluster, and then clears the way for the gateway.
    pub(crate) async fn prepare(&self, wanted: &Wanted) -> anyhow::Result<()> {
        let facts = Box::pin(Facts::for_install(self, wanted)).await.context("cannot read the cluster")?;
        let objections = checks::objections(&facts, wanted);
        if !objections.is_empty() {
            let list: Vec<_> = objections.iter().map(ToString::to_string).collect();
            bail!(
                "the install stops here, and nothing was changed.\n\n{}\n\nThen run the command again, with \
                 `helm upgrade --install` in place of `helm install`.",
                list.join("\n\n")
            );
        }
        (self.say)("The checks pass.");
        self.carry_out(plan::for_install(&facts, wanted)?).await
    }

    /// Puts back what `prepare` changed, once the chart's pods are gone.
    pub(crate) async fn restore(&self) -> anyhow::Result<()> {
        if !self.dry_run {
            host::await_cleanup(self).await?;
        }
        let facts = Box::pin(Facts::for_uninstall(&self.cluster)).await.context("cannot read the cluster")?;
        self.carry_out(plan::for_uninstall(&facts)?).await
    }

    async fn carry_out(&self, steps: Vec<Step>) -> anyhow::Result<()> {
        if steps.is_empty() {
            (self.say)("There is nothing to change.");
        }
        for step in steps {
            (self.say)(&format!("{}: {step}", if self.dry_run { "Would do" } else { "Doing" }));
            if !self.dry_run {
                Box::pin(apply::apply(&self.cluster, &step)).await.with_context(|| format!("cannot {step}"))?;
            }
        }
        Ok(())
    }
}

/// Repeats `attempt` until it succeeds, and otherwise returns its last error.
async fn until<T>(patience: Duration, mut attempt: impl AsyncFnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => sleep(POLL).await,
            result => return result.with_context(|| format!("after waiting {patience:?}")),
        }
    }
}
