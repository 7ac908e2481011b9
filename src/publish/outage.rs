//! What the condition of a node with no tunnel here should be, and which gateway says so.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use crate::nodes::{Node, Reason, Replicas, TunnelCondition};
use crate::tunnel::{Absence, NEVER_DIALLED};
use crate::wire::diagnosis::{Code, Diagnosis};

/// A condition's time is in whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
const GATEWAY_GONE: &str = "The gateway that held the tunnel has stopped, and the edge has not reached another";

/// What this gateway has to do with a node whose tunnel is not here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// It had the tunnel last.
    Holder,
    /// It speaks for a holder that is gone.
    Substitute,
    /// It speaks for a node that has never had a holder.
    FirstReporter,
    /// Another gateway speaks for the node.
    Bystander,
}

/// Which gateway speaks for which nodes.
pub(super) struct Duties {
    pub own: Vec<IpAddr>,
    own_port: Option<u16>,
    /// The others that speak for their own nodes. Without the chart nobody knows which are gone, so all do.
    alive: Option<Vec<IpAddr>>,
    /// Whether this gateway speaks for the rest.
    substitutes: bool,
}

impl Duties {
    pub(super) fn new(own: Vec<IpAddr>, own_port: Option<u16>, replicas: &Replicas) -> Self {
        let first_ready = replicas.ready().min();
        Self {
            alive: replicas
                .has_pods()
                .then(|| replicas.all().filter(|it| it.may_hold_tunnels()).map(|it| it.ip).collect()),
            substitutes: first_ready.is_none_or(|first| own.contains(&first)),
            own,
            own_port,
        }
    }

    pub(super) fn leave_alone(&mut self, gateway: IpAddr) {
        self.alive.iter_mut().filter(|alive| !alive.contains(&gateway)).for_each(|alive| alive.push(gateway));
    }

    pub(super) fn part(&self, node: &Node) -> Part {
        let Some(holder) = node.holder else {
            return if self.substitutes { Part::FirstReporter } else { Part::Bystander };
        };
        let is_own = match holder.address {
            Some(ip) => self.own.contains(&ip),
            None => holder.shared_port.is_some() || self.own_port.is_none_or(|port| node.kubelet_port == Some(port)),
        };
        let is_gone = node.condition.as_ref().is_some_and(|condition| condition.reason == Reason::NoGateway)
            || self.alive.as_ref().is_some_and(|alive| holder.address.is_none_or(|ip| !alive.contains(&ip)));
        match (is_own, is_gone && self.substitutes) {
            (true, _) => Part::Holder,
            (false, true) => Part::Substitute,
            (false, false) => Part::Bystander,
        }
    }
}

/// Returns the condition to write, if `current` is outdated. `noticed` is when that was first seen.
pub(super) fn condition_for(
    current: Option<&TunnelCondition>,
    absence: &Absence,
    part: Part,
    noticed: SystemTime,
) -> Option<TunnelCondition> {
    let down = current.filter(|current| current.is_down());
    let lost = absence.lost.as_ref().filter(|_| matches!(part, Part::Holder | Part::FirstReporter));
    let (reason, since, message) = match (absence.refusal_at(noticed), lost, down) {
        // Only the gateway that an edge dials knows of a refusal, so any may add it.
        (Some(_), _, Some(down)) if down.reason == Reason::Refused => return None,
        (Some((_, why)), _, Some(down)) => (Reason::Refused, down.since, why.line()),
        _ if part == Part::Bystander => return None,
        (Some((_, why)), lost, None) => (Reason::Refused, lost.map_or(noticed, |(when, _)| *when), why.to_string()),
        (None, Some((when, why)), down) if down.is_none_or(|down| down.since + ROUNDING < *when) => {
            (Reason::Lost, *when, format!("The tunnel was lost: {why}"))
        }
        (None, _, Some(_)) => return None,
        (None, _, None) if part == Part::FirstReporter && current.is_none() => {
            let fault = Diagnosis::new(Code::NoTunnel, "The edge has never opened a tunnel").with_fix(NEVER_DIALLED);
            (Reason::NeverConnected, noticed, fault.line())
        }
        (None, _, None) => (Reason::Lost, noticed, GATEWAY_GONE.into()),
    };
    Some(TunnelCondition { reason, since, message: message.into() })
}

