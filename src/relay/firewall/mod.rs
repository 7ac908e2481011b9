//! The programs that write the relay's packet rules, and the choice between them.

mod choice;
mod iptables;
mod nft_events;
mod nftables;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::thread::{CapabilitySet, capabilities};
use tokio::time::{Instant, sleep_until};
use tracing::debug;

pub(super) use self::choice::Backend;
use self::choice::Host;
use self::iptables::Iptables;
use self::nft_events::NftEvents;
use crate::relay::capture::rules::{Difference, Family, Ruleset};

/// Our own writes are announced too, and a check lists the whole table.
const NFTABLES_CHECK_SPACING: Duration = Duration::from_secs(1);
const IPTABLES_CHECK_SPACING: Duration = Duration::from_secs(2);

pub(super) enum Firewall {
    Nftables(NftEvents),
    Iptables(Iptables),
}

impl Firewall {
    /// Finds a rule program that suits this host, and can write everything that `rules` may come to need.
    pub(super) async fn find(backend: Backend, rules: &Ruleset) -> anyhow::Result<Self> {
        ensure_right()?;
        let host = Host {
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            nftables: nftables::host_rules().await,
            legacy: Iptables::host_rules().await,
            has_legacy_nat_table: Iptables::Legacy.has_table(Family::V4, "nat").await,
            is_iptables_legacy: Iptables::Default.is_legacy().await,
        };
        let mut failures = Vec::new();
        for kind in host.candidates(backend)? {
            match Self::probe(kind, rules).await {
                Ok(firewall) => return Ok(firewall),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        bail!(
            "no rule program works here ({}); install nftables, or iptables and ipset, with the kernel's modules for \
             NAT, tproxy and socket matching",
            failures.join("; ")
        )
    }

    async fn probe(backend: Backend, rules: &Ruleset) -> anyhow::Result<Self> {
        if backend == Backend::Nftables {
            nftables::probe(&rules.sample()).await?;
            return Ok(Self::Nftables(NftEvents::subscribe().context("cannot listen for changes to nftables")?));
        }
        let iptables = if backend == Backend::IptablesLegacy { Iptables::Legacy } else { Iptables::Default };
        iptables.probe(rules).await.map(|()| Self::Iptables(iptables))
    }

    /// Says whether an earlier relay has left rules that keep everyone from cloudStream, with any program.
    pub(super) async fn has_taken_over() -> bool {
        nftables::has_guard().await || Iptables::Default.has_guard().await || Iptables::Legacy.has_guard().await
    }

    /// Writes all the rules.
    pub(super) async fn apply(&self, rules: &Ruleset) -> anyhow::Result<()> {
        let Self::Iptables(iptables) = self else { return nftables::apply(rules).await };
        iptables.apply(rules).await?;
        // These chains translate nothing, so they are safe beside iptables on any kernel.
        if let Err(error) = nftables::apply_disguise(rules).await {
            debug!("connections from a bridge meet the firewall at the relay's own port: {error:#}");
        }
        Ok(())
    }

    /// Writes only the targets that have changed.
    pub(super) async fn amend(&self, difference: &Difference) -> anyhow::Result<()> {
        match self {
            Self::Nftables(_) => nftables::amend(difference).await,
            Self::Iptables(_) => Iptables::amend(difference).await,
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
            Self::Iptables(iptables) => {
                nftables::remove().await.ok();
                iptables.remove().await
            }
        }
    }

    /// Removes what an earlier relay wrote with a kind of iptables that this one does not use.
    /// Failures are expected: a program may be missing, and both kinds of iptables use the same ipsets.
    pub(super) async fn remove_others(&self) {
        let own = if let Self::Iptables(iptables) = self { Some(*iptables) } else { None };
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

fn ensure_right() -> anyhow::Result<()> {
    ensure!(
        capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN),
        "edgegate has no right to change packet rules; run it as root, with the capability NET_ADMIN"
    );
    Ok(())
}

/// Removes whatever a relay has written on this host, with any program.
pub(crate) async fn remove_rules() -> anyhow::Result<()> {
    ensure_right()?;
    // A program that this host lacks may never have been used, so only what is left afterwards counts.
    let tried = [nftables::remove().await, Iptables::Default.remove().await, Iptables::Legacy.remove().await];
    let failures: Vec<_> = tried.iter().filter_map(|it| Some(format!("{:#}", it.as_ref().err()?))).collect();
    let has_no_nft = tried.first().is_some_and(Result::is_err);
    ensure!(
        !has_no_nft && !Firewall::has_taken_over().await,
        "rules may be left ({}); install nftables, iptables and ipset, or reboot this host",
        failures.join("; ")
    );
    Ok(())
}

/// Says whether the kernel has `br_netfilter`, or may have it. Asking iptables would load it, and so change the host.
pub(super) fn filters_bridges() -> bool {
    let settings = std::path::Path::new("/proc/sys/net");
    settings.join("bridge").exists() || !settings.exists()
}
