//! What the condition of a node with no tunnel here should be, as a plain function.

use std::time::{Duration, SystemTime};

use crate::nodes::{Reason, TunnelCondition};
use crate::tunnel::{Absence, NEVER_DIALLED};

/// An edge that is refused dials again every 2 s, and that is noted once a minute.
const REFUSAL_HOLDS: Duration = Duration::from_mins(2);
/// A condition's time is in whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
const GATEWAY_GONE: &str = "The gateway that held the tunnel has stopped, and the edge has not reached another";

/// What this gateway has to do with a node whose tunnel is not here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// It had the tunnel last.
    Holder,
    /// It speaks for a holder that is gone.
    StandIn,
    /// It speaks for a node that has never had a holder.
    Greeter,
    /// Another gateway speaks for the node.
    Bystander,
}

/// Returns the condition to write, if `current` is outdated. `noticed` is when that was first seen.
pub(super) fn condition_for(
    current: Option<&TunnelCondition>,
    absence: &Absence,
    part: Part,
    noticed: SystemTime,
) -> Option<TunnelCondition> {
    let down = current.filter(|current| current.is_down());
    let is_fresh = |when: &SystemTime| absence.is_refused() && *when + REFUSAL_HOLDS > noticed;
    let lost = absence.lost.as_ref().filter(|_| matches!(part, Part::Holder | Part::Greeter));
    let (reason, since, message) = match (absence.refused.as_ref().filter(|(when, _)| is_fresh(when)), lost, down) {
        // Only the gateway that an edge dials knows of a refusal, so any may add it.
        (Some(_), _, Some(down)) if down.reason == Reason::Refused => return None,
        (Some((_, why)), _, Some(down)) => (Reason::Refused, down.since, why.to_string()),
        _ if part == Part::Bystander => return None,
        (Some((_, why)), lost, None) => (Reason::Refused, lost.map_or(noticed, |(when, _)| *when), why.to_string()),
        (None, Some((when, why)), down) if down.is_none_or(|down| down.since + ROUNDING < *when) => {
            (Reason::Lost, *when, format!("The tunnel was lost: {why}"))
        }
        (None, _, Some(_)) => return None,
        (None, _, None) if part == Part::Greeter && current.is_none() => {
            (Reason::NeverConnected, noticed, format!("The edge has never opened a tunnel. {NEVER_DIALLED}"))
        }
        (None, _, None) => (Reason::Lost, noticed, GATEWAY_GONE.into()),
    };
    Some(TunnelCondition { reason, since, message: message.into() })
}

#[cfg(test)]
mod tests {
    use Part::{Bystander, Greeter, Holder, StandIn};
    use Reason::{Connected, Lost, NeverConnected, NoGateway, Refused};

    use super::*;

    #[test]
    fn a_condition_is_written_once_for_each_outage_and_by_one_gateway() {
        let at = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        // The current reason, which dates from second 100; when the tunnel was lost and refused; and what is written.
        for (current, lost, refused, part, written) in [
            (Some(Connected), Some(900), None, Holder, Some((Lost, 900))),
            (Some(Connected), Some(900), None, Bystander, None),
            (Some(Connected), Some(200), None, StandIn, Some((Lost, 1000))),
            (Some(Connected), None, None, Holder, Some((Lost, 1000))),
            (Some(NoGateway), None, None, StandIn, Some((Lost, 1000))),
            (None, None, None, Greeter, Some((NeverConnected, 1000))),
            (None, None, None, StandIn, Some((Lost, 1000))),
            (Some(Lost), Some(100), None, Holder, None),
            (Some(Lost), Some(900), None, Holder, Some((Lost, 900))),
            (Some(Refused), None, None, StandIn, None),
            (Some(NeverConnected), None, None, Greeter, None),
            (Some(Connected), Some(900), Some(990), Holder, Some((Refused, 900))),
            (Some(Connected), None, Some(990), Bystander, None),
            (Some(Lost), None, Some(990), Bystander, Some((Refused, 100))),
            (Some(Lost), None, Some(200), Bystander, None),
            (Some(Refused), Some(100), Some(990), Holder, None),
            (Some(Connected), Some(995), Some(990), Holder, Some((Lost, 995))),
        ] {
            let current = current.map(|reason| TunnelCondition { reason, ..TunnelCondition::connected(at(100)) });
            let [lost, refused] = [lost, refused].map(|second| second.map(|second| (at(second), "why".into())));
            let absence = Absence { lost, refused, intermediary: None };
            let new = condition_for(current.as_ref(), &absence, part, at(1000));
            let expected = written.map(|(reason, second)| (reason, at(second)));
            assert_eq!(new.as_ref().map(|it| (it.reason, it.since)), expected, "{current:?} {absence:?} {part:?}");
            assert_eq!(condition_for(new.or(current).as_ref(), &absence, part, at(1000)), None, "it is written twice");
        }
    }
}
