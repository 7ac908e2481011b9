//! The address ranges on this host's own links, from the kernel's main routing table.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Context;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::net::has_ipv6;

pub(super) async fn on_link_ranges() -> anyhow::Result<Vec<IpNet>> {
    let read = async |path| tokio::fs::read_to_string(path).await.with_context(|| format!("cannot read {path}"));
    let ipv6 = if has_ipv6() { read("/proc/net/ipv6_route").await? } else { String::new() };
    Ok(parse(&read("/proc/net/route").await?, &ipv6))
}

/// A default route and one to loopback say nothing about who holds an address.
fn parse(ipv4: &str, ipv6: &str) -> Vec<IpNet> {
    let ipv4_address = |hex| u32::from_str_radix(hex, 16).ok().map(|bits| Ipv4Addr::from(bits.to_ne_bytes()));
    let ipv6_address = |hex| u128::from_str_radix(hex, 16).ok().map(Ipv6Addr::from);
    let ipv4 = ipv4.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [device, network, "00000000", _, _, _, _, mask, ..] if device != "lo" => {
            Some(Ipv4Net::with_netmask(ipv4_address(network)?, ipv4_address(mask)?).ok()?.into())
        }
        _ => None,
    });
    let ipv6 = ipv6.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [network, prefix, _, _, router, .., device] if device != "lo" && ipv6_address(router)?.is_unspecified() => {
            Some(Ipv6Net::new(ipv6_address(network)?, u8::from_str_radix(prefix, 16).ok()?).ok()?.into())
        }
        _ => None,
    });
    ipv4.chain(ipv6).filter(|range: &IpNet| range.prefix_len() > 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn only_routes_without_a_router_count() {
        let ipv4 = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n\
            ppp0\t00000000\t00000000\t0001\t0\t0\t0\t00000000\t0\t0\t0\n\
            eth0\t00004D0A\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0\n\
            eth0\t0000A8C0\t01004D0A\t0003\t0\t0\t0\t0000FFFF\t0\t0\t0\n";
        let none = "0".repeat(32);
        let ipv6 = format!(
            "fd77{0} 40 {none} 00 {none} 00000100 00000001 00000000 00000001 eth0\n\
             fd66{0} 40 {none} 00 fd77{0} 00000400 00000001 00000000 00000003 eth0\n",
            "0".repeat(28)
        );
        assert_eq!(parse(ipv4, &ipv6), ["10.77.0.0/24", "fd77::/64"].map(|range| range.parse::<IpNet>().unwrap()));
    }
}
