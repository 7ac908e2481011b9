//! Which of the addresses that an edge reports are never its own.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Owner;
use crate::config::Config;
use crate::wire::{Address, NodeName};

/// For an edge at the address of the API server or of a cloud node, whose certificate would also be good for those.
pub(crate) const SECOND_ADDRESS: &str = "If edgecore runs on that host, give the host a second address, for example with \
    `ip address add 192.168.7.1/32 dev lo`, set it as modules.edged.nodeIP, and restart edgecore.";

/// Why an address stays out of a node's certificate.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LeftOut {
    #[error("it is neither an IP address nor a plain DNS name")]
    Malformed,
    #[error("it is a loopback, unspecified, link-local or multicast address")]
    NotRoutable,
    #[error("localhost, kubernetes, kubernetes.default and names under .svc belong to the cluster")]
    ClusterName,
    #[error("it is outside certificates.addressRanges")]
    OutsideRanges,
    #[error("it belongs to {0}")]
    Owned(Owner),
    #[error("it is the name of the node {0}")]
    OtherNode(NodeName),
    #[error("the node reports more than {0} addresses")]
    TooMany(usize),
}

/// The rules that an address must meet, whoever else holds it.
#[derive(Clone, Debug, Default)]
pub struct NamePolicy {
    /// Empty allows every range.
    pub address_ranges: Vec<IpNet>,
}

impl NamePolicy {
    /// Takes the rules from the settings.
    pub fn of(config: &Config) -> Self {
        Self { address_ranges: config.certificates.address_ranges.clone() }
    }

    /// Checks one address.
    pub fn check(&self, address: &Address) -> Result<(), LeftOut> {
        match address {
            Address::Ip(ip) if !is_routable(*ip) => Err(LeftOut::NotRoutable),
            Address::Ip(ip) if !self.in_ranges(ip) => Err(LeftOut::OutsideRanges),
            Address::Dns(name) if is_cluster_name(name.as_str()) => Err(LeftOut::ClusterName),
            _ => Ok(()),
        }
    }

    fn in_ranges(&self, ip: &IpAddr) -> bool {
        self.address_ranges.is_empty() || self.address_ranges.iter().any(|range| range.contains(ip))
    }
}

fn is_routable(ip: IpAddr) -> bool {
    let local = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(local || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}

/// The names by which the API server, a Service or the local host is known.
fn is_cluster_name(name: &str) -> bool {
    let labels: Vec<_> = name.split('.').collect();
    matches!(labels[..], ["localhost", ..] | [.., "localhost"] | ["kubernetes"] | ["kubernetes", "default", ..])
        || labels.iter().skip(1).any(|label| *label == "svc")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_only_resembles_the_clusters_is_a_nodes_to_use() {
        for name in ["kubernetes-e1", "kubernetes.example.com", "localhost-1", "edge.svc1.example.com", "svc"] {
            assert!(!is_cluster_name(name), "{name}");
        }
        for name in
            ["kubernetes", "kubernetes.default", "kubernetes.default.svc.cluster.local", "db.prod.svc", "a.localhost"]
        {
            assert!(is_cluster_name(name), "{name}");
        }
    }
}
