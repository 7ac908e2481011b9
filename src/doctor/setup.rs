//! Findings about the workloads, which hold for every node.

use std::net::IpAddr;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::ResourceExt;

use super::pod_health::{Health, PodHealth, unready_reason};
use super::report::{Finding, Hop};
use super::workloads::{GATEWAY, Workloads, address_of, addresses_of, get, is_running, node_of, staying, template};
use crate::config::{Config, EDGED_PORT};
use crate::kube::{CLOUDCORE, Cluster};
use crate::nodes::TunnelPorts;
use crate::wire::pem::certificates;

/// The chart's copy of KubeEdge's CA certificate.
pub(crate) const CA_COPY: (&str, &str) = ("edgegate-kubeedge-ca", "ca.crt");
pub(super) const INSTALL: &str =
    "Install the chart, as the README shows: helm install edgegate deploy/chart -n kubeedge …";
pub(super) const UPGRADE: &str = "helm upgrade edgegate deploy/chart -n kubeedge --reuse-values";

#[derive(Default)]
pub(super) struct SetupFacts {
    pub workloads: Workloads,
    pub cloudcores: Vec<PodHealth>,
    pub gateways: Vec<PodHealth>,
    pub relays: Vec<PodHealth>,
    /// A gateway's pod, and what its `/readyz` says.
    pub unready: Option<(String, String)>,
    /// Whether the chart's copy of KubeEdge's CA differs from the Secret.
    pub is_ca_stale: Option<bool>,
}

/// What the rest of the examination found.
pub(super) struct Surroundings<'a> {
    pub record: Option<&'a TunnelPorts>,
    pub api_addresses: &'a [IpAddr],
    pub cannot_connect: bool,
    /// A relay that is no pod can be seen only on this host.
    pub has_local_relay: bool,
}

impl SetupFacts {
    pub(super) async fn gather(cluster: &Cluster, workloads: Workloads) -> Self {
        let health = async |pods: Vec<&Pod>, container| {
            join_all(pods.into_iter().map(|pod| PodHealth::gather(cluster, pod, container))).await
        };
        let port = config(&workloads).unwrap_or_default().listen.health.port();
        let asked = workloads.gateway_pods().filter(|pod| is_running(pod, GATEWAY));
        let unready =
            join_all(asked.map(async |pod| Some((pod.name_any(), unready_reason(cluster, pod, port).await?))));
        Self {
            cloudcores: health(staying(&workloads.cloudcore_pods).collect(), CLOUDCORE).await,
            gateways: health(workloads.gateway_pods().collect(), GATEWAY).await,
            relays: health(staying(&workloads.relay_pods).collect(), "relay").await,
            unready: unready.await.into_iter().flatten().next(),
            is_ca_stale: is_ca_stale(cluster).await,
            workloads,
        }
    }

    pub(super) fn findings(&self, around: &Surroundings<'_>) -> Vec<Hop> {
        let findings = [
            ("kubernetes", Some(self.kubernetes())),
            ("cloudstream", self.cloud_stream()),
            ("cloudcore", self.cloudcore()),
            ("settings", self.settings()),
            ("tunnelport", self.record(around)),
            ("gateway-pods", self.gateway()),
            ("tunnel-ca", self.tunnel_ca()),
            ("relay", self.relay(around)),
            ("rules", self.rules(around)),
        ];
        findings.into_iter().filter_map(|(hop, finding)| Some(Hop { hop, finding: finding? })).collect()
    }

    fn kubernetes(&self) -> Finding {
        match self.workloads.too_old() {
            Some(detail) => Finding::broken("old-kubernetes", detail, "Upgrade Kubernetes.")
                .broken_only_if(config(&self.workloads).is_ok_and(|config| config.issuer.ca_files().is_none())),
            None => Finding::ok(&self.workloads.kubernetes),
        }
    }

    fn cloud_stream(&self) -> Option<Finding> {
        let workloads = &self.workloads;
        let lasting = "So that it stays off, give cloudcore's Helm release cloudCore.modules.cloudStream.enable=false; \
                       Helm 4 needs --force-conflicts for that.";
        let (detail, fix) = match workloads.cloudcore_settings()? {
            Ok(settings) if !settings.cloud_stream => return Some(Finding::ok("off in cloudcore's ConfigMap")),
            Err(error) => (format!("{error:#}"), "Correct cloudcore's ConfigMap.".to_owned()),
            Ok(_) if !workloads.has_gateway() => ("on in cloudcore's ConfigMap".into(), INSTALL.into()),
            Ok(_) => (
                "on in cloudcore's ConfigMap, so the gateway must leave its ports free".into(),
                match workloads.chart {
                    Some(_) => format!("Run `{UPGRADE}`, which turns it off. {lasting}"),
                    None => format!("Run `deploy/install IMAGE` again, which turns it off. {lasting}"),
                },
            ),
        };
        Some(Finding::broken("cloudstream-on", detail, fix).broken_only_if(workloads.has_gateway()))
    }