#[cfg(test)]
mod tests {
    use Part::{Bystander, FirstReporter, Holder, Substitute};
    use Reason::{Connected, Lost, NeverConnected, NoGateway, Refused};

    use super::*;
    use crate::nodes::PodState::{NotReady, Ready, Stopping};
    use crate::nodes::Source::Pod;

    #[test]
    fn one_gateway_speaks_for_a_node() {
        let ip = |host| IpAddr::from([10, 0, 0, host]);
        let pods = Replicas::of(&[(1, Pod(Stopping)), (2, Pod(Ready)), (3, Pod(Ready)), (4, Pod(NotReady))]);
        let part = |duties: &Duties, holder: Option<u8>, reason| {
            let mut node = Node::new("a".parse().unwrap(), []);
            node.holder = holder.map(|host| crate::nodes::Holder::new(Some(ip(host)), None));
            node.condition = Some(TunnelCondition { reason, ..TunnelCondition::connected(SystemTime::now()) });
            duties.part(&node)
        };
        let [mut first, second] = [2, 3].map(|host| Duties::new(vec![ip(host)], None, &pods));
        let on_a_host = Duties::new(vec![ip(2)], None, &Replicas::default());
        for (holder, reason, parts) in [
            (None, NeverConnected, [FirstReporter, Bystander, FirstReporter]),
            (Some(1), Connected, [Bystander, Bystander, Bystander]),
            (Some(1), NoGateway, [Substitute, Bystander, Substitute]),
            (Some(2), Connected, [Holder, Bystander, Holder]),
            (Some(3), Connected, [Bystander, Holder, Bystander]),
            (Some(4), Connected, [Substitute, Bystander, Bystander]),
            (Some(9), Connected, [Substitute, Bystander, Bystander]),
        ] {
            assert_eq!([&first, &second, &on_a_host].map(|it| part(it, holder, reason)), parts, "{holder:?} {reason}");
        }
        first.leave_alone(ip(4));
        assert_eq!(part(&first, Some(4), Connected), Bystander);
    }

    #[test]
    fn a_condition_is_written_once_for_each_outage_and_by_one_gateway() {
        let at = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        // The current reason, which dates from second 100; when the tunnel was lost and refused; and what is written.
        for (current, lost, refused, part, written) in [
            (Some(Connected), Some(900), None, Holder, Some((Lost, 900))),
            (Some(Connected), Some(900), None, Bystander, None),
            (Some(Connected), Some(200), None, Substitute, Some((Lost, 1000))),
            (Some(Connected), None, None, Holder, Some((Lost, 1000))),
            (Some(NoGateway), None, None, Substitute, Some((Lost, 1000))),
            (None, None, None, FirstReporter, Some((NeverConnected, 1000))),
            (None, None, None, Substitute, Some((Lost, 1000))),
            (Some(Lost), Some(100), None, Holder, None),
            (Some(Lost), Some(900), None, Holder, Some((Lost, 900))),
            (Some(Refused), None, None, Substitute, None),
            (Some(NeverConnected), None, None, FirstReporter, None),
            (Some(Connected), Some(900), Some(990), Holder, Some((Refused, 900))),
            (Some(Connected), None, Some(990), Bystander, None),
            (Some(Lost), None, Some(990), Bystander, Some((Refused, 100))),
            (Some(Lost), None, Some(200), Bystander, None),
            (Some(Refused), Some(100), Some(990), Holder, None),
            (Some(Connected), Some(995), Some(990), Holder, Some((Lost, 995))),
        ] {
            let current = current.map(|reason| TunnelCondition { reason, ..TunnelCondition::connected(at(100)) });
            let lost = lost.map(|second| (at(second), crate::tunnel::TunnelEnd::Closed));
            let refused = refused.map(|second| (at(second), Diagnosis::new(Code::TunnelRefused, "why").into()));
            let absence = Absence { lost, refused, ..Absence::default() };
            let new = condition_for(current.as_ref(), &absence, part, at(1000));
            let expected = written.map(|(reason, second)| (reason, at(second)));
            assert_eq!(new.as_ref().map(|it| (it.reason, it.since)), expected, "{current:?} {absence:?} {part:?}");
            assert_eq!(condition_for(new.or(current).as_ref(), &absence, part, at(1000)), None, "it is written twice");
        }
    }
}
