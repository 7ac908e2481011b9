//! Makes the gateway's report on its nodes.

use std::collections::HashMap;
use std::time::SystemTime;

use futures::future::{OptionFuture, join_all};

use super::Admin;
use crate::exchange::{flag, parameter};
use crate::nodes::{Listing, Node, Reason};
use crate::pki::Subject;
use crate::status::{History, LeftOutName, NodeStatus, Status, Totals, TunnelState, TunnelStatus};
use crate::telemetry::timestamp;
use crate::wire::NodeName;
use crate::wire::diagnosis::Diagnosis;

impl Admin {
    /// The query can name one `node`, and can ask for a `ping` of each tunnel first.
    pub(super) async fn status(&self, query: &str) -> Status {
        let only: Option<NodeName> = parameter(query, "node").and_then(|name| name.parse().ok());
        let names = only.clone().map_or_else(|| self.directory.names(), |name| vec![name]);
        let pinged = names.iter().filter(|_| flag(query, "ping")).filter_map(|name| self.tunnels.session(name).ok());
        let pinging = join_all(pinged.map(async |session| session.answers().await));
        let reading = OptionFuture::from(self.breaks.as_ref().map(|store| store.read(only.as_ref())));
        let (read, _) = tokio::join!(reading, pinging);
        let lacks_stored_breaks = matches!(read, Some(None));
        let mut stored: HashMap<_, _> = read.flatten().unwrap_or_default();
        let listings =
            names.iter().filter_map(|name| Some((self.directory.listing(name.as_str())?, stored.remove(name))));
        Status {
            nodes: listings.map(|(listing, stored)| self.node_status(listing, stored.unwrap_or_default())).collect(),
            certificates: self.certificates.progress(),
            rules: self.rules.status(),
            lacks_stored_breaks,
        }
    }

    fn node_status(&self, Listing { node, addresses, left_out }: Listing, stored: History) -> NodeStatus {
        let (expires, certificate_error) = self.certificates.status(&Subject::Node(node.name.clone()));
        let history =
            self.tunnels.breaks.complete(&node.name, stored, self.tunnels.session(&node.name).ok().as_deref());
        let (rules, allows) = self.rules.on(&node);
        NodeStatus {
            name: node.name.clone(),
            ready: node.is_ready,
            tunnel: TunnelStatus {
                gateway: node.holder.and_then(|holder| holder.address),
                ..self.tunnel_status(&node)
            },
            totals: Totals { breaks: history.count, ..self.tunnels.totals(&node.name) },
            last_breaks: history.last,
            rules,
            allows,
            kubelet_port: node.kubelet_port,
            addresses,
            left_out: left_out
                .into_iter()
                .map(|(name, reason)| LeftOutName { name, reason: reason.to_string() })
                .collect(),
            certificate_expires: expires.map(timestamp),
            certificate_error,
        }
    }

    /// Says whether this gateway or another has the node's tunnel. Its condition follows a break only after a while.
    pub(super) fn has_tunnel_anywhere(&self, node: &Node) -> bool {
        node.is_said_connected()
            || self.tunnels.session(&node.name).is_ok()
            || self.router.other_holder(&node.name).is_some()
    }

    fn tunnel_status(&self, node: &Node) -> TunnelStatus {
        let condition = node.condition.as_ref();
        let in_state = |state, since: Option<SystemTime>, fault: Option<&Diagnosis>| TunnelStatus {
            state,
            since: since.map(timestamp),
            reason: fault.map(ToString::to_string),
            diagnosis: fault.map(Diagnosis::line),
            ..TunnelStatus::default()
        };
        let rival = self.tunnels.recent_refusal(&node.name);
        if self.router.other_holder(&node.name).is_some() {
            return in_state(TunnelState::Connected, condition.map(|it| it.since), rival.as_deref());
        }
        let absence = match self.tunnels.session(&node.name) {
            Ok(session) => {
                let silence = session.is_silent().then(Diagnosis::silent_link);
                let since = if silence.is_some() { SystemTime::now() - session.unheard_for() } else { session.since };
                return TunnelStatus {
                    silent: silence.is_some(),
                    peer: Some(session.peer),
                    round_trip_ms: session.round_trip().map(|round_trip| round_trip.as_secs_f64() * 1000.0),
                    streams: session.open_streams(),
                    shared_identity: session.has_shared_identity(),
                    ..in_state(TunnelState::Connected, Some(since), silence.as_ref().or(rival.as_deref()))
                };
            }
            Err(absence) => absence,
        };
        // The condition is the same for every replica, and outlives a restart.
        let down = condition.filter(|condition| condition.is_down());
        let (state, since, reason) = match (absence.refusal_at(SystemTime::now()), down, absence.last_seen()) {
            (Some((when, why)), ..) => {
                return in_state(TunnelState::Refused, Some(down.map_or(*when, |it| it.since)), Some(why));
            }
            (None, Some(down), seen) => {
                let state = match down.reason {
                    Reason::Refused => TunnelState::Refused,
                    Reason::NeverConnected => TunnelState::Absent,
                    _ => TunnelState::Lost,
                };
                (state, Some(seen.map_or(down.since, |(when, _)| when)), Some(down.message.to_string()))
            }
            (None, None, Some((when, why))) => (TunnelState::Lost, Some(when), Some(why.to_string())),
            (None, None, None) => (TunnelState::Absent, None, None),
        };
        TunnelStatus { reason, ..in_state(state, since, Some(&absence.diagnosis())) }
    }
}