    fn cloudcore(&self) -> Option<Finding> {
        self.workloads.cloudcore.as_ref()?;
        let fix = |why: &str| match why {
            _ if why.contains("address already in use") => {
                "Another program holds one of its ports. Turn cloudStream off in its ConfigMap, or stop that program."
                    .into()
            }
            _ if why.contains("free ports") => "A new pod waits for the old one's ports. Give the Deployment the \
                                                strategy maxSurge 0 and maxUnavailable 1."
                .into(),
            _ => self.describe("deployment/cloudcore"),
        };
        Some(pods_finding(&self.cloudcores, "cloudcore-down", "cloudcore-restarts", fix))
    }

    fn settings(&self) -> Option<Finding> {
        self.workloads.settings()?;
        let fix = match self.workloads.chart {
            Some(_) => "Correct the chart's value `settings`, and run `helm upgrade`.",
            None => "Correct the ConfigMap edgegate. The sidecar reads it again by itself.",
        };
        Some(match config(&self.workloads) {
            Ok(_) => Finding::ok("the gateway's settings are valid"),
            Err(error) => Finding::broken("bad-settings", format!("{error:#}"), fix),
        })
    }

    /// Only a sidecar takes its port from the record.
    fn record(&self, around: &Surroundings<'_>) -> Option<Finding> {
        let workloads = &self.workloads;
        let uses_record = workloads.chart.is_none() && config(workloads).ok()?.cluster.kubelet_port.is_none();
        let record = around.record.filter(|_| uses_record && workloads.sidecar().is_some())?;
        let mut addresses = workloads.gateway_pods().filter(|pod| is_running(pod, CLOUDCORE)).filter_map(address_of);
        let highest = record.values().copied().max().unwrap_or(EDGED_PORT);
        Some(match addresses.find(|address| !record.contains_key(address)) {
            Some(address) => Finding::broken(
                "no-port",
                format!("the record has no entry for {address}, so no kubelet port leads to the gateway there"),
                "Restart cloudcore, which writes the entry again. The chart does not depend on this record.",
            ),
            None if usize::from(highest.saturating_sub(EDGED_PORT)) > record.len() => Finding::warning(
                "port-moves",
                format!(
                    "the kubelet port has risen to {highest}, and requests fail for some seconds each time it does"
                ),
                format!("With the chart the port stays {EDGED_PORT}. {INSTALL}"),
            ),
            None => Finding::ok("every gateway has an entry"),
        })
    }

    fn gateway(&self) -> Option<Finding> {
        let workloads = Some(&self.workloads).filter(|workloads| workloads.has_gateway())?;
        let owner = if workloads.chart.is_some() { "deployment/edgegate" } else { "deployment/cloudcore" };
        let pods = pods_finding(&self.gateways, "gateway-down", "gateway-restarts", |_| self.describe(owner));
        let is_on_host =
            workloads.chart.as_ref().and_then(template).is_some_and(|spec| spec.host_network == Some(true));
        let mut hosts = self.cloudcores.iter().filter_map(|cloudcore| cloudcore.node.as_ref());
        let bare = hosts.find(|host| is_on_host && !self.gateways.iter().any(|it| it.node.as_ref() == Some(host)));
        let is_careless = workloads
            .sidecar()
            .is_some_and(|sidecar| !sidecar.env.iter().flatten().any(|variable| variable.name == "EDGEGATE_SIDECAR"));
        Some(match (&self.unready, bare) {
            _ if workloads.chart.is_some() && workloads.sidecar().is_some() => Finding::broken(
                "two-gateways",
                "cloudcore has the sidecar although the chart is installed",
                format!("Run `{UPGRADE}`, which removes it, and stop using the post-renderer."),
            ),
            _ if pods.is_broken() => pods,
            (Some((pod, reason)), _) => {
                let (detail, fix) = reason.split_once(". ").unwrap_or((reason, "The gateway's log says more"));
                Finding::broken("gateway-not-ready", format!("{pod} is not ready: {detail}"), format!("{fix}."))
            }
            (None, Some(host)) => Finding::broken(
                "gateway-misplaced",
                format!("cloudcore runs on {host}, where edges dial, and no gateway does"),
                "Give the chart as many replicas as cloudcore has. If cloudcore has moved, run \
                 `kubectl -n kubeedge rollout restart deployment/edgegate`.",
            ),
            (None, None) if is_careless => Finding::warning(
                "old-sidecar",
                "the sidecar can loop cloudcore's pod on bad settings, and delays each of its restarts",
                "Run this release's `deploy/install IMAGE`.",
            ),
            (None, None) => pods,
        })
    }

