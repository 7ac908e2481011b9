//! The packet rules that the relay wants, apart from any program that installs them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

/// Only addresses and numbers, so no edge's text can reach a rule.
pub(super) struct Ruleset {
    pub targets: BTreeSet<SocketAddr>,
    pub port: u16,
    pub host_addresses: Vec<IpAddr>,
}

#[derive(Default)]
pub(super) struct Difference {
    pub added: Vec<SocketAddr>,
    pub removed: Vec<SocketAddr>,
}

impl Difference {
    pub(super) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    V4 = 4,
    V6 = 6,
}

impl Family {
    pub(super) const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub(super) fn of(target: &SocketAddr) -> Self {
        if target.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    fn has(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == (self == Self::V4)
    }
}

impl Ruleset {
    /// Replaces the targets at each of `ips`.
    pub(super) fn update(
        &mut self,
        ips: BTreeSet<IpAddr>,
        wanted_at: impl Fn(IpAddr) -> BTreeSet<SocketAddr>,
    ) -> Difference {
        let mut difference = Difference::default();
        for ip in ips {
            let wanted = wanted_at(ip);
            let here = SocketAddr::new(ip, 0)..=SocketAddr::new(ip, u16::MAX);
            difference.removed.extend(self.targets.extract_if(here, |target| !wanted.contains(target)));
            difference.added.extend(wanted.into_iter().filter(|target| self.targets.insert(*target)));
        }
        difference
    }

    pub(super) fn targets(&self, family: Family) -> impl Iterator<Item = &SocketAddr> {
        self.targets.iter().filter(move |target| family.has(target.ip()))
    }

    /// Where pods' connections go. A plain redirect needs an address on the interface that they
    /// arrive on, and some network plugins give it none.
    pub(super) fn for_pods(&self, family: Family) -> Option<SocketAddr> {
        self.host_addresses.iter().find(|ip| family.has(**ip)).map(|ip| SocketAddr::new(*ip, self.port))
    }
}
