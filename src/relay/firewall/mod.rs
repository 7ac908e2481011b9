//! The programs that write the relay's packet rules, and the choice between them.

mod iptables;
mod nft_events;
mod nftables;
mod program;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
pub(crate) use program::run as run_program;
use rustix::thread::{CapabilitySet, capabilities};
use tokio::time::{Instant, sleep_until};

use self::iptables::Iptables;
use self::nft_events::NftEvents;
use crate::relay::capture::rules::{Difference, Family, Ruleset};

/// Our own writes are announced too, and a check lists the whole table.
const NFTABLES_CHECK_SPACING: Duration = Duration::from_secs(1);
const IPTABLES_CHECK_SPACING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Backend {
    /// The first of the others that works here
    Auto,
    Nftables,
    Iptables,
    IptablesLegacy,
}

pub(super) enum Firewall {
    Nftables(NftEvents),
    Iptables(Iptables),
}

impl Firewall {
    /// nftables goes first: its chains also run ahead of legacy iptables rules.
    pub(super) async fn find(backend: Backend) -> anyhow::Result<Self> {
        ensure!(
            capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN),
            "the relay has no right to change packet rules; run it as root, with the capability NET_ADMIN"
        );
        let known = [Backend::Nftables, Backend::Iptables, Backend::IptablesLegacy];
        let mut failures = Vec::new();
        for kind in known.into_iter().filter(|kind| [Backend::Auto, *kind].contains(&backend)) {
            match Self::probe(kind).await {
                Ok(firewall) => return Ok(firewall),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        bail!("no rule program works here ({}); install nftables, or iptables and ipset", failures.join("; "))
    }

    async fn probe(backend: Backend) -> anyhow::Result<Self> {
        if backend == Backend::Nftables {
            nftables::probe().await?;
            return Ok(Self::Nftables(NftEvents::subscribe().context("cannot listen for changes to nftables")?));
        }
        let iptables = if backend == Backend::IptablesLegacy { Iptables::Legacy } else { Iptables::Default };
        iptables.probe().await.map(|()| Self::Iptables(iptables))
    }

    /// Writes all the rules, and starts their lease.
    pub(super) async fn apply(&self, rules: &Ruleset) -> anyhow::Result<()> {
        match self {
            Self::Nftables(_) => nftables::apply(rules).await,
            Self::Iptables(iptables) => iptables.apply(rules).await,
        }
    }

    /// Writes only the targets that have changed.
    pub(super) async fn amend(&self, difference: &Difference) -> anyhow::Result<()> {
        match self {
            Self::Nftables(_) => nftables::amend(difference).await,
            Self::Iptables(_) => Iptables::amend(difference).await,
        }
    }

    /// Starts the rules' lease afresh.
    pub(super) async fn renew(&self, rules: &Ruleset) -> anyhow::Result<()> {
        match self {
            Self::Nftables(_) => nftables::renew(rules).await,
            Self::Iptables(_) => Iptables::renew(rules).await,
        }
    }

    /// Resolves when someone may have changed the rules since they were `checked`.
    pub(super) async fn check_is_due(&self, checked: Instant) {
        match self {
            Self::Nftables(events) => {
                sleep_until(checked + NFTABLES_CHECK_SPACING).await;
                events.touched(nftables::NAME).await;
            }
            Self::Iptables(_) => sleep_until(checked + IPTABLES_CHECK_SPACING).await,
        }
    }

    pub(super) async fn is_intact(&self, rules: &Ruleset) -> bool {
        match self {
            Self::Nftables(_) => nftables::is_intact(rules).await,
            Self::Iptables(iptables) => iptables.is_intact(rules).await,
        }
    }

    pub(super) async fn remove(&self) -> anyhow::Result<()> {
        match self {
            Self::Nftables(_) => nftables::remove().await,
            Self::Iptables(iptables) => iptables.remove().await,
        }
    }

    /// Removes what an earlier relay wrote with another program, which would steer to gateways that are gone.
    /// Failures are expected: a program may be missing, and both kinds of iptables use the same ipsets.
    pub(super) async fn remove_others(&self) {
        let own = if let Self::Iptables(iptables) = self { Some(*iptables) } else { None };
        if own.is_some() {
            nftables::remove().await.ok();
        }
        for other in [Iptables::Default, Iptables::Legacy] {
            if !other.is_the_same_as(own).await {
                other.remove().await.ok();
            }
        }
    }
}

impl fmt::Display for Firewall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nftables(_) => f.write_str("nftables"),
            Self::Iptables(iptables) => f.write_str(&iptables.program(Family::V4)),
        }
    }
}
