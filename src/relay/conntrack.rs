//! The tunnels that cloudStream has on this host.
//!
//! The host's connection tracking is the one place that shows them both for a cloudcore on the host's network and for
//! one in a pod.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::capture::steering::Steering;
use crate::local::is_local_address;
use crate::local::run_program;
use crate::net::has_ipv6;

/// Returns the far end of each connection to cloudStream's tunnel port.
pub(super) async fn tunnels(steering: &Steering) -> anyhow::Result<BTreeSet<SocketAddr>> {
    let is_cloud_stream = |at: SocketAddr| steering.pod_listeners.contains(&at) || is_local_address(at.ip());
    let mut peers = BTreeSet::new();
    for family in ["ipv4"].into_iter().chain(has_ipv6().then_some("ipv6")) {
        for port in steering.tunnel_ports().map(|port| port.to_string()) {
            let filter = ["-L", "-f", family, "-p", "tcp", "--state", "ESTABLISHED", "--reply-port-src", &port];
            let listing = run_program("conntrack", &filter, "").await?;
            peers.extend(listing.lines().filter_map(ends).filter(|ends| is_cloud_stream(ends.1)).map(|ends| ends.0));
        }
    }
    Ok(peers)
}

/// Returns who dialled, and who answers after any translation.
fn ends(line: &str) -> Option<(SocketAddr, SocketAddr)> {
    let values = |key| line.split_whitespace().filter_map(move |word| word.strip_prefix(key));
    let source = |(ip, port): (&str, &str)| Some(SocketAddr::new(ip.parse::<IpAddr>().ok()?, port.parse().ok()?));
    let mut sources = values("src=").zip(values("sport=")).map(source);
    sources.next()?.zip(sources.next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_through_a_node_port_shows_the_edge_and_the_pod() {
        let line = "tcp      6 86399 ESTABLISHED src=10.77.0.11 dst=10.77.0.3 sport=41234 dport=30004 src=10.80.3.5 \
                    dst=10.80.3.1 sport=10004 dport=5120 [ASSURED] mark=0 use=1";
        assert_eq!(ends(line), "10.77.0.11:41234".parse().ok().zip("10.80.3.5:10004".parse().ok()));
        assert_eq!(ends("conntrack v1.4.7: 0 flow entries have been shown."), None);
    }
}
