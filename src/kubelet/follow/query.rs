//! The queries with which a followed log is asked for, at first and again.

use k8s_openapi::jiff::Timestamp;

use crate::exchange::{LONGEST_STAMP, flag, parameter};
use crate::wire::tunnel::EdgeRequest;

/// The parameters that say how much of a log to send. They apply to the first request alone.
const BOUNDS: [&str; 4] = ["limitBytes", "sinceSeconds", "tail", "tailLines"];

/// What a caller asked of a followed log.
#[derive(Clone)]
pub(in crate::kubelet) struct Following {
    pub(super) query: String,
    pub(super) limit: Option<usize>,
    pub(super) namespace: String,
    pub(super) pod: String,
}

/// A way to read a log again.
#[derive(Clone, Copy)]
pub(super) enum Reading {
    /// Reads this many lines before the end. No line is left out, whatever the edge's clock does.
    Tail(usize),
    /// The same, and then follows.
    Follow(usize),
    /// Reads from this time to the end. It does not follow, since edged would leave out new lines with earlier times.
    Since(Timestamp),
}

impl Following {
    /// Has `request` ask for the time of each line, if it follows this pod's log.
    pub(in crate::kubelet) fn arrange(request: &mut EdgeRequest, namespace: &str, pod: &str) -> Option<Self> {
        let query = request.query.clone();
        // edged gets to refuse a limit that is no number.
        let limit = parameter(&query, "limitBytes").map(|limit| limit.parse::<usize>()).transpose().ok()?;
        if request.method != "GET" || !flag(&query, "follow") || flag(&query, "previous") {
            return None;
        }
        // edged counts the times too, and the shortest line has one byte.
        let with_times = limit.map(|limit| limit.saturating_mul(LONGEST_STAMP + 1).min(usize::MAX >> 1).to_string());
        request.query = with_timestamps(&query, &["limitBytes"], with_times.map(|limit| ("limitBytes", limit)));
        request.headers.remove("Accept-Encoding");
        Some(Self { query, limit, namespace: namespace.into(), pod: pod.into() })
    }

    pub(super) fn query_for(&self, reading: Reading) -> String {
        let (without, added): (&[&str], _) = match reading {
            Reading::Tail(lines) => (&["follow"], ("tailLines", lines.to_string())),
            Reading::Follow(lines) => (&[], ("tailLines", lines.to_string())),
            Reading::Since(time) => (&["follow", "sinceTime"], ("sinceTime", format!("{time:.0}"))),
        };
        with_timestamps(&self.query, &[&BOUNDS, without].concat(), Some(added))
    }
}

fn with_timestamps(query: &str, without: &[&str], added: Option<(&str, String)>) -> String {
    let kept = form_urlencoded::parse(query.as_bytes())
        .filter(|(name, _)| name != "timestamps" && !without.contains(&&**name));
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(kept).append_pair("timestamps", "true").extend_pairs(added).finish()
}
