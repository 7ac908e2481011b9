//! The rules that the relay wants, and the program that installs them.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyhow::{bail, ensure};
use rustix::thread::{CapabilitySet, capabilities};

use super::iptables::Iptables;
use super::nftables;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Backend {
    /// The first of the others that works here
    Auto,
    Nftables,
    Iptables,
    IptablesLegacy,
}

/// Only addresses and numbers, so no edge's text can reach a rule.
pub struct Ruleset {
    pub targets: BTreeSet<SocketAddr>,
    pub port: u16,
    pub host_addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4 = 4,
    V6 = 6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    fn has(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == (self == Self::V4)
    }
}

impl Ruleset {
    pub fn targets(&self, family: Family) -> impl Iterator<Item = &SocketAddr> {
        self.targets.iter().filter(move |target| family.has(target.ip()))
    }

    /// Where pods' connections go. A plain redirect needs an address on the interface that they
    /// arrive on, and some network plugins give it none.
    pub fn for_pods(&self, family: Family) -> Option<SocketAddr> {
        self.host_addresses.iter().find(|ip| family.has(**ip)).map(|ip| SocketAddr::new(*ip, self.port))
    }
}

pub enum Firewall {
    Nftables,
    Iptables(Iptables),
}

impl Firewall {
    /// nftables goes first: its chains also run ahead of legacy iptables rules.
    pub async fn find(backend: Backend) -> anyhow::Result<Self> {
        ensure!(
            capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN),
            "the relay has no right to change packet rules; run it as root, with the capability NET_ADMIN"
        );
        let known = [
            (Backend::Nftables, Self::Nftables),
            (Backend::Iptables, Self::Iptables(Iptables { variant: "" })),
            (Backend::IptablesLegacy, Self::Iptables(Iptables { variant: "-legacy" })),
        ];
        let mut failures = Vec::new();
        for (_, firewall) in known.into_iter().filter(|(kind, _)| [Backend::Auto, *kind].contains(&backend)) {
            let probed = match &firewall {
                Self::Nftables => nftables::probe().await,
                Self::Iptables(iptables) => iptables.probe().await,
            };
            match probed {
                Ok(()) => return Ok(firewall),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        bail!("no rule program works here ({}); install nftables, or iptables and ipset", failures.join("; "))
    }

    pub async fn apply(&self, rules: &Ruleset) -> anyhow::Result<()> {
        match self {
            Self::Nftables => nftables::apply(rules).await,
            Self::Iptables(iptables) => iptables.apply(rules).await,
        }
    }

    pub async fn is_intact(&self, rules: &Ruleset) -> bool {
        match self {
            Self::Nftables => nftables::is_intact(rules).await,
            Self::Iptables(iptables) => iptables.is_intact(rules).await,
        }
    }

    pub async fn remove(&self) -> anyhow::Result<()> {
        match self {
            Self::Nftables => nftables::remove().await,
            Self::Iptables(iptables) => iptables.remove().await,
        }
    }
}

impl fmt::Display for Firewall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nftables => f.write_str("nftables"),
            Self::Iptables(Iptables { variant }) => write!(f, "iptables{variant}"),
        }
    }
}
