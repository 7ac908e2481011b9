//! The relay's part in the takeover: it answers each round, carries out a trial, and ends that trial by its own clock.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::capture::steering::Stage;
use super::heartbeat::Heartbeats;
use super::keeper::Fault;
use super::steering_watch::SteeringWatch;
use super::{conntrack, hop};
use crate::kube::Cluster;
use crate::watches::takeover::{MOVING, Obstacle, Record, Report, TRIAL, Trial};

const WRITE_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Takeover {
    pub cluster: Cluster,
    pub node_name: String,
    pub gateway_port: u16,
    pub steering: Arc<SteeringWatch>,
    pub heartbeats: Arc<Heartbeats>,
    pub fault: Fault,
    /// `None` until it has been read.
    pub record: watch::Sender<Option<Record>>,
    /// Whether this host had the rules of a finished takeover when the relay started.
    pub found_rules: bool,
}

impl Takeover {
    /// Follows the record for ever.
    pub(super) async fn run(self: Arc<Self>) {
        let note = |record| drop(self.record.send_replace(Some(record)));
        tokio::join!(Record::follow(&self.cluster, note), self.keep_stage(), self.answer_rounds());
    }

    /// Says why the relay leaves the edges to cloudStream, if it does.
    pub(super) fn why_standing_by(&self) -> Option<String> {
        let record = self.record.borrow().clone().unwrap_or_default();
        (self.steering.stage() != Some(Stage::TakenOver)).then(|| record.why_standing_by())
    }

    /// There is no way back from the takeover, whatever becomes of the record.
    async fn keep_stage(&self) {
        if !self.found_rules {
            self.stand_by().await;
            info!("edgegate has taken over from cloudStream");
        }
        self.steering.enter(Stage::TakenOver);
    }

    async fn stand_by(&self) {
        let mut records = self.record.subscribe();
        let Ok(first) = records.wait_for(Option::is_some).await.map(|it| it.clone().unwrap_or_default()) else {
            return;
        };
        // Nobody knows how long ago a trial began that is in the record already.
        let stale_round = first.trial.and(first.round);
        let mut latest: Option<(Option<u32>, Instant)> = None;
        loop {
            let record = records.borrow_and_update().clone().unwrap_or_default();
            if record.taken_over {
                return;
            }
            let (stage, until) = match record.trial.filter(|_| record.round != stale_round) {
                Some(trial) => {
                    let began = latest.filter(|(round, _)| *round == record.round).map_or_else(Instant::now, |it| it.1);
                    latest = Some((record.round, began));
                    let (stage, lasts) = stage_of(&trial, &self.node_name, began.elapsed());
                    (stage, lasts.map(|lasts| began + lasts))
                }
                None => (Stage::StandingBy, None),
            };
            self.steering.enter(stage);
            tokio::select! {
                _ = records.changed() => {}
                () = sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
            }
        }
    }

    async fn answer_rounds(&self) {
        let mut records = self.record.subscribe();
        let mut answered = None;
        loop {
            let is_due = |record: &Record| !record.taken_over && record.round.is_some() && record.round != answered;
            let due = records.wait_for(|record| record.as_ref().is_some_and(is_due)).await.map(|it| it.clone());
            let Ok(Some(Record { round: Some(round), pick, .. })) = due else { return };
            match self.report(round, pick).await.write(&self.cluster, &self.node_name).await {
                Ok(()) => answered = Some(round),
                Err(error) => {
                    warn!("cannot report for the takeover: {error}");
                    sleep(WRITE_RETRY).await;
                }
            }
        }
    }

    async fn report(&self, round: u32, pick: usize) -> Report {
        let report = Report { round, steers: self.steering.stage() == Some(Stage::TakenOver), ..Report::default() };
        if report.steers {
            return report;
        }
        match self.examine().await {
            Ok(tunnels) => Report { tunnel: tunnels.get(pick % tunnels.len().max(1)).copied(), ..report },
            Err(obstacle) => Report { obstacle: Some(obstacle), ..report },
        }
    }

    /// Checks what can be checked without moving a tunnel, and returns the tunnels that cloudStream has here.
    async fn examine(&self) -> Result<Vec<SocketAddr>, Obstacle> {
        let host = &self.node_name;
        let unreachable = |why: String| {
            let fix = "Let that host reach the gateway's pod. Check the pod network and its MTU, the hosts' firewalls, \
                       and any NetworkPolicy besides the chart's.";
            Obstacle::new("pod-network", format!("the relay on {host} has no gateway: {why}"), fix)
        };
        let gateways = self.heartbeats.takers().await.map_err(unreachable)?;
        let kubelet_ports: Vec<_> =
            gateways.iter().map(|it| SocketAddr::new(it.tunnel_port.ip(), self.gateway_port)).collect();
        hop::connect(&kubelet_ports, &[]).await.map_err(|error| unreachable(format!("{error:#}")))?;
        let broken = |why: String| Obstacle::new("relay", format!("on {host}, {why}"), "That relay's log says more.");
        self.fault.borrow().clone().map_or(Ok(()), |fault| Err(broken(fault)))?;
        let tunnels = conntrack::tunnels(&self.steering.plan()).await;
        tunnels
            .map(Vec::from_iter)
            .map_err(|error| broken(format!("cloudStream's tunnels cannot be listed: {error:#}")))
    }
}

/// Returns the stage that a trial of this age calls for, and the age at which that ends.
fn stage_of(trial: &Trial, node_name: &str, age: Duration) -> (Stage, Option<Duration>) {
    let source = Some(trial.peer.ip()).filter(|_| !trial.takes_any_source);
    let reset = Some(trial.peer).filter(|_| trial.host == node_name);
    match age {
        _ if age < MOVING => (Stage::Moving { source, reset }, Some(MOVING)),
        _ if age < TRIAL => (Stage::Proving, Some(TRIAL)),
        _ => (Stage::StandingBy, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_host_ends_one_tunnel_and_every_relay_gives_it_back_by_itself() {
        let peer: SocketAddr = "10.0.0.11:4000".parse().unwrap();
        let trial = Trial { host: "hub".into(), peer, takes_any_source: false };
        let stage = |host, seconds| stage_of(&trial, host, Duration::from_secs(seconds)).0;
        assert_eq!(stage("hub", 0), Stage::Moving { source: Some(peer.ip()), reset: Some(peer) });
        assert_eq!(stage("other", 6), Stage::Moving { source: Some(peer.ip()), reset: None });
        assert_eq!([stage("hub", 8), stage("hub", 12)], [Stage::Proving, Stage::StandingBy]);
    }
}
