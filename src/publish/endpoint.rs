//! Which kubelet port leads to this gateway, and which Nodes lack it. It does no I/O.
//!
//! A Node without a tunnel is written only if its port leads to no gateway at all. Otherwise kubectl would time
//! out on it instead of hearing why it is unreachable.

use std::cmp::Reverse;
use std::net::IpAddr;

use crate::config::{self, EDGED_PORT};
use crate::nodes::{Holder, Node, Replica, Replicas};

/// Where the DNAT, or a relay, finds this gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    pub port: u16,
    pub address: Option<IpAddr>,
}

impl Endpoint {
    /// Says whether a Node lacks what a tunnel here calls for. `shared_port` tells it from others at its address.
    pub(super) fn is_missing_from(self, node: &Node, shared_port: Option<u16>) -> bool {
        node.kubelet_port != Some(shared_port.unwrap_or(self.port))
            || node.holder.and_then(|holder| holder.shared_port) != shared_port
            || node.lacks_connected_condition()
    }
}

/// This gateway's settings, and the gateways that there are.
pub(super) struct Facts<'a> {
    pub settings: &'a config::Cluster,
    pub replicas: &'a Replicas,
}

impl Facts<'_> {
    /// Finds this gateway's endpoint, if any port leads here.
    pub(super) fn endpoint(&self, is_this_host: impl Fn(IpAddr) -> bool) -> Option<Endpoint> {
        let Self { settings, replicas } = self;
        let own = match settings.advertise_address {
            Some(address) => replicas.get(address),
            // cloudcore's newest entry has the highest port. Of a dual-stack pod's two addresses, IPv4 comes first.
            None => replicas.all().filter(|it| is_this_host(it.ip)).min_by_key(|it| Reverse(it.kubelet_port())),
        };
        let port = (settings.kubelet_port.map(config::Port::get))
            .or(settings.gateway_service.as_ref().map(|_| EDGED_PORT))
            .or(own.map(Replica::kubelet_port))?;
        Some(Endpoint { port, address: settings.advertise_address.or(own.map(|it| it.ip)) })
    }

    /// Returns the port for a node with no tunnel here, if it has edged's own or that of a gateway that is gone.
    /// Other ports are left alone, because an administrator may have set them.
    pub(super) fn adopt(&self, node: &Node, endpoint: Endpoint) -> Option<u16> {
        let port = node.kubelet_port.unwrap_or_default();
        let is_gone = |holder: Holder| {
            // A relay captures any port, and until the takeover the port may be cloudStream's.
            !self.settings.steered
                && self.settings.kubelet_port.is_none()
                && holder.shared_port != Some(port)
                && holder
                    .address
                    .is_some_and(|address| self.replicas.get(address).map(Replica::kubelet_port) != Some(port))
        };
        let leads_nowhere = port != endpoint.port
            && !self.replicas.has_port(port)
            && ([0, EDGED_PORT].contains(&port) || node.holder.is_some_and(is_gone));
        leads_nowhere.then_some(endpoint.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::Source;

    const fn ip(host: u8) -> IpAddr {
        IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, host))
    }

    const HERE: Endpoint = Endpoint { port: 10351, address: Some(ip(3)) };

    fn decide<T>(cluster: &str, decision: impl FnOnce(Facts<'_>) -> T) -> T {
        let settings = config::Config::parse(format!("cluster: {{{cluster}}}").as_bytes()).unwrap().cluster;
        decision(Facts {
            settings: &settings,
            replicas: &Replicas::of(&[(3, Source::Record { port: 10351 }), (4, Source::Record { port: 10352 })]),
        })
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
            assert_eq!(write, is_written.then_some(10351), "{cluster} {node:?}");
        }
    }

    #[test]
    fn the_condition_alone_causes_a_write_unless_the_edge_would_erase_it() {
        for (release, is_written) in [(None, true), (Some(12), true), (Some(11), false)] {
            let mut node = node(10351, Some((3, None)));
            (node.condition, node.release) = (None, release);
            assert_eq!(HERE.is_missing_from(&node, None), is_written, "{release:?}");
        }
    }

    #[test]
    fn a_node_with_a_tunnel_is_written_until_it_has_the_right_port() {
        for (node, shared_port, is_written) in [
            (node(10351, Some((3, None))), None, false),
            (node(EDGED_PORT, Some((3, None))), None, true),
            (node(10351, Some((3, None))), Some(10400), true),
            (node(10400, Some((3, Some(10400)))), Some(10400), false),
            (node(10400, Some((3, Some(10400)))), None, true),
        ] {
            assert_eq!(HERE.is_missing_from(&node, shared_port), is_written, "{node:?}");
        }
    }
}
