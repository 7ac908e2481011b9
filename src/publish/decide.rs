//! What a Node's kubelet port and holder should be, as plain functions.
//!
//! A Node without a tunnel is written only if its port leads to no gateway at all. Otherwise kubectl would time
//! out on it instead of hearing why it is unreachable.

use std::cmp::Reverse;
use std::net::IpAddr;

use crate::config::{self, EDGED_PORT};
use crate::nodes::{Holder, Node};
use crate::watches::TunnelPorts;

/// Where the DNAT, or a relay, finds this gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    pub port: u16,
    pub address: Option<IpAddr>,
}

/// What to write on a Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Write {
    pub port: u16,
    /// `None` for a node with no tunnel here.
    pub holder: Option<Holder>,
}

/// This gateway's settings, and the gateways that there are.
pub(super) struct Facts<'a> {
    pub settings: &'a config::Cluster,
    pub record: &'a TunnelPorts,
}

impl Facts<'_> {
    /// Finds this gateway's endpoint, if any port leads here.
    pub(super) fn endpoint(&self, is_this_host: impl Fn(IpAddr) -> bool) -> Option<Endpoint> {
        let Self { settings, record } = self;
        let own = match settings.advertise_address {
            Some(address) => record.get_key_value(&address),
            // cloudcore's newest entry has the highest port. Of a dual-stack pod's two addresses, IPv4 comes first.
            None => record.iter().filter(|(ip, _)| is_this_host(**ip)).min_by_key(|(_, port)| Reverse(**port)),
        };
        let port = (settings.kubelet_port.map(config::Port::get))
            .or(settings.gateway_service.as_ref().map(|_| EDGED_PORT))
            .or(own.map(|(_, port)| *port))?;
        Some(Endpoint { port, address: settings.advertise_address.or(own.map(|(ip, _)| *ip)) })
    }

    /// Decides for a node with no tunnel here. It is written if it has edged's own port, or that of a gateway that
    /// is gone. Other ports are left alone, because an administrator may have set them.
    pub(super) fn adopt(&self, node: &Node, endpoint: Endpoint) -> Option<Write> {
        let port = node.kubelet_port.unwrap_or_default();
        let is_gone = |holder: Holder| {
            // A relay captures any port, and until the takeover the port may be cloudStream's.
            !self.settings.steered
                && self.settings.kubelet_port.is_none()
                && holder.shared_port != Some(port)
                && holder.address.is_some_and(|address| self.record.get(&address) != Some(&port))
        };
        let leads_nowhere = port != endpoint.port
            && !self.record.values().any(|recorded| *recorded == port)
            && ([0, EDGED_PORT].contains(&port) || node.holder.is_some_and(is_gone));
        leads_nowhere.then_some(Write { port: endpoint.port, holder: None })
    }
}

/// Decides for a node whose tunnel is here. `shared_port` is the one that tells it from others at its address.
pub(super) fn claim(node: &Node, endpoint: Endpoint, shared_port: Option<u16>) -> Option<Write> {
    let write =
        Write { port: shared_port.unwrap_or(endpoint.port), holder: Some(Holder::new(endpoint.address, shared_port)) };
    let lacks_condition = node.keeps_conditions() && !node.is_said_connected();
    (node.kubelet_port != Some(write.port) || node.holder != write.holder || lacks_condition).then_some(write)
}

/// Returns the other gateway that the Node names as its holder.
pub(super) fn rival(node: &Node, ours: Holder) -> Option<IpAddr> {
    node.holder?.address.filter(|other| Some(*other) != ours.address)
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ip(host: u8) -> IpAddr {
        IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, host))
    }

    const HERE: Endpoint = Endpoint { port: 10351, address: Some(ip(3)) };

    fn decide<T>(cluster: &str, decision: impl FnOnce(Facts<'_>) -> T) -> T {
        let settings = config::Config::parse(format!("cluster: {{{cluster}}}").as_bytes()).unwrap().cluster;
        decision(Facts { settings: &settings, record: &[(ip(3), 10351), (ip(4), 10352)].into() })
    }

    fn node(port: u16, holder: Option<(u8, Option<u16>)>) -> Node {
        let mut node = Node::new("a".parse().unwrap(), []);
        node.kubelet_port = Some(port);
        node.condition = Some(crate::nodes::TunnelCondition::connected(std::time::SystemTime::now()));
        node.holder = holder.map(|(host, shared_port)| Holder::new(Some(ip(host)), shared_port));
        node
    }

    #[test]
    fn the_endpoint_comes_from_the_settings_and_then_from_this_hosts_newest_entry() {
        for (cluster, own_hosts, expected) in [
            ("", &[3][..], Some((10351, Some(3)))),
            ("", &[3, 4], Some((10352, Some(4)))),
            ("", &[], None),
            ("advertiseAddress: 10.0.0.4", &[3], Some((10352, Some(4)))),
            ("advertiseAddress: 10.0.0.9", &[3], None),
            ("kubeletPort: 7", &[], Some((7, None))),
            ("gatewayService: edgegate", &[3], Some((EDGED_PORT, Some(3)))),
        ] {
            let endpoint = decide(cluster, |facts| facts.endpoint(|it| own_hosts.iter().any(|host| ip(*host) == it)));
            assert_eq!(endpoint, expected.map(|(port, host)| Endpoint { port, address: host.map(ip) }), "{cluster}");
        }
    }

    #[test]
    fn a_node_without_a_tunnel_is_written_only_if_its_port_leads_nowhere() {
        for (cluster, node, is_written) in [
            ("", node(EDGED_PORT, None), true),
            ("", node(0, None), true),
            ("", node(10353, Some((9, None))), true),
            ("kubeletPort: 10351", node(10353, Some((9, None))), false),
            ("steered: true, gatewayService: edgegate", node(10353, Some((9, None))), false),
            ("", node(10351, None), false),
            ("", node(10352, Some((9, None))), false),
            ("", node(10250, None), false),
            ("", node(10400, Some((9, Some(10400)))), false),
        ] {
            let write = decide(cluster, |facts| facts.adopt(&node, HERE));
            assert_eq!(write, is_written.then_some(Write { port: 10351, holder: None }), "{cluster} {node:?}");
        }
    }

    #[test]
    fn the_condition_alone_causes_a_write_unless_the_edge_would_erase_it() {
        for (release, is_written) in [(None, true), (Some(12), true), (Some(11), false)] {
            let mut node = node(10351, Some((3, None)));
            (node.condition, node.release) = (None, release);
            assert_eq!(claim(&node, HERE, None).is_some(), is_written, "{release:?}");
        }
    }

    #[test]
    fn a_node_with_a_tunnel_is_written_until_its_port_and_holder_are_ours() {
        for (node, shared_port, written, other) in [
            (node(10351, Some((3, None))), None, None, None),
            (node(10351, None), None, Some(10351), None),
            (node(EDGED_PORT, Some((3, None))), None, Some(10351), None),
            (node(10351, Some((4, None))), None, Some(10351), Some(ip(4))),
            (node(10351, Some((3, None))), Some(10400), Some(10400), None),
            (node(10400, Some((3, Some(10400)))), Some(10400), None, None),
            (node(10400, Some((3, Some(10400)))), None, Some(10351), None),
        ] {
            assert_eq!(claim(&node, HERE, shared_port).map(|write| write.port), written, "{node:?}");
            assert_eq!(rival(&node, Holder::new(HERE.address, None)), other);
        }
    }
}
