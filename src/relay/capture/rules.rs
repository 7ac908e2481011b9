//! The packet rules that the relay wants, apart from any program that installs them.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::steering::Steering;

/// Everything that the packet rules are made from.
#[derive(Default)]
pub(in crate::relay) struct Ruleset {
    /// The destinations whose connections are redirected to the relay.
    pub targets: BTreeSet<SocketAddr>,
    /// The relay's port.
    pub port: u16,
    /// The port of this host's own kubelet, as which connections to the targets meet the firewall.
    pub kubelet_port: u16,
    pub host_addresses: Vec<IpAddr>,
    pub steering: Option<Steering>,
    /// Whether the kernel has `br_netfilter`, which applies these rules inside bridges.
    pub filters_bridges: bool,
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

    pub(in crate::relay) fn loopback(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::LOCALHOST.into(),
            Self::V6 => Ipv6Addr::LOCALHOST.into(),
        }
    }
}

impl Ruleset {
    /// Returns rules that use every feature that real ones can, for finding out whether a host has them.
    pub(in crate::relay) fn sample(&self) -> Self {
        Self {
            targets: BTreeSet::new(),
            host_addresses: self.host_addresses.clone(),
            steering: Some(Steering::sample()),
            ..*self
        }
    }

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

    pub(in crate::relay) fn targets(&self, family: Family) -> impl Iterator<Item = &SocketAddr> {
        self.targets.iter().filter(move |target| family.has(target.ip()))
    }

    /// Where pods' connections go. A plain redirect needs an address on the interface that they
    /// arrive on, and some network plugins give it none.
    pub(in crate::relay) fn host_address(&self, family: Family) -> Option<IpAddr> {
        self.host_addresses.iter().copied().find(|ip| family.has(*ip))
    }
}
