//! What to do next, given what the relays have reported. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use crate::nodes::some_names;
use crate::watches::takeover::{Obstacle, Report};
use crate::wire::NodeName;

const ASK_DOCTOR: &str = "`edgegate doctor` gives Kubernetes' own reason.";

/// The result of one round.
#[derive(Default)]
pub(super) struct Survey {
    pub has_gateway: bool,
    /// The Ready cloud nodes that have a relay's pod, or one of cloudcore's.
    pub hosts: BTreeSet<String>,
    /// The relays' pods that Kubernetes has not created.
    pub missing_relays: i32,
    /// This round's, by host.
    pub reports: BTreeMap<String, Report>,
    /// Ready edges that cloudStream admits and the gateway would not.
    pub refused_edges: Vec<NodeName>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Every host has the rules already, as after an upgrade.
    Record,
    /// No relay sees a tunnel at cloudStream, or none on a host that is not proven yet.
    Finish,
    Try {
        host: String,
        peer: SocketAddr,
    },
    Wait(Obstacle),
}

impl Survey {
    pub(super) fn is_complete(&self) -> bool {
        !self.hosts.is_empty() && self.silent_host().is_none()
    }

    /// One host is not enough, since its rules may be left from an uninstall while its relay was down.
    fn is_taken_over(&self) -> bool {
        self.is_complete() && self.reports.values().all(|report| report.steers)
    }

    fn silent_host(&self) -> Option<&String> {
        self.hosts.iter().find(|host| !self.reports.contains_key(*host))
    }

    /// `proven` has the hosts whose trial has worked.
    pub(super) fn next_step(&self, proven: &BTreeSet<String>) -> Step {
        if self.is_taken_over() {
            return Step::Record;
        }
        if let Some(obstacle) = self.obstacle() {
            return Step::Wait(obstacle);
        }
        let mut unproven = self.reports.iter().filter(|(host, _)| !proven.contains(*host));
        unproven.find_map(|(host, it)| Some(Step::Try { host: host.clone(), peer: it.tunnel? })).unwrap_or(Step::Finish)
    }

    fn obstacle(&self) -> Option<Obstacle> {
        if !self.has_gateway {
            return Some(Obstacle::new("gateway-pods", "no gateway is ready", ASK_DOCTOR));
        }
        if self.missing_relays > 0 || self.hosts.is_empty() {
            return Some(Obstacle::new("relay", "a cloud node has no relay's pod", ASK_DOCTOR));
        }
        if let Some(host) = self.silent_host() {
            return Some(Obstacle::new("relay", format!("no relay answers on {host}"), ASK_DOCTOR));
        }
        if !self.refused_edges.is_empty() {
            let names = some_names(&self.refused_edges);
            let detail = format!("edges older than KubeEdge 1.16 would lose their tunnels: {names}");
            let fix = "Set settings.tunnel.allowSharedIdentity, which lets any such edge claim the name of another.";
            return Some(Obstacle::new("edges", detail, fix));
        }
        self.reports.values().find_map(|report| report.obstacle.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(tunnel: &str) -> Report {
        Report { tunnel: tunnel.parse().ok(), ..Report::default() }
    }

    #[test]
    fn a_tunnel_is_moved_only_when_nothing_else_is_known_to_be_wrong() {
        type Row = (&'static str, fn(&mut Survey));
        let rows: [Row; 10] = [
            ("try hub", |_| {}),
            ("finish", |it| drop(it.reports.insert("hub".into(), report("")))),
            ("gateway-pods", |it| it.has_gateway = false),
            ("relay", |it| it.missing_relays = 1),
            ("relay", |it| drop(it.reports.remove("hub"))),
            ("relay", |it| *it = Survey { has_gateway: true, ..Survey::default() }),
            ("edges", |it| it.refused_edges.push("old".parse().unwrap())),
            ("its own", |it| it.reports.get_mut("cp").unwrap().obstacle = Some(Obstacle::new("its own", "", ""))),
            ("try hub", |it| it.reports.get_mut("cp").unwrap().steers = true),
            ("record", |it| {
                it.reports.values_mut().for_each(|report| report.steers = true);
                it.has_gateway = false;
            }),
        ];
        for (row, (expected, change)) in rows.into_iter().enumerate() {
            let reports = [("cp", ""), ("a-proven-hub", "10.0.0.12:1"), ("hub", "10.0.0.11:1")];
            let reports: BTreeMap<_, _> = reports.map(|(host, tunnel)| (host.to_owned(), report(tunnel))).into();
            let mut survey =
                Survey { has_gateway: true, hosts: reports.keys().cloned().collect(), reports, ..Survey::default() };
            change(&mut survey);
            let step = match survey.next_step(&["a-proven-hub".into()].into()) {
                Step::Record => "record".into(),
                Step::Finish => "finish".into(),
                Step::Try { host, .. } => format!("try {host}"),
                Step::Wait(obstacle) => obstacle.hop,
            };
            assert_eq!(step, expected, "row {row}");
        }
    }
}
