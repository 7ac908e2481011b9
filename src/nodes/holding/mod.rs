//! Who holds a node: what a gateway does with a request for it, and what it writes on its Node. It does no I/O.
//!
//! Gateways never talk to each other, so one that gets a node's tunnel cannot tell a move from a clone. It writes a
//! *challenge* on the Node. The holder then pings its own tunnel, and keeps the node if that answers, or else yields
//! it. A holder that does neither in time loses the node. Every write is conditional on the Node that was read.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::{Holder, Reason, Replicas};

/// The holder's ping takes up to 3 s. With the 2 s in which an edge redials, this is inside `limits.redialWait`.
const CHALLENGE_WAIT: Duration = Duration::from_secs(4);
/// Once the holder has shown a second machine, a late answer must not give the node to that one.
const CHALLENGE_WAIT_OF_A_CLONE: Duration = Duration::from_mins(2);
/// How soon a clone's gateway asks again, in case the first machine has gone.
const CHALLENGE_AGAIN: Duration = Duration::from_secs(30);
/// How long the edges of a gateway that has gone may be at others that have not yet written their Nodes.
const SEEK_FOR: Duration = Duration::from_mins(2);

/// What one gateway knows of one node.
pub(crate) struct Facts<'a> {
    /// This gateway's address, as it writes it on Nodes.
    pub own: Option<IpAddr>,
    pub tunnel: Tunnel,
    /// Whether that tunnel has been reported as a second machine's.
    pub is_second_machine: bool,
    pub holder: Option<Holder>,
    pub condition: Option<Reason>,
    /// Whether the Node lacks the port or the condition that a tunnel here calls for.
    pub is_outdated: bool,
    pub replicas: &'a Replicas,
    /// How long after a break a request waits for the edge.
    pub patience: Duration,
    pub now: Instant,
}

/// The node's tunnel at this gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tunnel {
    /// It may have died without a word.
    Open,
    /// Since it ended, or else since the gateway started.
    AbsentFor(Duration),
    Refused,
}

/// What has happened to one tunnel since it last needed a step. It starts empty for each tunnel.
#[derive(Debug, Default)]
pub(crate) struct Memory {
    /// The holder that the Node has shown, and since when.
    seen: Option<(Option<Holder>, Instant)>,
    /// Whether the tunnel has answered a ping since then.
    has_answered: Option<bool>,
    /// The generation of this tunnel's challenge, which the API server has accepted.
    challenge: Option<u64>,
    reported: Option<Instant>,
}

/// The answer for one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub route: Route,
    pub step: Step,
}

/// What to do with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Serve,
    /// The edge is expected back, until then.
    Wait(Instant),
    /// The holder has gone, so any gateway may have the tunnel. A relay can ask each, and others wait until then.
    Seek(Instant),
    /// The Node names this other gateway.
    PassOn(IpAddr),
    Fail,
}

/// What to do next about the Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Nothing,
    /// Ask again then, or when anything changes.
    Wait(Instant),
    Ping,
    Write(Change),
    /// End the tunnel, which has not answered while another gateway has one.
    GiveUp,
    /// Two machines claim the node, and the other one's tunnel is at this gateway.
    Report(IpAddr),
}

/// A write to the annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// Name this gateway. From the holder itself, that refuses any challenge.
    Claim,
    Challenge,
    YieldTo(IpAddr),
}

/// Whom the Node names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Named {
    ThisGateway,
    Other(IpAddr),
    /// Another gateway, which answers no challenge any more.
    Stopping(IpAddr),
    /// A gateway that has gone, and whose edge is probably dialling.
    Gone,
    /// No gateway, or one that has said that it has no tunnel.
    Nobody,
}

/// Decides what this gateway does about a node.
pub(crate) fn decide(facts: &Facts<'_>, memory: &mut Memory) -> Verdict {
    let named = facts.named();
    let seen_since = memory.see(facts, named);
    let step = match (facts.tunnel, named, facts.challenger()) {
        (Tunnel::Open, ..) => after_a_ping(facts, named, memory, wanted(facts, named, memory, seen_since)),
        (_, Named::ThisGateway, Some(challenger)) => Step::Write(Change::YieldTo(challenger)),
        _ => Step::Nothing,
    };
    Verdict { route: route(facts, named), step }
}

fn route(facts: &Facts<'_>, named: Named) -> Route {
    match (facts.tunnel, named) {
        (Tunnel::Open, Named::Other(holder)) => Route::PassOn(holder),
        (Tunnel::Open, Named::Stopping(holder)) if facts.is_second_machine => Route::PassOn(holder),
        (Tunnel::Open, _) => Route::Serve,
        (_, Named::Other(holder) | Named::Stopping(holder)) => Route::PassOn(holder),
        (Tunnel::AbsentFor(time), Named::Gone) => {
            let time = facts.replicas.last_loss.map_or(time, |loss| time.min(facts.now - loss));
            let until = facts.now + facts.patience.saturating_sub(time);
            if time < SEEK_FOR.max(facts.patience) { Route::Seek(until) } else { Route::Fail }
        }
        (Tunnel::AbsentFor(time), _) if time < facts.patience => Route::Wait(facts.now + facts.patience - time),
        _ => Route::Fail,
    }
}

