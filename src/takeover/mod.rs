//! Takes the edges over from cloudStream, once edgegate has shown that it can serve one.
//!
//! Each round asks every relay whether it reaches a gateway, and which tunnels cloudStream has on its host. If nothing
//! is wrong, a trial moves one tunnel, and the API server reads a log through it. This runs under an account of its own,
//! so that neither a gateway nor a relay needs the right to read logs.

mod proof;
mod survey;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use self::proof::{Baseline, Outcome};
use self::survey::{Step, Survey};
use crate::kube::{ApiError, Backoff, Cluster, call_retrying, has_ended, list_each, node_of};
use crate::nodes::{Directory, EDGE_LABEL, NamePolicy};
use crate::telemetry::rounded;
use crate::watches::feed_directory;
use crate::watches::takeover::{Obstacle, REPORTS, Record, Report, Trial};

/// A round costs each relay a write, and no edge anything.
const ROUNDS: Backoff = Backoff { first: Duration::from_secs(1), factor: 1.5, longest: Duration::from_secs(15) };
/// A trial that fails costs one edge its logs for some seconds.
const TRIALS: Backoff = Backoff { first: Duration::from_secs(20), factor: 2.0, longest: Duration::from_mins(5) };
/// The fault may be the edge's own, so after this many failures another edge is tried.
const TRIALS_FOR_ONE_EDGE: usize = 3;
/// A relay needs up to 8 s to find out that a gateway does not answer.
const REPORT_WAIT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(300);
/// Time for an edge that was given back to reach cloudStream.
const RETURN: Duration = Duration::from_secs(5);

/// The takeover, and what it needs to know of the install.
pub(crate) struct Takeover {
    pub cluster: Cluster,
    pub gateway_service: String,
    pub daemon_set: String,
    /// A label selector.
    pub cloudcore_labels: String,
    pub allows_shared_identity: bool,
    /// `None` until it has been read.
    pub record: watch::Sender<Option<Record>>,
}

/// What the rounds so far have shown.
#[derive(Default)]
struct Progress {
    record: Record,
    proven: BTreeSet<String>,
    idle_rounds: usize,
    failed_trials: usize,
    takes_any_source: bool,
}

impl Takeover {
    /// Runs for ever, so that a record that someone erases is written again.
    pub(crate) async fn run(&self) {
        loop {
            Record::wait_for(&self.cluster, |record| {
                self.record.send_replace(Some(record.clone()));
                !record.taken_over
            })
            .await;
            let directory = Arc::new(Directory::new(NamePolicy::default()));
            let service = Some(self.gateway_service.clone());
            tokio::select! {
                () = feed_directory(self.cluster.clone(), service, directory.clone(), Vec::new()) => {}
                () = self.take_over(&directory) => info!("edgegate has taken over from cloudStream"),
            }
            Report::clear(&self.cluster).await.ok();
        }
    }

    async fn take_over(&self, directory: &Directory) {
        directory.completed().await;
        let mut progress = Progress::default();
        while !progress.record.taken_over {
            if let Err(error) = self.round(&mut progress, directory).await {
                warn!("the takeover cannot go on: {error}; retrying");
                progress.record.taken_over = false;
                sleep(ROUNDS.longest).await;
            }
        }
    }

    async fn round(&self, progress: &mut Progress, directory: &Directory) -> Result<(), ApiError> {
        let round = fastrand::u32(..);
        (progress.record.round, progress.record.trial) = (Some(round), None);
        self.publish(&progress.record).await?;
        let survey = self.survey(round, directory).await?;
        let obstacle = match survey.next_step(&progress.proven) {
            Step::Record => None,
            Step::Finish if !progress.proven.is_empty() => None,
            Step::Finish => proof::unseen_tunnel(&self.cluster, directory).await,
            Step::Wait(obstacle) => Some(obstacle),
            Step::Try { host, peer } => {
                let trial = Trial { host, peer, takes_any_source: progress.takes_any_source };
                return self.try_one(trial, &survey, progress, directory).await;
            }
        };
        let Some(obstacle) = obstacle else { return self.finish(progress).await };
        self.stand_by(progress, obstacle).await?;
        let mut gateways = directory.replicas();
        let first_gateway = gateways.wait_for(|pods| !survey.has_gateway && pods.ready().next().is_some());
        timeout(ROUNDS.pause(progress.idle_rounds), first_gateway).await.ok();
        progress.idle_rounds += 1;
        Ok(())
    }

