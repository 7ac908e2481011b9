//! Findings about the workloads, which hold for every node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::before::{BEFORE_ANNOTATION, was_cloud_stream_on};
use super::cloud_stream::OpenCloudStream;
use super::platform;
use super::pod_health::{Health, PodHealth, unready_reason};
use super::report::{Finding, Hop};
use super::workloads::{GATEWAY, Workloads, address_of, addresses_of, is_running, node_of, staying};
use crate::config::Config;
use crate::kube::{CLOUDCORE, Cluster, StreamPorts};
use crate::nodes::TunnelPorts;

pub(super) const INSTALL: &str =
    "Install the chart, as the README shows: helm install edgegate deploy/chart -n kubeedge …";
pub(super) const UPGRADE: &str = "helm upgrade edgegate deploy/chart -n kubeedge --reuse-values";

#[derive(Default)]
pub(super) struct SetupFacts {
    pub workloads: Workloads,
    /// The gateway's settings, or the defaults where those cannot be seen.
    pub settings: Config,
    /// The addresses in KubeEdge's `tunnelport` record and those of cloudcore's pods.
    pub cloudcore_addresses: BTreeSet<IpAddr>,
    pub open_cloud_streams: Vec<OpenCloudStream>,
    pub cloudcores: Vec<PodHealth>,
    pub gateways: Vec<PodHealth>,
    pub relays: Vec<PodHealth>,
    /// A gateway's pod, and what its `/readyz` says.
    pub unready: Option<(String, String)>,
}

/// What the rest of the examination found.
pub(super) struct Surroundings<'a> {
    pub edges: &'a [Node],
    pub api_addresses: &'a [IpAddr],
    pub cannot_connect: bool,
    /// A relay that is no pod can be seen only on this host.
    pub has_local_relay: bool,
}

impl SetupFacts {
    pub(super) async fn gather(cluster: &Cluster, workloads: Workloads, record: &TunnelPorts, edges: &[Node]) -> Self {
        let health = async |pods: Vec<&Pod>, container| {
            join_all(pods.into_iter().map(|pod| PodHealth::gather(cluster, pod, container))).await
        };
        let settings = workloads.settings().and_then(Result::ok).unwrap_or_default();
        let asked = workloads.gateway_pods().filter(|pod| is_running(pod, GATEWAY));
        let port = settings.listen.health.port();
        let unready =
            join_all(asked.map(async |pod| Some((pod.name_any(), unready_reason(cluster, pod, port).await?))));
        let of_pods = staying(&workloads.cloudcore_pods).filter_map(address_of);
        let cloudcore_addresses: BTreeSet<_> = record.keys().copied().chain(of_pods).collect();
        let ports = match workloads.cloudcore_settings() {
            Some(Ok(cloudcore)) => cloudcore.stream_ports,
            _ => StreamPorts { kubelet: settings.listen.kubelet.port(), tunnel: settings.listen.tunnel.port() },
        };
        let names: Vec<_> = edges.iter().map(ResourceExt::name_any).collect();
        let steered = cloudcore_addresses.iter().filter(|_| workloads.chart.is_some());
        let open = join_all(steered.map(|ip| OpenCloudStream::find(*ip, ports, &names))).await;
        Self {
            open_cloud_streams: open.into_iter().flatten().collect(),
            cloudcores: health(staying(&workloads.cloudcore_pods).collect(), CLOUDCORE).await,
            gateways: health(workloads.gateway_pods().collect(), GATEWAY).await,
            relays: health(staying(&workloads.relay_pods).collect(), "relay").await,
            unready: unready.await.into_iter().flatten().next(),
            cloudcore_addresses,
            settings,
            workloads,
        }
    }

    pub(super) fn findings(&self, around: &Surroundings<'_>) -> Vec<Hop> {
        let workloads = &self.workloads;
        let findings = [
            ("kubernetes", Some(platform::kubernetes(workloads, &self.settings))),
            ("network", platform::cilium(workloads)),
            ("egress", platform::egress_proxy(workloads)),
            ("edges", workloads.chart.as_ref().and(platform::old_edges(around.edges, &self.settings))),
            ("labels", platform::unlabelled_edges(workloads)),
            ("cloudcore", self.cloudcore()),
            ("cloudstream", self.cloud_stream()),
            ("settings", self.settings()),
            ("gateway-pods", self.gateway()),
            ("relay", self.relay(around)),
            ("steering", self.steering()),
            ("rules", self.rules(around)),
        ];
        findings.into_iter().filter_map(|(hop, finding)| Some(Hop { hop, finding: finding? })).collect()
    }

