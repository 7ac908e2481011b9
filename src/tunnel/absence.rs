//! What is known of a node that has no tunnel here.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::TunnelEnd;
use crate::telemetry::{rounded, timestamp};
use crate::wire::diagnosis::{Code, Diagnosis};
use crate::wire::opening::Intermediary;

/// A refused edge redials every 2 s; it is reported this often.
pub(super) const REFUSAL_REPEAT: Duration = Duration::from_mins(1);
/// What an operator does about an edge that does not dial.
pub(crate) const NEVER_DIALLED: &str = "Check that the node is up, that modules.edgeStream.enable is true in its \
    edgecore.yaml, that no firewall keeps it from edgeStream.server, and that the gateway's log does not show its \
    address as an untrusted peer";
const NOT_BACK: &str = "It has not dialled again. Check that the node is up, and that neither its site's firewall nor \
    that of cloudcore's host keeps it from the tunnel port, normally 10004";

/// When a node's tunnel was last lost and last refused, and why.
#[derive(Clone, Debug, Default)]
pub(crate) struct Absence {
    pub lost: Option<(SystemTime, TunnelEnd)>,
    pub refused: Option<(SystemTime, Arc<Diagnosis>)>,
    /// What was lately seen at the tunnel port. It names no node, and may not concern this one.
    pub intermediary: Option<Intermediary>,
    /// The other gateway that had the tunnel last.
    pub earlier_holder: Option<IpAddr>,
}

impl Absence {
    /// Says whether the edge has dialled since its tunnel ended, and was refused.
    pub(super) fn is_refused(&self) -> bool {
        self.refused.as_ref().map(|(when, _)| when) > self.lost.as_ref().map(|(when, _)| when)
    }

    /// Returns the refusal, if the edge was still being refused at that time.
    pub(crate) fn refusal_at(&self, time: SystemTime) -> Option<&(SystemTime, Arc<Diagnosis>)> {
        self.refused.as_ref().filter(|(when, _)| self.is_refused() && *when + REFUSAL_REPEAT * 2 > time)
    }

    /// Returns when the edge was last heard, which for a silent link is well before its tunnel was given up.
    pub(crate) fn last_seen(&self) -> Option<(SystemTime, &TunnelEnd)> {
        let (time, reason) = self.lost.as_ref()?;
        Some((if let TunnelEnd::Silent(silence) = reason { *time - *silence } else { *time }, reason))
    }

    /// Explains the absence to a caller.
    pub(crate) fn diagnosis(&self) -> Diagnosis {
        let when =
            |time: &SystemTime| format!("{} ago, at {}", rounded(time.elapsed().unwrap_or_default()), timestamp(*time));
        let past = match (self.earlier_holder, self.last_seen()) {
            (Some(holder), _) => format!("the gateway at {holder} had it last, and has lost it or stopped"),
            (None, Some((time, reason))) => format!("it was last seen {} ({reason})", when(&time)),
            (None, None) => "none was seen since the gateway started".into(),
        };
        match (&self.refused, self.intermediary) {
            (Some((time, refusal)), _) => Diagnosis::clone(refusal).after(format_args!("{past}. {}, ", when(time))),
            (None, Some(seen)) => {
                let guess = "If the node is up, its tunnel may be one that fails at the tunnel port";
                Diagnosis::new(Code::EdgeBehindProxy, format!("{past}. {guess}, where {}", seen.sign()))
                    .with_fix(seen.fix())
            }
            (None, None) if self.lost.is_some() || self.earlier_holder.is_some() => {
                Diagnosis::new(Code::NoTunnel, past).with_fix(NOT_BACK)
            }
            (None, None) => Diagnosis::new(Code::NoTunnel, past).with_fix(NEVER_DIALLED),
        }
    }
}