    async fn try_one(
        &self,
        trial: Trial,
        survey: &Survey,
        progress: &mut Progress,
        directory: &Directory,
    ) -> Result<(), ApiError> {
        let before = Baseline::take(&self.cluster, directory).await;
        info!("moving the tunnel from {} on {} for a trial", trial.peer, trial.host);
        progress.record.trial = Some(trial.clone());
        self.publish(&progress.record).await?;
        let outcome = match proof::attempt(&self.cluster, directory, &before).await {
            // The tunnel has arrived, and the rest of the way is either proven or of no use to anyone yet.
            Outcome::NoPod if !progress.proven.is_empty() => Outcome::Proven,
            Outcome::NoPod if !proof::has_edge_pods(&self.cluster, directory).await => Outcome::Proven,
            outcome => outcome,
        };
        progress.takes_any_source = matches!(outcome, Outcome::NotArrived);
        let (obstacle, keeps_edge) = match &outcome {
            Outcome::Proven => return self.note_proof(trial.host, survey, progress).await,
            Outcome::NoPod => (proof::no_pod(&trial), false),
            Outcome::NotArrived => (proof::not_arrived(&trial), false),
            Outcome::Failed(node, attempt) => {
                (proof::failed(node, attempt), !(progress.failed_trials + 1).is_multiple_of(TRIALS_FOR_ONE_EDGE))
            }
        };
        progress.record.pick += usize::from(!keeps_edge);
        // An edge with no pod has no logs to lose.
        let is_harmless = matches!(outcome, Outcome::NoPod);
        let pause = if is_harmless { RETURN } else { TRIALS.pause(progress.failed_trials) };
        progress.failed_trials += usize::from(!is_harmless);
        let fix = format!("{} The pause before the next trial is {}.", obstacle.fix, rounded(pause));
        self.stand_by(progress, Obstacle { fix, ..obstacle }).await?;
        sleep(pause).await;
        Ok(())
    }

    /// Each host with tunnels has a firewall of its own, and so gets a trial of its own.
    async fn note_proof(&self, host: String, survey: &Survey, progress: &mut Progress) -> Result<(), ApiError> {
        progress.proven.insert(host);
        if survey.next_step(&progress.proven) == Step::Finish {
            return self.finish(progress).await;
        }
        progress.record.trial = None;
        self.publish(&progress.record).await?;
        sleep(RETURN).await;
        Ok(())
    }

    async fn stand_by(&self, progress: &mut Progress, obstacle: Obstacle) -> Result<(), ApiError> {
        let record = &mut progress.record;
        record.trial = None;
        if record.obstacle.replace(obstacle) != record.obstacle {
            info!("{}", record.why_standing_by());
        }
        self.publish(record).await
    }

    async fn finish(&self, progress: &mut Progress) -> Result<(), ApiError> {
        progress.record = Record { taken_over: true, ..Record::default() };
        self.publish(&progress.record).await
    }

    async fn publish(&self, record: &Record) -> Result<(), ApiError> {
        record.write(&self.cluster).await.inspect(|()| drop(self.record.send_replace(Some(record.clone()))))
    }

    async fn survey(&self, round: u32, directory: &Directory) -> Result<Survey, ApiError> {
        let deadline = Instant::now() + REPORT_WAIT;
        let mut survey =
            Survey { has_gateway: directory.replicas().borrow().ready().next().is_some(), ..Survey::default() };
        (survey.hosts, survey.missing_relays) = self.hosts(directory).await?;
        let is_refused = |node: &&Arc<crate::nodes::Node>| {
            !self.allows_shared_identity && node.is_ready == Some(true) && node.has_shared_identity()
        };
        survey.refused_edges = directory.nodes().iter().filter(is_refused).map(|node| node.name.clone()).collect();
        survey.refused_edges.sort();
        let maps = self.cluster.own::<ConfigMap>();
        // With no gateway, only relays that have the rules already could change the outcome, and they answer at once.
        loop {
            sleep(LOOK_EVERY).await;
            let reports = Report::all(call_retrying(|| maps.get(REPORTS)).await?);
            survey.reports = reports.filter(|(host, it)| it.round == round && directory.is_cloud_node(host)).collect();
            if survey.is_complete() || !survey.has_gateway || Instant::now() >= deadline {
                return Ok(survey);
            }
        }
    }

    /// Returns the hosts whose relays must answer, and the number of relays that have no pod.
    async fn hosts(&self, directory: &Directory) -> Result<(BTreeSet<String>, i32), ApiError> {
        let sets = self.cluster.own::<DaemonSet>();
        let set = call_retrying(|| sets.get(&self.daemon_set)).await?;
        let relays = set.spec.and_then(|spec| kube::core::Selector::try_from(spec.selector).ok()).unwrap_or_default();
        let mut hosts = BTreeSet::new();
        let workloads: [(Api<Pod>, String); 2] =
            [(self.cluster.own(), relays.to_string()), (self.cluster.of_cloudcore(), self.cloudcore_labels.clone())];
        for (pods, labels) in workloads {
            let note = |pod: Pod| hosts.extend(node_of(&pod).filter(|_| !has_ended(&pod)).map(String::from));
            list_each(&pods, ListParams::default().labels(&labels), note).await?;
        }
        // A host that is down serves nobody, and must not hold the others up.
        let mut ready = BTreeSet::new();
        let note = |node: Node| ready.extend(is_ready(&node).then(|| node.name_any()));
        list_each(&self.cluster.all(), ListParams::default().labels(&format!("!{EDGE_LABEL}")), note).await?;
        hosts.retain(|host| ready.contains(host) && directory.is_cloud_node(host));
        Ok((hosts, set.status.map_or(0, |it| it.desired_number_scheduled - it.current_number_scheduled)))
    }
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
