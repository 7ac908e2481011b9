//! The proof: the API server's own request for a log, which must come back through the tunnel that was moved.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use tokio::time::{Instant, sleep, timeout_at};

use crate::doctor::{Attempt, Symptom, reads_unverified_log};
use crate::kube::{Cluster, list_each, node_of};
use crate::nodes::Directory;
use crate::watches::takeover::{Obstacle, TRIAL, Trial};
use crate::wire::NodeName;

/// Time for the relays to hear of a success before they give the tunnel back.
const MARGIN: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// Time for the relay beside the API server to capture the node's new port.
const CAPTURE_LAG: Duration = Duration::from_millis(500);
/// How many nodes are asked at once.
const SAMPLE: usize = 8;

pub(super) enum Outcome {
    Proven,
    NotArrived,
    /// The tunnel has arrived, and its node has no pod whose log could be asked for.
    NoPod,
    Failed(NodeName, Attempt),
}

/// The nodes that had a gateway's port before a trial, and so do not show that its tunnel has arrived.
pub(super) struct Baseline {
    nodes: Vec<NodeName>,
    /// Those that kept the port from an earlier trial, and that no gateway serves. The trial may be one's.
    unserved: Vec<NodeName>,
}

impl Baseline {
    /// Call it before the trial begins.
    pub(super) async fn take(cluster: &Cluster, directory: &Directory) -> Self {
        let nodes = at_gateways(directory);
        let asked = ask(cluster, &nodes).await.into_iter();
        let unserved = asked.filter(|(_, it)| it.symptom != Some(Symptom::Healthy)).map(|(node, _)| node).collect();
        Self { nodes, unserved }
    }
}

/// Waits for the tunnel of a trial that has just begun, and has the API server use it.
pub(super) async fn attempt(cluster: &Cluster, directory: &Directory, before: &Baseline) -> Outcome {
    let deadline = Instant::now() + TRIAL.saturating_sub(MARGIN);
    let mut outcome = Outcome::NotArrived;
    let trying = async {
        while !matches!(outcome, Outcome::Proven) {
            sleep(LOOK_EVERY).await;
            let mut arrived = at_gateways(directory);
            arrived.retain(|node| !before.nodes.contains(node));
            let Some(first) = arrived.first() else {
                if ask(cluster, &before.unserved).await.iter().any(|(_, it)| it.symptom == Some(Symptom::Healthy)) {
                    outcome = Outcome::Proven;
                }
                continue;
            };
            if matches!(outcome, Outcome::NotArrived) {
                outcome = Outcome::Failed(first.clone(), Attempt { symptom: None, answer: "no answer in time".into() });
                sleep(CAPTURE_LAG).await;
            }
            for (node, attempt) in ask(cluster, &arrived).await {
                outcome = match attempt.symptom {
                    _ if matches!(outcome, Outcome::Proven) => continue,
                    // A gateway applies access rules only to a caller that it has authorized.
                    Some(Symptom::Healthy | Symptom::RuleForbids) => Outcome::Proven,
                    Some(Symptom::NoPodToTry) => Outcome::NoPod,
                    _ => Outcome::Failed(node, attempt),
                };
            }
        }
    };
    timeout_at(deadline, trying).await.ok();
    outcome
}

async fn ask(cluster: &Cluster, nodes: &[NodeName]) -> Vec<(NodeName, Attempt)> {
    let asking = async |node: &NodeName| Some((node.clone(), Attempt::by_log(cluster, node.as_str(), TRIAL).await?));
    join_all(nodes.iter().take(SAMPLE).map(asking)).await.into_iter().flatten().collect()
}

fn at_gateways(directory: &Directory) -> Vec<NodeName> {
    let nodes = directory.nodes().into_iter().filter(|node| directory.port_from_a_gateway(node).is_some());
    nodes.map(|node| node.name.clone()).collect()
}

