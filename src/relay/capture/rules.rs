//! The packet rules that the relay wants, apart from any program that installs them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::chains::rules_of;
use super::steering::Steering;
use crate::wire::short_digest;

/// Everything that the packet rules are made from.
#[derive(Default)]
pub(in crate::relay) struct Ruleset {
    /// The destinations whose connections are redirected to the relay.
    pub targets: BTreeSet<SocketAddr>,
    /// The relay's port.
    pub port: u16,
    pub host_addresses: Vec<IpAddr>,
    pub steering: Option<Steering>,
    /// How long the kernel applies the rules after they were last renewed. Rules that nobody could remove thus
    /// stop working by themselves.
    pub lease: Duration,
}

#[derive(Default)]
pub(in crate::relay) struct Difference {
    pub added: Vec<SocketAddr>,
    pub removed: Vec<SocketAddr>,
}

impl Difference {
    pub(in crate::relay) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Family {
    V4 = 4,
    V6 = 6,
}

impl Family {
    pub(in crate::relay) const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub(in crate::relay) fn of(target: &SocketAddr) -> Self {
        if target.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub(in crate::relay) fn has(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == (self == Self::V4)
    }
}

impl Ruleset {
    /// Replaces the targets at each of `ips`.
    pub(in crate::relay) fn update(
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

    /// The comment on each rule, by which a listing shows whether these very rules are in force.
    pub(in crate::relay) fn stamp(&self) -> String {
        let rules = Family::BOTH.map(|family| rules_of(self, family));
        format!("edgegate-{:.12}", short_digest(format!("{rules:?} {:?}", self.lease).as_bytes()))
    }

    pub(in crate::relay) fn targets(&self, family: Family) -> impl Iterator<Item = &SocketAddr> {
        self.targets.iter().filter(move |target| family.has(target.ip()))
    }

    /// Where pods' connections go. A plain redirect needs an address on the interface that they
    /// arrive on, and some network plugins give it none.
    pub(in crate::relay) fn for_pods(&self, family: Family) -> Option<SocketAddr> {
        self.host_addresses.iter().find(|ip| family.has(**ip)).map(|ip| SocketAddr::new(*ip, self.port))
    }
}
