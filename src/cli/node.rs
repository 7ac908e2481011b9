//! How one node is shown: in a cell of the list, and on its own.

use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::streams;
use super::table::{Column, Format, age, size, table};
use crate::status::{Break, NodeStatus};
use crate::telemetry::{printable, rounded, timestamp};
use crate::wire::diagnosis::Diagnosis;

const BREAKS: &[Column<Break>] = &[
    ("BEGAN", Format::Text, |it| Some(timestamp(it.at.0.into()))),
    ("AGO", Format::Text, |it| Some(rounded(it.age()))),
    ("LASTED", Format::Text, |it| {
        Some(match it.seconds {
            None => "still".into(),
            Some(0) => "<1s".into(),
            Some(seconds) => rounded(Duration::from_secs(seconds)),
        })
    }),
    ("CAUSE", Format::Text, |it| Some(it.cause.to_string())),
];

/// Describes a node, with its last breaks and its open streams.
pub(super) fn describe(node: &NodeStatus, open: &[Value], format: Format) -> String {
    let tunnel = &node.tunnel;
    let since = tunnel.since.as_ref().and_then(|since| Some(format!(" since {since} ({})", age(since)?)));
    let addresses: Vec<_> = node.addresses.iter().map(ToString::to_string).collect();
    let link = size(node.totals.link_bytes_to_edge).zip(size(node.totals.link_bytes_from_edge));
    let lines = [
        ("Name", Some(node.name.to_string())),
        ("Ready", ready(node)),
        ("Tunnel", Some(format!("{}{}", state(node), since.unwrap_or_default()))),
        ("Notes", Some(notes(node, tunnel.reason.clone())).filter(|notes| !notes.is_empty())),
        ("Peer", tunnel.peer.map(|peer| peer.ip().to_string())),
        ("Gateway", tunnel.gateway.map(|ip| ip.to_string())),
        ("Round trip", round_trip(node)),
        ("Link", link.map(|(to, from)| format!("{to} to the edge and {from} from it, since the gateways started"))),
        ("Addresses", Some(addresses.join(", "))),
        ("Certificate", expiry(node).map(|expiry| format!("expiry {expiry}"))),
        ("Rules", Some(if node.rules.is_empty() { "none".into() } else { node.rules.join(", ") })),
        ("Allows", Some(allows(node))),
        ("Breaks", Some(format!("{}{}", node.totals.breaks, if node.is_flapping() { ", and it flaps" } else { "" }))),
        ("Streams", Some(open.len().to_string())),
    ];
    let lines =
        lines.into_iter().filter_map(|(name, text)| Some(format!("{:13}{}", format!("{name}:"), printable(&text?))));
    let breaks =
        (!node.last_breaks.is_empty()).then(|| format!("\nLast breaks:\n{}", table(BREAKS, &node.last_breaks, format)));
    let open = (!open.is_empty()).then(|| format!("\nOpen streams:\n{}", table(streams::COLUMNS, open, format)));
    lines.chain(breaks).chain(open).collect::<Vec<_>>().join("\n")
}

pub(super) fn ready(node: &NodeStatus) -> Option<String> {
    node.ready.map(|is_ready| if is_ready { "True" } else { "False" }.into())
}

pub(super) fn state(node: &NodeStatus) -> String {
    if node.tunnel.silent { "silent".into() } else { node.tunnel.state.to_string() }
}

pub(super) fn round_trip(node: &NodeStatus) -> Option<String> {
    node.tunnel.round_trip_ms.map(|millis| format!("{millis:.1}ms"))
}

pub(super) fn allows(node: &NodeStatus) -> String {
    match node.allows.as_deref() {
        None => "all".into(),
        Some([]) => "nothing".into(),
        Some(kinds) => kinds.join(","),
    }
}

pub(super) fn expiry(node: &NodeStatus) -> Option<String> {
    let left = humantime::parse_rfc3339(node.certificate_expires.as_ref()?).ok()?.duration_since(SystemTime::now());
    Some(left.map_or_else(|_| "expired".into(), |left| format!("in {}", rounded(left))))
}

/// Leaves out the fix, which a list would repeat in every row.
pub(super) fn short_notes(node: &NodeStatus) -> String {
    let fault = node.tunnel.reason.as_ref().map(|it| Diagnosis::read(it).map_or_else(|| it.clone(), |it| it.detail));
    notes(node, fault)
}

fn notes(node: &NodeStatus, fault: Option<String>) -> String {
    let notes: Vec<_> = (fault.into_iter().chain(node.certificate_error.clone()))
        .chain(node.is_flapping().then(|| "its link flaps".into()))
        .chain(node.tunnel.shared_identity.then(|| "shared identity".into()))
        .chain(node.left_out.iter().map(|left| format!("{} is left out: {}", left.name, left.reason)))
        .collect();
    notes.join("; ")
}