    fn cloudcore(&self) -> Option<Finding> {
        let workloads = &self.workloads;
        if workloads.cloudcore.is_none() {
            return (workloads.chart.is_some() && self.cloudcore_addresses.is_empty()).then(|| {
                Finding::broken(
                    "no-cloudcore",
                    format!("no cloudcore has registered in the namespace {}", workloads.namespace),
                    "Start cloudcore, and install the chart in its namespace, usually with -n kubeedge.",
                )
            });
        }
        let fix = |why: &str| match why {
            _ if why.contains("address already in use") => "Stop the program that holds one of its ports.".into(),
            _ if why.contains("free ports") => "A new pod waits for the old one's ports. Give the Deployment the \
                                                strategy maxSurge 0 and maxUnavailable 1."
                .into(),
            _ => self.describe("deployment/cloudcore"),
        };
        Some(pods_finding(&self.cloudcores, "cloudcore-down", "cloudcore-restarts", fix))
    }

    fn cloud_stream(&self) -> Option<Finding> {
        if let Some(open) = self.open_cloud_streams.iter().max_by_key(|open| open.holds.len()) {
            let holds = match open.holds.is_empty() {
                true => "so it takes the tunnels of edges that dial it".into(),
                false => format!("holds the tunnel of {}", open.holds.join(", ")),
            };
            return Some(Finding::broken(
                "cloudstream-open",
                format!("cloudStream answers at {}, {holds}, and serves anonymous callers", open.address),
                "Have a ready relay run on that cloudcore's node; the hops relay, steering and network say what is \
                 in the way. If that host is no Node, turn cloudStream off there.",
            ));
        }
        let workloads = &self.workloads;
        Some(match workloads.cloudcore_settings()? {
            Err(error) => Finding::warning("cloudstream-on", format!("{error:#}"), "Correct cloudcore's ConfigMap."),
            Ok(settings) if settings.cloud_stream => match workloads.chart {
                Some(_) => Finding::ok("on, and it cannot be reached from here"),
                None => Finding::warning("cloudstream-on", "on in cloudcore's ConfigMap", INSTALL),
            },
            Ok(_) if workloads.cloudcore_config.as_ref().is_some_and(was_cloud_stream_on) => Finding::warning(
                "cloudstream-left-off",
                "an earlier release of edgegate turned it off, so logs and exec do not work without edgegate",
                format!(
                    "Set modules.cloudStream.enable to true in cloudcore's ConfigMap and restart cloudcore, which is \
                     safe beside the chart. To keep it off, remove the annotation {BEFORE_ANNOTATION} there."
                ),
            ),
            Ok(_) => Finding::ok("off in cloudcore's ConfigMap"),
        })
    }

    fn settings(&self) -> Option<Finding> {
        let fix = "Correct the chart's value `settings`, and run `helm upgrade`.";
        Some(match self.workloads.settings()? {
            Ok(_) => Finding::ok("the gateway's settings are valid"),
            Err(error) => Finding::broken("bad-settings", format!("{error:#}"), fix),
        })
    }

    fn gateway(&self) -> Option<Finding> {
        self.workloads.chart.as_ref()?;
        if let Some((pod, reason)) = &self.unready {
            let (detail, fix) = reason.split_once(". ").unwrap_or((reason, "The gateway's log says more"));
            return Some(Finding::broken(
                "gateway-not-ready",
                format!("{pod} is not ready: {detail}"),
                format!("{fix}."),
            ));
        }
        let fix = |why: &str| match why.contains("\"casecret\" not found") {
            true => "Start cloudcore, which makes that Secret, or set settings.tunnel.caFile.".into(),
            false => self.describe("pods -l app.kubernetes.io/component=gateway"),
        };
        Some(pods_finding(&self.gateways, "gateway-down", "gateway-restarts", fix))
    }