/// Returns the step for a tunnel that is alive.
fn wanted(facts: &Facts<'_>, named: Named, memory: &Memory, seen_since: Instant) -> Step {
    // A holder with no generation was written by a gateway that knows no challenges.
    let Some(holder) = facts.holder.filter(|holder| holder.generation > 0) else { return Step::Write(Change::Claim) };
    let rival = match named {
        Named::Other(rival) => rival,
        // The first machine may still be there, and its gateway could not answer a challenge.
        Named::Stopping(_) if facts.is_second_machine => return Step::Wait(facts.now + CHALLENGE_AGAIN),
        Named::ThisGateway if holder.challenger.is_none() && !facts.is_outdated => return Step::Nothing,
        _ => return Step::Write(Change::Claim),
    };
    let answer_by = seen_since + if memory.reported.is_some() { CHALLENGE_WAIT_OF_A_CLONE } else { CHALLENGE_WAIT };
    let ask_again = memory.reported.map(|reported| reported + CHALLENGE_AGAIN).filter(|time| facts.now < *time);
    match holder.challenger {
        Some(_) if facts.now < answer_by => Step::Wait(answer_by),
        Some(challenger) if Some(challenger) == facts.own => Step::Write(Change::Claim),
        // Another tunnel has answered since this one was open, and an edge has only one at a time.
        None if memory.challenge.is_some_and(|ours| holder.generation > ours) => Step::Report(rival),
        _ => ask_again.map_or(Step::Write(Change::Challenge), Step::Wait),
    }
}

/// A tunnel that has died without a word lingers, so each write and report waits for a fresh sign of life.
fn after_a_ping(facts: &Facts<'_>, named: Named, memory: &Memory, wanted: Step) -> Step {
    let has_rival = matches!(named, Named::Other(_)) || facts.challenger().is_some();
    match (wanted, memory.has_answered) {
        (Step::Nothing | Step::Wait(_), _) | (_, Some(true)) => wanted,
        (_, Some(false)) if has_rival => Step::GiveUp,
        _ => Step::Ping,
    }
}

impl Facts<'_> {
    fn named(&self) -> Named {
        let Some(holder) = self.holder else { return Named::Nobody };
        if holder.address == self.own {
            return Named::ThisGateway;
        }
        if self.condition.is_some_and(|reason| reason != Reason::Connected) {
            return Named::Nobody;
        }
        if let Some(ip) = holder.address.filter(|_| self.is_unlisted()) {
            return Named::Other(ip);
        }
        match holder.address.and_then(|ip| self.replicas.get(ip)).filter(|replica| replica.may_hold_tunnels()) {
            Some(replica) if replica.is_stopping() => Named::Stopping(replica.ip),
            Some(replica) => Named::Other(replica.ip),
            None => Named::Gone,
        }
    }

    /// An edge can write its own Node, so only another gateway counts.
    fn challenger(&self) -> Option<IpAddr> {
        let is_gateway = |ip: IpAddr| self.is_unlisted() || self.replicas.get(ip).is_some();
        self.holder?.challenger.filter(|ip| Some(*ip) != self.own && is_gateway(*ip))
    }

    /// On a host, a gateway can be missing from the record. The others may then be missing too, and still alive.
    fn is_unlisted(&self) -> bool {
        !self.replicas.has_pods() && self.own.is_some_and(|own| self.replicas.get(own).is_none())
    }
}

impl Change {
    /// Returns the annotation that follows `old`. `shared_port` is the one that a claim gives the node.
    pub(crate) fn applied_to(self, old: Option<Holder>, own: Option<IpAddr>, shared_port: Option<u16>) -> Holder {
        let kept = old.unwrap_or(Holder::new(None, None));
        let mut new = match self {
            Self::Claim => Holder::new(own, shared_port),
            Self::Challenge => kept,
            Self::YieldTo(challenger) => Holder::new(Some(challenger), kept.shared_port),
        };
        new.challenger = own.filter(|_| self == Self::Challenge);
        new.generation = kept.generation.wrapping_add(1).max(1);
        new
    }
}

impl Memory {
    /// Notes the result of `Step::Ping`.
    #[expect(clippy::fn_params_excessive_bools, reason = "it is given a result, and never a literal")]
    pub(crate) fn pinged(&mut self, has_answered: bool) {
        self.has_answered = Some(has_answered);
    }

    /// Notes the end of `Step::Write`, with the annotation if the API server accepted it. A write that has failed may
    /// still land, and proves nothing.
    pub(crate) fn wrote(&mut self, accepted: Option<Holder>) {
        self.has_answered = None;
        if let Some(holder) = accepted {
            self.challenge = holder.challenger.map(|_| holder.generation);
        }
    }

    /// Notes `Step::Report`.
    pub(crate) fn reported(&mut self, now: Instant) {
        (self.has_answered, self.challenge, self.reported) = (None, None, Some(now));
    }

    /// Returns since when the Node has shown this holder.
    fn see(&mut self, facts: &Facts<'_>, named: Named) -> Instant {
        if named == Named::ThisGateway {
            (self.challenge, self.reported) = (None, None);
        }
        if self.seen.take_if(|(holder, _)| *holder != facts.holder).is_some() {
            self.has_answered = None;
        }
        self.seen.get_or_insert((facts.holder, facts.now)).1
    }
}

#[cfg(test)]
mod tests;
