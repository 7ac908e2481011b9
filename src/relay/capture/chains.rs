//! The packet rules in a form that both nftables and iptables can write.
//!
//! Every rule is about TCP, and holds only addresses and numbers, so no edge's text can reach one.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::rules::{Family, Ruleset};
use super::steering::{Entrance, Exit, Steering};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::relay) enum Chain {
    /// New connections from this host.
    Output,
    /// New connections from pods and from other hosts.
    Prerouting,
    /// New connections as they leave.
    Postrouting,
    /// Picks out the connections that would reach cloudStream.
    Steer,
    Kubelet,
    Tunnel,
    /// Resets what would still reach cloudStream after address translation. The next three send it every packet.
    Guard,
    Incoming,
    Forwarded,
    Outgoing,
}

/// Where the kernel calls a chain, in words that both programs use.
pub(in crate::relay) struct Hook {
    pub table: &'static str,
    pub point: &'static str,
}

impl Chain {
    pub(in crate::relay) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(in crate::relay) fn table(self) -> &'static str {
        match self {
            Self::Output | Self::Prerouting | Self::Postrouting | Self::Steer | Self::Kubelet | Self::Tunnel => "nat",
            Self::Guard | Self::Incoming | Self::Forwarded | Self::Outgoing => "filter",
        }
    }

    /// `None` for a chain that only our other chains jump to.
    pub(in crate::relay) fn hook(self) -> Option<Hook> {
        let point = match self {
            Self::Output | Self::Outgoing => "output",
            Self::Prerouting => "prerouting",
            Self::Postrouting => "postrouting",
            Self::Incoming => "input",
            Self::Forwarded => "forward",
            Self::Steer | Self::Kubelet | Self::Tunnel | Self::Guard => return None,
        };
        Some(Hook { table: self.table(), point })
    }

    fn of(entrance: Entrance) -> Self {
        match entrance {
            Entrance::Kubelet => Self::Kubelet,
            Entrance::Tunnel => Self::Tunnel,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::relay) enum Match {
    To(IpNet),
    ToPort(u16),
    ToThisHost,
    /// The destination is one of the ruleset's targets.
    ToTarget,
    From(SocketAddr),
    /// The packet comes from the side that accepted the connection.
    IsReply,
    IsNoReset,
    /// A rule has changed the connection's destination.
    IsTranslated,
    /// One packet in this many.
    OneIn(usize),
    /// The rules' lease has not run out.
    IsLeased,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::relay) enum Action {
    /// To this port of this host.
    Redirect(u16),
    Translate(SocketAddr),
    Masquerade,
    Reset,
    Jump(Chain),
    Return,
    RenewLease,
}

#[derive(Debug)]
pub(in crate::relay) struct Rule {
    pub chain: Chain,
    pub matches: Vec<Match>,
    pub action: Action,
}

impl Rule {
    /// The chains that must exist for this rule.
    pub(in crate::relay) fn chains(&self) -> impl Iterator<Item = Chain> + use<> {
        let jumped_to = if let Action::Jump(chain) = self.action { Some(chain) } else { None };
        [self.chain].into_iter().chain(jumped_to)
    }
}

/// The rules for one address family, in order.
pub(in crate::relay) fn rules_of(ruleset: &Ruleset, family: Family) -> Vec<Rule> {
    let mut rules = Rules { family, list: Vec::new() };
    let redirect = Action::Redirect(ruleset.port);
    let for_pods = ruleset.for_pods(family).map_or(redirect, Action::Translate);
    rules.add(Chain::Output, [Match::ToTarget, Match::IsLeased], redirect);
    rules.add(Chain::Prerouting, [Match::ToTarget, Match::IsLeased], for_pods);
    if let Some(steering) = &ruleset.steering {
        rules.steer(steering);
        for entrance in [Entrance::Kubelet, Entrance::Tunnel] {
            rules.deliver(steering, entrance, [redirect, for_pods]);
        }
        rules.guard(steering);
    }
    rules.list
}

struct Rules {
    family: Family,
    list: Vec<Rule>,
}

impl Rules {
    /// Leaves out a rule about an address of the other family.
    fn add(&mut self, chain: Chain, matches: impl IntoIterator<Item = Match>, action: Action) {
        let matches: Vec<_> = matches.into_iter().collect();
        let applies = matches.iter().all(|condition| match condition {
            Match::To(range) => self.family.has(range.addr()),
            Match::From(address) => self.family.has(address.ip()),
            _ => true,
        });
        self.list.extend(applies.then_some(Rule { chain, matches, action }));
    }

    fn steer(&mut self, steering: &Steering) {
        for chain in [Chain::Output, Chain::Prerouting] {
            self.add(chain, [Match::IsLeased], Action::Jump(Chain::Steer));
        }
        self.at_each_entrance(Chain::Steer, steering, None, |entrance| Action::Jump(Chain::of(entrance)));
    }

    /// `to_relay` is the way to the relay from loopback, and the one from anywhere else.
    fn deliver(&mut self, steering: &Steering, entrance: Entrance, to_relay: [Action; 2]) {
        let loopback = match self.family {
            Family::V4 => IpNet::new_assert(IpAddr::from([127, 0, 0, 0]), 8),
            Family::V6 => IpAddr::from(std::net::Ipv6Addr::LOCALHOST).into(),
        };
        let exits =
            [(Some(Match::To(loopback)), steering.exit_without_a_rule()), (None, steering.exit(entrance, self.family))];
        let chain = Chain::of(entrance);
        for ((condition, exit), to_relay) in exits.into_iter().zip(to_relay) {
            match &exit {
                Exit::Here(gateways) | Exit::Elsewhere(gateways) => {
                    for (left, gateway) in (1..=gateways.len()).rev().zip(gateways) {
                        self.add(chain, (left > 1).then_some(Match::OneIn(left)), Action::Translate(*gateway));
                    }
                }
                Exit::Relay => self.add(chain, condition, to_relay),
                // Left alone, the connection would get kube-proxy's translation. The guard resets it at this port.
                Exit::Refused => {
                    if let Some(guarded) = steering.host_ports.keys().next() {
                        self.add(chain, condition, Action::Redirect(*guarded));
                    }
                }
            }
            if let Exit::Elsewhere(gateways) = exit {
                for gateway in gateways {
                    let matches = to(gateway).into_iter().chain([Match::IsTranslated]);
                    self.add(Chain::Postrouting, matches, Action::Masquerade);
                }
            }
        }
    }

    /// Address translation sees only new connections. This also ends those that cloudStream already has, and those
    /// that another rule, such as KubeEdge's own, sends there.
    fn guard(&mut self, steering: &Steering) {
        for chain in [Chain::Incoming, Chain::Forwarded, Chain::Outgoing] {
            self.add(chain, [], Action::Jump(Chain::Guard));
        }
        // A gateway that answers edges proves that edgegate is installed, even if the relay stays down for days.
        for gateway in steering.listeners(Entrance::Tunnel) {
            let matches = [Match::From(gateway), Match::IsNoReset, Match::IsReply, Match::IsLeased];
            self.add(Chain::Guard, matches, Action::RenewLease);
        }
        // This host's own connections may have one of the steered ports as their source port.
        self.add(Chain::Guard, [Match::IsReply], Action::Return);
        self.at_each_entrance(Chain::Guard, steering, Some(Match::IsLeased), |_| Action::Reset);
    }

    fn at_each_entrance(
        &mut self,
        chain: Chain,
        steering: &Steering,
        condition: Option<Match>,
        action: impl Fn(Entrance) -> Action,
    ) {
        for (address, entrance) in &steering.addresses {
            self.add(chain, to(*address).into_iter().chain(condition), action(*entrance));
        }
        for address in &steering.spared {
            self.add(chain, to(*address), Action::Return);
        }
        for (port, entrance) in &steering.host_ports {
            self.add(chain, [Match::ToPort(*port), Match::ToThisHost].into_iter().chain(condition), action(*entrance));
        }
    }
}

fn to(address: SocketAddr) -> [Match; 2] {
    [Match::To(address.ip().into()), Match::ToPort(address.port())]
}