    fn relay(&self, around: &Surroundings<'_>) -> Option<Finding> {
        let workloads = &self.workloads;
        if self.relays.is_empty() && workloads.chart.is_none() {
            // Without cloudcore's Deployment, the gateway may be a service on a host.
            return (workloads.cloudcore.is_none() && !around.has_local_relay).then(|| {
                Finding::warning(
                    "no-relay",
                    "no relay is in sight, so port-forward is refused unless the gateway can tell which node was dialled",
                    "Run `edgegate relay` on the API server's host.",
                )
            });
        }
        if self.gateways.is_empty() {
            return Some(Finding::broken(
                "relay-without-gateway",
                "the relay refuses tunnels and connections to edge nodes, since there is no gateway's pod to send them to",
                "Start the gateway, or uninstall the chart.",
            ));
        }
        let fix = |_: &str| self.describe("pods -l app.kubernetes.io/component=relay");
        Some(pods_finding(&self.relays, "relay-down", "relay-restarts", fix).broken_only_if(around.cannot_connect))
    }

    /// Whether each node with a cloudcore has a relay to keep edges from its cloudStream.
    fn steering(&self) -> Option<Finding> {
        let workloads = Some(&self.workloads).filter(|workloads| workloads.chart.is_some())?;
        let has_cloudcore = |node: &&Node| {
            addresses_of(node).any(|address| address.parse().is_ok_and(|ip| self.cloudcore_addresses.contains(&ip)))
        };
        let hosts: BTreeSet<_> = match workloads.cloudcore {
            Some(_) => self.cloudcores.iter().filter_map(|cloudcore| cloudcore.node.clone()).collect(),
            None => workloads.cloud_nodes.iter().filter(has_cloudcore).map(ResourceExt::name_any).collect(),
        };
        let is_steered = |host: &String| {
            self.relays.iter().any(|relay| relay.node.as_ref() == Some(host) && relay.health.is_serving())
        };
        Some(match hosts.iter().find(|host| !is_steered(host)) {
            Some(host) => Finding::broken(
                "steering-missing",
                format!("no ready relay runs on {host}, where edges dial cloudcore"),
                "If the hop relay names no fault there, change the chart's relay.tolerations or relay.nodeSelector.",
            ),
            None if hosts.is_empty() => Finding::unseen("no Node is known to run cloudcore"),
            None => Finding::ok(format!("a relay is ready on {}, beside cloudcore", Vec::from_iter(hosts).join(", "))),
        })
    }

    /// Whether a relay or KubeEdge's DNAT is on each node that dials kubelets.
    fn rules(&self, around: &Surroundings<'_>) -> Option<Finding> {
        let workloads = &self.workloads;
        let is_api_host =
            |node: &&_| addresses_of(node).any(|it| it.parse().is_ok_and(|ip| around.api_addresses.contains(&ip)));
        let (dialler, hosts): (_, Vec<_>) = match workloads.konnectivity_pods.is_empty() {
            true => (
                "the API server",
                workloads.cloud_nodes.iter().filter(is_api_host).map(ResourceExt::name_any).collect(),
            ),
            false => (
                "a Konnectivity agent",
                staying(&workloads.konnectivity_pods).filter_map(node_of).map(String::from).collect(),
            ),
        };
        if hosts.is_empty() || (workloads.cloudcore.is_none() && workloads.chart.is_none()) {
            return None;
        }
        let is_internal = workloads.cloudcore_settings().and_then(Result::ok).is_some_and(|it| it.has_internal_rules);
        let (writers, lack, fix): (&[Pod], _, _) = match (&workloads.chart, is_internal) {
            (Some(_), _) => {
                (&[], "no relay runs", "Change the chart's relay.tolerations or relay.nodeSelector.".into())
            }
            (None, true) => (
                &workloads.cloudcore_pods,
                "iptables-manager, in `internal` mode, writes no rule",
                format!(
                    "That mode covers only cloudcore's own host. The chart brings a relay to every host. {INSTALL}"
                ),
            ),
            (None, false) => (
                &workloads.iptables_manager_pods,
                "iptables-manager, in `external` mode, does not run",
                format!("Set iptablesManager.tolerations in cloudcore's chart, or use the chart's relay. {INSTALL}"),
            ),
        };
        let is_covered =
            |host: &str| staying(writers).chain(staying(&workloads.relay_pods)).any(|pod| node_of(pod) == Some(host));
        Some(match hosts.iter().find(|host| !is_covered(host)) {
            Some(host) => {
                Finding::broken("dnat-missing", format!("{lack} on {host}, where {dialler} dials kubelets"), fix)
                    .broken_only_if(around.cannot_connect)
            }
            None => Finding::ok(format!(
                "a relay or iptables-manager is on {}, where {dialler} dials kubelets",
                hosts.join(", ")
            )),
        })
    }