    fn tunnel_ca(&self) -> Option<Finding> {
        Some(match self.workloads.chart.as_ref().and(self.is_ca_stale)? {
            true => Finding::broken("stale-tunnel-ca", "KubeEdge's CA has changed since the chart copied it", UPGRADE),
            false => Finding::ok("the chart's copy of KubeEdge's CA is current"),
        })
    }

    fn relay(&self, around: &Surroundings<'_>) -> Option<Finding> {
        let workloads = &self.workloads;
        if self.relays.is_empty() && workloads.chart.is_none() {
            let may_have_gateway = workloads.has_gateway() || workloads.cloudcore.is_none();
            return (may_have_gateway && !around.has_local_relay).then(|| {
                Finding::warning(
                    "no-relay",
                    "no relay is in sight, so a user who may create nodes/proxy on one edge node can port-forward to a pod on any other",
                    "Run the relay, which the chart and deploy/relay.yaml bring, or give that right only to administrators.",
                )
            });
        }
        // Without cloudcore's Deployment, the gateway may be a service on a host.
        let is_alone = self.gateways.is_empty() && (workloads.cloudcore.is_some() || workloads.chart.is_some());
        let fix = |_: &str| self.describe("pods -l 'app.kubernetes.io/name in (edgegate, edgegate-relay)'");
        Some(match is_alone && !self.relays.is_empty() {
            true => Finding::broken(
                "relay-without-gateway",
                "the relay captures connections to edge nodes, and there is no gateway's pod to send them to",
                "Start the gateway, or delete the relay's DaemonSet: cloudStream cannot read what a relay sends.",
            ),
            false => {
                pods_finding(&self.relays, "relay-down", "relay-restarts", fix).broken_only_if(around.cannot_connect)
            }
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

pub(super) fn config(workloads: &Workloads) -> anyhow::Result<Config> {
    workloads.settings().map_or_else(|| Ok(Config::default()), |file| Config::parse(file.as_bytes()))
}

/// Broken with no pod that runs, and a warning while only some are down.
fn pods_finding(
    pods: &[PodHealth],
    down: &'static str,
    restarts: &'static str,
    fix: impl Fn(&str) -> String,
) -> Finding {
    let none_runs = pods.iter().all(|pod| matches!(pod.health, Health::Down(_)));
    let worst = pods.iter().max_by_key(|pod| (matches!(pod.health, Health::Down(_)), pod.health != Health::Running));
    match worst.map(|worst| (&worst.pod, &worst.health)) {
        None => Finding::broken(down, "there is no pod", fix("")),
        Some((pod, Health::Down(why))) => {
            Finding::broken(down, format!("{pod} {why}"), fix(why)).broken_only_if(none_runs)
        }
        Some((pod, Health::Recovered(why))) => Finding::warning(restarts, format!("{pod} {why}"), fix(why)),
        Some((_, Health::Running)) => {
            let nodes: Vec<_> = pods.iter().filter_map(|pod| pod.node.as_deref()).collect();
            Finding::ok(format!("running on {}", nodes.join(", ")))
        }
    }
}

/// KubeEdge's CA certificate, as DER.
pub(crate) async fn kubeedge_ca(cluster: &Cluster) -> Result<Option<Vec<u8>>, crate::kube::ApiError> {
    Ok(get::<Secret>(cluster, "casecret").await?.and_then(|secret| Some(secret.data?.remove("cadata")?.0)))
}

async fn is_ca_stale(cluster: &Cluster) -> Option<bool> {
    let copy = get::<ConfigMap>(cluster, CA_COPY.0).await.ok()??.data?.remove(CA_COPY.1)?;
    let current = kubeedge_ca(cluster).await.ok()??;
    Some(!certificates(copy.as_bytes()).is_ok_and(|copied| copied.iter().any(|der| **der == *current)))
}
