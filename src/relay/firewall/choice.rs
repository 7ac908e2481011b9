//! Which rule programs suit a host, in the order to try them.

use anyhow::ensure;

/// Before this, the kernel looks for a half-open connection at the listener of its port, which is not the relay's.
const OLDEST_KERNEL: (u32, u32) = (4, 4);
/// Before this, NAT in nftables and NAT in legacy iptables break each other.
const MIXES_NAT_SINCE: (u32, u32) = (4, 18);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(in crate::relay) enum Backend {
    /// The kind that this host's own rules use, or else the first that works
    Auto,
    Nftables,
    Iptables,
    IptablesLegacy,
}

/// What others have written with one kind of rules.
#[derive(Clone, Copy, Default)]
pub(super) struct HostRules {
    pub has_nat: bool,
    /// The kubelet's or kube-proxy's.
    pub has_kubernetes: bool,
}

#[derive(Default)]
pub(super) struct Host {
    /// As in `5.15.0-91-generic`.
    pub kernel: String,
    /// The usual `iptables` writes these too.
    pub nftables: HostRules,
    pub legacy: HostRules,
    /// On an old kernel, even an empty table takes NAT away from nftables.
    pub has_legacy_nat_table: bool,
    pub is_iptables_legacy: bool,
}

impl Host {
    pub(super) fn candidates(&self, wanted: Backend) -> anyhow::Result<Vec<Backend>> {
        let Self { kernel, nftables, legacy, .. } = self;
        let is_before = |oldest| self.version().is_some_and(|version| version < oldest);
        ensure!(
            !is_before(OLDEST_KERNEL),
            "this host has Linux {kernel}, and the relay needs 4.4 or later; upgrade it"
        );
        let mut candidates = match wanted {
            Backend::Auto if (legacy.has_kubernetes, legacy.has_nat) > (nftables.has_kubernetes, nftables.has_nat) => {
                vec![Backend::IptablesLegacy, Backend::Nftables, Backend::Iptables]
            }
            Backend::Auto => vec![Backend::Nftables, Backend::Iptables, Backend::IptablesLegacy],
            chosen => vec![chosen],
        };
        if is_before(MIXES_NAT_SINCE) {
            candidates
                .retain(|kind| if self.is_legacy(*kind) { !nftables.has_nat } else { !self.has_legacy_nat_table });
        }
        ensure!(
            !candidates.is_empty(),
            "on Linux {kernel}, NAT in nftables and in legacy iptables break each other, and this host has the other \
             kind. Use --backend auto, and have the host's own rules keep to one kind"
        );
        Ok(candidates)
    }

    fn is_legacy(&self, kind: Backend) -> bool {
        kind == Backend::IptablesLegacy || (kind == Backend::Iptables && self.is_iptables_legacy)
    }

    fn version(&self) -> Option<(u32, u32)> {
        let mut numbers = self.kernel.split(|character: char| !character.is_ascii_digit());
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use Backend::{Auto, Iptables, IptablesLegacy, Nftables};

    use super::*;

    #[test]
    fn the_hosts_own_kind_comes_first_and_an_old_kernel_never_gets_both() {
        let none = HostRules::default();
        let nat = HostRules { has_nat: true, ..none };
        let kubernetes = HostRules { has_kubernetes: true, ..nat };
        for (kernel, nftables, legacy, wanted, expected) in [
            ("6.1.0", none, none, Auto, &[Nftables, Iptables, IptablesLegacy][..]),
            ("6.1.0", kubernetes, nat, Auto, &[Nftables, Iptables, IptablesLegacy]),
            ("6.1.0", nat, kubernetes, Auto, &[IptablesLegacy, Nftables, Iptables]),
            ("4.18.0-513.el8", none, nat, Nftables, &[Nftables]),
            ("4.15.0-213-generic", none, nat, Auto, &[IptablesLegacy]),
            ("4.15.0-213-generic", nat, none, Auto, &[Nftables, Iptables]),
            ("4.15.0-213-generic", none, nat, Iptables, &[]),
            ("4.15.0-213-generic", nat, none, IptablesLegacy, &[]),
            ("3.10.0-1160.el7", none, nat, Auto, &[]),
        ] {
            let host = Host {
                kernel: kernel.into(),
                nftables,
                legacy,
                has_legacy_nat_table: legacy.has_nat,
                ..Host::default()
            };
            assert_eq!(host.candidates(wanted).unwrap_or_default(), expected, "{kernel} {wanted:?}");
        }
    }
}
