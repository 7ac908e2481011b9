//! What can be seen only on the API server's own host.

use std::net::SocketAddr;

use crate::local::run_program;

/// This host's NAT rules.
#[derive(Debug, Default)]
pub(super) struct Rules {
    pub listing: String,
    pub has_relay: bool,
}

impl Rules {
    /// `None` without root or without the programs.
    pub(super) async fn read() -> Option<Self> {
        let mut listings = Vec::new();
        for program in ["iptables-save", "iptables-nft-save", "iptables-legacy-save"] {
            listings.extend(run_program(program, &["-t", "nat"], "").await);
        }
        let tables = run_program("nft", &["list", "tables"], "").await.unwrap_or_default();
        let listing = Some(listings).filter(|listings| !listings.is_empty())?.concat();
        Some(Self { has_relay: tables.contains("inet edgegate") || listing.contains("-j EDGEGATE-OUTPUT"), listing })
    }

    /// Where the first of KubeEdge's rules for `port` leads.
    pub(super) fn dnat_target(&self, port: u16) -> Option<SocketAddr> {
        let is_hooked =
            self.listing.lines().any(|line| line.starts_with("-A OUTPUT ") && line.ends_with("-j TUNNEL-PORT"));
        let mut rules = self.listing.lines().filter(|line| is_hooked && line.starts_with("-A TUNNEL-PORT "));
        rules.find(|rule| rule.contains(&format!("--dport {port} ")))?.rsplit(' ').next()?.parse().ok()
    }
}