/// Says whether any edge that is up may have a pod that runs.
pub(super) async fn has_edge_pods(cluster: &Cluster, directory: &Directory) -> bool {
    let mut found = false;
    let is_up = |node: &str| directory.node(node).is_some_and(|node| node.is_ready != Some(false));
    let note = |pod: Pod| found |= node_of(&pod).is_some_and(is_up);
    list_each(&cluster.all(), ListParams::default().fields("status.phase=Running"), note).await.is_err() || found
}

/// Checks that no log comes through cloudStream, when no relay sees a tunnel there.
pub(super) async fn unseen_tunnel(cluster: &Cluster, directory: &Directory) -> Option<Obstacle> {
    let mut nodes = directory.nodes();
    nodes.retain(|node| node.is_ready == Some(true) && directory.port_from_a_gateway(node).is_none());
    // cloudStream gives its nodes higher ports than edged's own.
    fastrand::shuffle(&mut nodes);
    nodes.sort_by_key(|node| std::cmp::Reverse(node.kubelet_port));
    let asked = nodes
        .iter()
        .take(SAMPLE)
        .map(async |it| reads_unverified_log(cluster, it.name.as_str()).await.then_some(&it.name));
    let node = join_all(asked).await.into_iter().flatten().next()?;
    Some(Obstacle::new(
        "steering",
        format!("cloudStream serves {node}, and no relay sees its tunnel"),
        "Have a relay run on cloudcore's node. If that host is no Node, or its network plugin bypasses packet rules, \
         turn cloudStream off.",
    ))
}

pub(super) fn not_arrived(Trial { host, peer, .. }: &Trial) -> Obstacle {
    Obstacle::new(
        "tunnel",
        format!("the tunnel from {} was moved on {host}, and no gateway took it", peer.ip()),
        format!(
            "If the gateway's log shows a refusal, follow that. Otherwise have the firewall of {host} accept edges on \
             cloudStream's tunnel port, normally 10004, in its INPUT chain."
        ),
    )
}

pub(super) fn no_pod(trial: &Trial) -> Obstacle {
    let detail = format!("the edge at {} has no pod whose log could be read", trial.peer.ip());
    Obstacle::new("node", detail, "Wait, since the next trial takes another edge, or start a pod on it.")
}

pub(super) fn failed(node: &NodeName, Attempt { symptom, answer }: &Attempt) -> Obstacle {
    let (hop, fix) = match symptom.unwrap_or(Symptom::NoConnection) {
        Symptom::NoPodToTry | Symptom::RuleForbids | Symptom::NotTried => {
            ("node", "Upgrade the chart, which gives the account edgegate-takeover its rights back.")
        }
        Symptom::Unresolved | Symptom::EgressProxy | Symptom::HttpsProxy => {
            ("address", "Have the API server dial edges directly, at their IP addresses; `edgegate doctor` says how.")
        }
        Symptom::Unknown | Symptom::NoConnection | Symptom::ProxyInFront | Symptom::NotEdgegate => (
            "redirect",
            "Have a relay run on the API server's host, or route the edges' addresses from there to a cloud node, \
             whose firewall must accept the API server on port 10250.",
        ),
        Symptom::NoCertificate
        | Symptom::NotValidYet
        | Symptom::Expired
        | Symptom::WrongName
        | Symptom::UnknownIssuer => (
            "certificate",
            "Have the gateway's requests approved, and signed by the CA that the API server verifies kubelets with; \
             `kubectl get csr` and the gateway's log show how far they get.",
        ),
        Symptom::TakenForOutsider => (
            "certificate",
            "Add the API server's address, which the gateway's log names, to settings.clients.addressRanges.",
        ),
        Symptom::ClientRejected | Symptom::GatewayLacksRights | Symptom::ClientForbidden => (
            "client",
            "Give the API server a --kubelet-client-certificate that settings.clients.caFile verifies, and bind its \
             user to the ClusterRole system:kubelet-api-admin.",
        ),
        Symptom::NoTunnel | Symptom::Full | Symptom::EdgedFailed | Symptom::Healthy => {
            ("edged", "The gateway's log says more. If that edge has edged on another port, set settings.edge.port.")
        }
    };
    Obstacle::new(hop, format!("the tunnel of {node} arrived, and the API server's request failed ({answer})"), fix)
}