    fn describe(&self, what: &str) -> String {
        format!("See `kubectl -n {} describe {what}`, and the pods' logs.", self.workloads.namespace)
    }
}

/// Broken with no pod that runs, and a warning while only some are down.
fn pods_finding(
    pods: &[PodHealth],
    down: &'static str,
    restarts: &'static str,
    fix: impl Fn(&str) -> String,
) -> Finding {
    let none_runs = !pods.iter().any(|pod| pod.health.is_serving());
    let worst = pods.iter().max_by_key(|pod| (!pod.health.is_serving(), pod.health != Health::Running));
    match worst.map(|worst| (&worst.pod, &worst.health)) {
        None => Finding::broken(down, "there is no pod", fix("")),
        Some((pod, Health::Down(why) | Health::Unready(why))) => {
            Finding::broken(down, format!("{pod} {why}"), fix(why)).broken_only_if(none_runs)
        }
        Some((pod, Health::Recovered(why))) => Finding::warning(restarts, format!("{pod} {why}"), fix(why)),
        Some((_, Health::Running)) => {
            let nodes: Vec<_> = pods.iter().filter_map(|pod| pod.node.as_deref()).collect();
            Finding::ok(format!("running on {}", nodes.join(", ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn installed(cloud_stream: bool, before: Option<&str>) -> SetupFacts {
        let map = json!({
            "metadata": { "annotations": { BEFORE_ANNOTATION: before.unwrap_or_default() } },
            "data": { "cloudcore.yaml": format!("modules: {{cloudStream: {{enable: {cloud_stream}}}}}") },
        });
        let workloads = Workloads {
            chart: Some(from_value(json!({})).unwrap()),
            cloudcore: Some(from_value(json!({})).unwrap()),
            cloudcore_config: Some(from_value(map).unwrap()),
            ..Workloads::default()
        };
        SetupFacts { workloads, ..SetupFacts::default() }
    }

    fn on(node: &str, health: Health) -> PodHealth {
        PodHealth { pod: "pod".into(), node: Some(node.into()), health }
    }

    #[test]
    fn format_version_1_of_the_earlier_value_says_how_to_get_cloud_stream_back() {
        for (is_on, before, expected) in [
            (false, Some(r#"{"cloudStream":true,"version":1}"#), Some("cloudstream-left-off")),
            (true, Some(r#"{"cloudStream":true,"version":1}"#), None),
            (false, Some(r#"{"cloudStream":false,"version":1}"#), None),
            (false, None, None),
        ] {
            assert_eq!(installed(is_on, before).cloud_stream().unwrap().cause, expected, "{is_on} {before:?}");
        }
    }

    #[test]
    fn a_cloud_stream_that_answers_is_a_fault_whatever_its_settings_say() {
        let open = OpenCloudStream { address: "10.0.0.3:10004".parse().unwrap(), holds: vec!["edge-a".into()] };
        let finding = SetupFacts { open_cloud_streams: vec![open], ..installed(false, None) }.cloud_stream().unwrap();
        assert!(finding.is_broken() && finding.detail.contains("10.0.0.3:10004, holds the tunnel of edge-a"));
    }

    #[test]
    fn every_node_with_a_cloudcore_needs_a_ready_relay() {
        for (relay, is_broken) in [
            (on("hub", Health::Running), false),
            (on("hub", Health::Unready(String::new())), true),
            (on("other", Health::Running), true),
        ] {
            let facts = SetupFacts {
                cloudcores: vec![on("hub", Health::Running)],
                relays: vec![relay],
                ..installed(true, None)
            };
            assert_eq!(facts.steering().unwrap().is_broken(), is_broken);
        }
    }
}
