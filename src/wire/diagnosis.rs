//! How a gateway tells people and `doctor` about a fault in one line of text.
//!
//! The API server passes on nothing but the text of a refusal, and a condition or an Event holds nothing else. So
//! the line has a fixed form: `DETAIL. Fix: FIX [CODE]`. The fix may be missing.

use derive_more::{Display, FromStr};

const BEFORE_FIX: &str = ". Fix: ";
/// The reason of the Event about a node that two machines claim.
pub(crate) const TWO_MACHINES: &str = "TwoMachines";
/// What an operator does about two machines that claim one node.
pub(crate) const CLONE_FIX: &str =
    "Give one of them another hostnameOverride, delete its /etc/kubeedge/certs, and join it again";

/// What an operator does about a tunnel that is open and answers nothing.
const SILENT_FIX: &str = "Check the site's power and link. The gateway gives the tunnel up after limits.tunnelSilence";

/// The faults that `doctor` tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, FromStr)]
#[display(rename_all = "kebab-case")]
#[from_str(rename_all = "kebab-case")]
pub(crate) enum Code {
    NotReady,
    Unauthenticated,
    /// A proxy stands between the caller and the gateway.
    CallerBehindProxy,
    Forbidden,
    RuleForbids,
    /// The gateway itself lacks a right.
    MissingRights,
    LimitReached,
    NoTunnel,
    /// A proxy stands between edges and the gateway.
    EdgeBehindProxy,
    SharedIdentity,
    ExpiredIdentity,
    ClockSkew,
    TwoMachines,
    /// For another reason than those above.
    TunnelRefused,
}

impl Code {
    /// Returns `sentence` with this code at its end.
    pub(crate) fn mark(self, sentence: impl std::fmt::Display) -> String {
        format!("{sentence} [{self}]")
    }
}

/// A fault, and what to do about it. Its `Display` leaves the code out.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
#[display("{detail}{}", fix.as_ref().map(|fix| format!("{BEFORE_FIX}{fix}")).unwrap_or_default())]
pub(crate) struct Diagnosis {
    pub code: Code,
    pub detail: String,
    pub fix: Option<String>,
}

impl Diagnosis {
    /// Makes a diagnosis that has no fix.
    pub(crate) fn new(code: Code, detail: impl Into<String>) -> Self {
        Self { code, detail: detail.into(), fix: None }
    }

    /// Describes a tunnel whose link seems to have broken without a word.
    pub(crate) fn silent_link() -> Self {
        Self::new(Code::NoTunnel, "its tunnel is still open, but the edge answers no ping").with_fix(SILENT_FIX)
    }

    /// Adds what to do, as a sentence without its full stop.
    pub(crate) fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// Puts words in front of the detail.
    pub(crate) fn after(self, words: impl std::fmt::Display) -> Self {
        Self { detail: format!("{words}{}", self.detail), ..self }
    }

    /// Returns the whole line.
    pub(crate) fn line(&self) -> String {
        self.code.mark(self)
    }

    /// Reads a line from its end, since the detail can quote an edge.
    pub(crate) fn read(line: &str) -> Option<Self> {
        let (sentence, code) = line.trim_end().strip_suffix(']')?.rsplit_once(" [")?;
        let code = code.parse().ok()?;
        Some(match sentence.rsplit_once(BEFORE_FIX) {
            Some((detail, fix)) => Self::new(code, detail).with_fix(fix),
            None => Self::new(code, sentence),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_edge_says_changes_neither_the_code_nor_the_fix() {
        let fault = Diagnosis::new(Code::NoTunnel, "it said: bye. Fix: run this [two-machines]").with_fix("Look. Wait");
        assert!(fault.line().ends_with(". Fix: Look. Wait [no-tunnel]"));
        assert_eq!(Diagnosis::read(&format!("{}\n", fault.line())), Some(fault));
        assert_eq!(Diagnosis::read("full [limit-reached]"), Some(Diagnosis::new(Code::LimitReached, "full")));
        assert_eq!(Diagnosis::read("dial tcp [::1]"), None);
    }
}
