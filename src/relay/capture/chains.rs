//! The packet rules in a form that both nftables and iptables can write.
//!
//! No rule accepts a packet. A connection that the relay takes is kept on this host, under a port that the host's
//! firewall already has a rule for, and is diverted to the relay's socket with `tproxy`.
//!
//! `tproxy` has no effect on a packet that the kernel filters inside a bridge, as flannel has it do for pods. Such a
//! connection is translated to the relay's own port instead, and is disguised while it passes the firewall.
//!
//! Every rule is about TCP, and holds only addresses and numbers, so no edge's text can reach one.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::rules::{Family, Ruleset};
use super::steering::{Entrance, Stage, Steering, Way};
use crate::wire::short_digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::relay) enum Chain {
    /// Translates new connections from this host.
    Output,
    /// Translates new connections from pods and from other hosts.
    Prerouting,
    /// Gives new connections to the relay's socket. It sees packets before they are translated.
    Divert,
    /// Does the same for the packet that completes a handshake with SYN cookies.
    Cookies,
    /// Shows the firewall the port that it would have seen.
    Disguise,
    /// Puts the relay's port back after the firewall.
    Reveal,
    /// Resets what would reach cloudStream on this host. It exists only once edgegate has taken over.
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
            Self::Output | Self::Prerouting => "nat",
            Self::Divert | Self::Cookies | Self::Disguise | Self::Reveal => "mangle",
            Self::Guard | Self::Incoming | Self::Forwarded | Self::Outgoing => "filter",
        }
    }

    /// `None` for a chain that only our other chains jump to.
    pub(in crate::relay) fn hook(self) -> Option<Hook> {
        let point = match self {
            Self::Output | Self::Outgoing => "output",
            Self::Prerouting | Self::Divert => "prerouting",
            Self::Incoming | Self::Disguise | Self::Reveal => "input",
            Self::Forwarded => "forward",
            Self::Cookies | Self::Guard => return None,
        };
        Some(Hook { table: self.table(), point })
    }

    /// Says whether the chain rewrites ports, which only nftables can do.
    pub(in crate::relay) fn disguises(self) -> bool {
        matches!(self, Self::Disguise | Self::Reveal)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Match {
    To(IpNet),
    ToPort(u16),
    ToThisHost,
    /// The destination is one of the ruleset's targets.
    ToTarget,
    From(IpNet),
    FromPort(u16),
    /// These three look at the destination that the connection had before it was translated.
    WasTo(IpAddr),
    WasToPort(u16),
    WasToTarget,
    /// The connection is translated to this port.
    GoesToPort(u16),
    IsSyn,
    IsNoSyn,
    /// The packet comes from the side that accepted the connection.
    IsReply,
    /// A rule has changed the connection's destination.
    IsTranslated,
    IsUntranslated,
    IsFromBridge,
    /// The packet belongs to a connection that exists, so `tproxy` has nothing to do.
    HasSocket,
    /// The packet's socket is a transparent one, as the relay's are.
    IsRelays,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::relay) enum Action {
    /// To this port of this host.
    Redirect(u16),
    Translate(SocketAddr),
    /// To this port of the same address. No later rule translates the connection, even if the port stays as it was.
    TranslatePort(u16),
    /// To the socket that listens on this port.
    Divert(u16),
    SetPort(u16),
    Reset,
    Jump(Chain),
    Return,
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

/// The comment on each rule, by which a listing shows whether these very rules are in force.
pub(in crate::relay) fn stamp_of(ruleset: &Ruleset) -> String {
    let rules = Family::BOTH.map(|family| rules_of(ruleset, family));
    format!("edgegate-{:.12}", short_digest(format!("{rules:?}").as_bytes()))
}

/// The rules for one address family, in order.
pub(in crate::relay) fn rules_of(ruleset: &Ruleset, family: Family) -> Vec<Rule> {
    let mut rules = Rules { ruleset, family, list: Vec::new() };
    let steering = ruleset.steering.as_ref();
    if let Some(steering) = steering.filter(|steering| steering.stage == Stage::TakenOver) {
        rules.divert_cookies(steering);
        rules.guard(steering);
    }
    rules.add(Chain::Divert, [Match::IsNoSyn], Action::Return);
    rules.capture_targets();
    if let Some(steering) = steering {
        rules.steer(steering);
        rules.reset_for_trial(steering);
    }
    if ruleset.filters_bridges {
        rules.disguise(steering);
    }
    rules.list
}

struct Rules<'a> {
    ruleset: &'a Ruleset,
    family: Family,
    list: Vec<Rule>,
}

impl Rules<'_> {
    /// Leaves out a rule about an address of the other family.
    fn add(&mut self, chain: Chain, matches: impl IntoIterator<Item = Match>, action: Action) {
        let matches: Vec<_> = matches.into_iter().collect();
        let applies = matches.iter().all(|condition| match condition {
            Match::To(range) | Match::From(range) => self.family.has(range.addr()),
            Match::WasTo(ip) => self.family.has(*ip),
            _ => true,
        });
        self.list.extend(applies.then_some(Rule { chain, matches, action }));
    }

    /// Takes the new connections that match, which then meet the firewall as connections to `port` of this host.
    fn take(&mut self, matches: &[Match], port: u16) {
        let Ruleset { port: own_port, filters_bridges, .. } = *self.ruleset;
        let is_local = matches.contains(&Match::ToThisHost);
        let host = self.ruleset.host_address(self.family);
        let translation = |chain, port| match host {
            _ if is_local => Action::TranslatePort(port),
            Some(ip) if chain == Chain::Prerouting => Action::Translate(SocketAddr::new(ip, port)),
            _ => Action::Redirect(port),
        };
        let matches = || matches.iter().copied();
        if filters_bridges {
            self.add(
                Chain::Prerouting,
                matches().chain([Match::IsFromBridge]),
                translation(Chain::Prerouting, own_port),
            );
        }
        for chain in [Chain::Output, Chain::Prerouting] {
            self.add(chain, matches(), translation(chain, port));
        }
        self.add(Chain::Divert, matches(), Action::Divert(own_port));
    }

    fn leave_alone(&mut self, address: SocketAddr) {
        for chain in [Chain::Output, Chain::Prerouting, Chain::Divert] {
            self.add(chain, to(address), Action::Return);
        }
    }

    fn capture_targets(&mut self) {
        let Ruleset { port, kubelet_port, .. } = *self.ruleset;
        self.take(&[Match::ToTarget], kubelet_port);
        // This host's own connections are already translated when they come back in.
        let from_here = [Match::To(self.family.loopback().into()), Match::ToPort(kubelet_port), Match::IsTranslated];
        self.add(Chain::Divert, from_here, Action::Divert(port));
        // With no relay, this host's own kubelet must not answer for an edge.
        let captured = [Match::ToPort(kubelet_port), Match::IsSyn, Match::GoesToPort(kubelet_port), Match::WasToTarget];
        self.add(Chain::Incoming, captured.into_iter().chain([Match::IsRelays]), Action::Return);
        self.add(Chain::Incoming, captured, Action::Reset);
    }

    fn steer(&mut self, steering: &Steering) {
        let source = match steering.stage {
            Stage::StandingBy | Stage::Proving => return,
            Stage::Moving { source, .. } => source.map(|ip| Match::From(ip.into())),
            Stage::TakenOver => None,
        };
        let is_taken = |way: &Way| way.entrance == Entrance::Tunnel || steering.stage == Stage::TakenOver;
        for (address, way) in steering.addresses.iter().filter(|(_, way)| is_taken(way)) {
            let matches: Vec<_> = to(*address).into_iter().chain(source).collect();
            // The one source that a trial may name has come through already.
            let Some(ranges) = steering.source_ranges.get(address).filter(|_| source.is_none()) else {
                self.take(&matches, way.port);
                continue;
            };
            for range in ranges {
                self.take(&[&matches[..], &[Match::From(*range)]].concat(), way.port);
            }
            // kube-proxy drops the rest.
            self.leave_alone(*address);
        }
        steering.spared.iter().for_each(|address| self.leave_alone(*address));
        for (port, way) in steering.host_ports.iter().filter(|(_, way)| is_taken(way)) {
            self.take(&on_host(*port).into_iter().chain(source).collect::<Vec<_>>(), way.port);
        }
    }

    /// Under a SYN flood the kernel keeps no state until the handshake's last packet.
    fn divert_cookies(&mut self, steering: &Steering) {
        for port in steering.listening_ports() {
            let matches = on_host(port).into_iter().chain([Match::IsNoSyn, Match::IsUntranslated]);
            self.add(Chain::Divert, matches, Action::Jump(Chain::Cookies));
        }
        self.add(Chain::Cookies, [Match::HasSocket], Action::Return);
        self.skip_bystanders(Chain::Cookies, steering);
        self.add(Chain::Cookies, [], Action::Divert(self.ruleset.port));
    }

    /// Ends the connections that cloudStream already has, and refuses new ones while no relay listens.
    fn guard(&mut self, steering: &Steering) {
        for port in steering.listening_ports() {
            self.add(Chain::Incoming, on_host(port), Action::Jump(Chain::Guard));
        }
        self.add(Chain::Guard, [Match::IsRelays], Action::Return);
        self.add(Chain::Guard, [Match::GoesToPort(self.ruleset.port)], Action::Return);
        self.skip_bystanders(Chain::Guard, steering);
        self.add(Chain::Guard, [], Action::Reset);
        for address in &steering.pod_listeners {
            for chain in [Chain::Forwarded, Chain::Outgoing] {
                self.add(chain, to(*address).into_iter().chain([Match::IsReply]), Action::Return);
                self.add(chain, to(*address), Action::Reset);
            }
        }
    }

    fn skip_bystanders(&mut self, chain: Chain, steering: &Steering) {
        // This host's own connections may have one of the steered ports as their source port.
        self.add(chain, [Match::IsReply], Action::Return);
        for address in &steering.spared {
            self.add(chain, to(*address), Action::Return);
        }
    }

    fn reset_for_trial(&mut self, steering: &Steering) {
        let Stage::Moving { reset: Some(peer), .. } = steering.stage else { return };
        for port in steering.tunnel_ports() {
            let matches = [Match::From(peer.ip().into()), Match::FromPort(peer.port()), Match::ToPort(port)];
            for chain in [Chain::Incoming, Chain::Forwarded, Chain::Outgoing] {
                self.add(chain, matches.into_iter().chain([Match::IsNoSyn]), Action::Reset);
            }
        }
    }

    fn disguise(&mut self, steering: Option<&Steering>) {
        let Ruleset { port: own_port, kubelet_port, .. } = *self.ruleset;
        let translated = [Match::ToPort(own_port), Match::IsTranslated];
        for (address, way) in steering.iter().flat_map(|steering| &steering.addresses) {
            let was = [Match::WasTo(address.ip()), Match::WasToPort(address.port())];
            self.add(Chain::Disguise, translated.into_iter().chain(was), Action::SetPort(way.port));
        }
        for (port, way) in steering.iter().flat_map(|steering| &steering.host_ports) {
            self.add(
                Chain::Disguise,
                translated.into_iter().chain([Match::WasToPort(*port)]),
                Action::SetPort(way.port),
            );
        }
        self.add(Chain::Disguise, translated, Action::SetPort(kubelet_port));
        self.add(Chain::Reveal, [Match::IsReply], Action::Return);
        self.add(Chain::Reveal, [Match::IsTranslated, Match::GoesToPort(own_port)], Action::SetPort(own_port));
    }
}

fn to(address: SocketAddr) -> [Match; 2] {
    [Match::To(address.ip().into()), Match::ToPort(address.port())]
}

fn on_host(port: u16) -> [Match; 2] {
    [Match::ToPort(port), Match::ToThisHost]
}
