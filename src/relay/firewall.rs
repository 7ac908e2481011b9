//! Choosing the program that installs the relay's packet rules.

use std::fmt;

use anyhow::{Context, bail, ensure};
use rustix::thread::{CapabilitySet, capabilities};

use super::iptables::Iptables;
use super::nft_events::NftEvents;
use super::nftables;
use super::rules::{Difference, Ruleset};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Backend {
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
        let (known, mut failures) = ([Backend::Nftables, Backend::Iptables, Backend::IptablesLegacy], Vec::new());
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
        let iptables = Iptables { variant: if backend == Backend::IptablesLegacy { "-legacy" } else { "" } };
        iptables.probe().await.map(|()| Self::Iptables(iptables))
    }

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

    pub(super) async fn is_intact(&self, rules: &Ruleset) -> bool {
        match self {
            Self::Nftables(events) => nftables::is_intact(rules, events).await,
            Self::Iptables(iptables) => iptables.is_intact(rules).await,
        }
    }

    pub(super) async fn remove(&self) -> anyhow::Result<()> {
        match self {
            Self::Nftables(_) => nftables::remove().await,
            Self::Iptables(iptables) => iptables.remove().await,
        }
    }
}

impl fmt::Display for Firewall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nftables(_) => f.write_str("nftables"),
            Self::Iptables(Iptables { variant }) => write!(f, "iptables{variant}"),
        }
    }
}
