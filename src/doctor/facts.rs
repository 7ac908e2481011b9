//! What `doctor` finds out about the cluster. What it may not read is `None`.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use futures::future::join_all;
use http::Request;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::core::v1::{self as core, ConfigMap, Pod, ServiceAccount};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use smart_default::SmartDefault;

use super::api_server::ApiServerProcess;
use super::cloud_stream::OpenCloudStream;
use super::gateways::{GatewayReports, Whereabouts};
use super::local::Rules;
use super::pod_health::{Health, PodHealth, signing, unready_reason};
use super::workloads::Workloads;
use super::{Doctor, THOROUGH_NODES, rights};
use crate::config::Config;
use crate::kube::{CLOUDCORE, Cluster, MANAGED_BY, StreamPorts, addresses_of, call, condition, list_each, pod_ips};
use crate::local::is_local_address;
use crate::status::{GATEWAY, NodeStatus, Signing, is_running, may};
use crate::telemetry::printable;
use crate::watches::{RECORD_NAME, TunnelPorts, parse_record};
use crate::wire::diagnosis::{Diagnosis, TWO_MACHINES};
use crate::wire::{Address, NodeName};

/// A certificate request of this age counts as stuck.
const PENDING_AFTER_SECONDS: i64 = 3;
/// A gateway repeats the Event about a fault that lasts.
const EVENT_REPEATS_WITHIN_SECONDS: i64 = 7 * 60;

/// What holds for the whole cluster.
#[derive(SmartDefault)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(super) struct ClusterFacts {
    /// Why the workloads cannot be read. They are then empty.
    pub unreadable: Option<String>,
    pub workloads: Workloads,
    /// The edge nodes that are examined.
    pub edges: Vec<core::Node>,
    /// The gateway's settings, or the defaults where those cannot be seen.
    pub settings: Config,
    /// The addresses in KubeEdge's `tunnelport` record and those of cloudcore's pods.
    pub cloudcore_addresses: BTreeSet<IpAddr>,
    pub open_cloud_streams: Vec<OpenCloudStream>,
    pub cloudcores: Vec<PodHealth>,
    pub gateways: Vec<PodHealth>,
    pub relays: Vec<PodHealth>,
    pub approvers: Vec<PodHealth>,
    pub takeovers: Vec<PodHealth>,
    /// The error says why the gateways cannot be asked.
    #[default(Err(String::new()))]
    pub reports: Result<GatewayReports, String>,
    /// Whether it is certain that the API server will try no node for this user.
    pub may_try_none: bool,
    /// What each gateway says of its certificates.
    pub signing: Vec<Signing>,
    /// A gateway's pod, and what its `/readyz` says.
    pub unready: Option<(String, Diagnosis)>,
    /// KubeEdge's `tunnelport` record, if it can be known whether the chart has taken its place.
    pub record: Option<TunnelPorts>,
    pub api_addresses: BTreeSet<IpAddr>,
    /// How far this host's clock is ahead of the API server's, in seconds.
    pub clock_ahead: Option<i64>,
    pub is_on_api_host: bool,
    pub api_server: Option<ApiServerProcess>,
    pub rules: Option<Rules>,
    pub gateway_user: String,
    pub missing_rights: Option<Vec<String>>,
    pub pending_request: Option<PendingRequest>,
    /// Whether the API server gets no connection to one of the nodes.
    pub cannot_connect: bool,
    /// Whoever names a node wants to reach it, so its being offline is then a fault.
    pub is_about_one_node: bool,
    /// What a gateway has lately said about a second machine, by the node that it claims.
    pub second_machines: HashMap<String, String>,
}

/// One of our CertificateSigningRequests that has no certificate, by name.
pub(super) enum PendingRequest {
    Unapproved(String),
    Unsigned(String),
}

impl ClusterFacts {
    pub(super) async fn gather(doctor: &Doctor, edges: Vec<core::Node>, only: Option<&NodeName>) -> Self {
        let cluster = &doctor.cluster;
        let mut facts = match Box::pin(Workloads::read(cluster)).await {
            Ok(workloads) => Self { workloads, edges, ..Self::default() },
            Err(error) => Self { unreadable: Some(error.for_a_person().to_string()), edges, ..Self::default() },
        };
        facts.is_about_one_node = only.is_some();
        let settings = facts.workloads.settings().and_then(Result::ok);
        let account = if facts.has_chart() { GATEWAY } else { CLOUDCORE };
        facts.gateway_user = doctor.gateway_user.clone().unwrap_or_else(|| cluster.service_account(account));
        // The rights that the chart's gateway needs follow from its settings.
        let knows_needs = settings.is_some() || !facts.has_chart();
        if knows_needs
            && (doctor.gateway_user.is_some() || call(cluster.own::<ServiceAccount>().get(account)).await.is_ok())
        {
            facts.missing_rights = rights::missing(cluster, &facts.gateway_user, settings.as_ref()).await.ok();
        }
        facts.settings = settings.unwrap_or_default();
        facts.clock_ahead = clock_ahead(cluster).await;
        facts.pending_request = pending_request(cluster, facts.clock_ahead.unwrap_or(0)).await;
        facts.second_machines = second_machines(cluster, facts.clock_ahead.unwrap_or(0)).await;
        Box::pin(facts.look_at_pods(cluster)).await;
        Box::pin(facts.look_at_cloudcores(cluster)).await;
        Box::pin(facts.look_at_api_server(cluster)).await;
        Box::pin(facts.look_at_gateways(cluster, only)).await;
        facts
    }

    async fn look_at_gateways(&mut self, cluster: &Cluster, only: Option<&NodeName>) {
        let is_on_a_host = !self.has_chart() && self.unreadable.is_none();
        let gateways = if is_on_a_host { Whereabouts::OnAHost } else { Whereabouts::InPods(cluster) };
        self.reports = GatewayReports::gather(gateways, only).await;
        if let (Ok(GatewayReports { certificates, .. }), []) = (&self.reports, &self.signing[..]) {
            self.signing.push(Signing { waiting: certificates.waiting, store_fault: certificates.store_fault.clone() });
        }
        self.may_try_none = !may(cluster, "get", "nodes/proxy", None, only.map(NodeName::as_str)).await
            && !may(cluster, "get", "pods/log", None, None).await;
    }

    /// Returns what the gateways say of a node.
    pub(super) fn report_on(&self, node: &NodeName) -> Option<&NodeStatus> {
        self.reports.as_ref().ok()?.nodes.get(node)
    }

    async fn look_at_pods(&mut self, cluster: &Cluster) {
        let health =
            |pods, container| join_all(<[Pod]>::iter(pods).map(move |pod| PodHealth::gather(cluster, pod, container)));
        self.cloudcores = health(&self.workloads.cloudcore_pods, CLOUDCORE).await;
        self.gateways = health(&self.workloads.gateway_pods, GATEWAY).await;
        self.relays = health(&self.workloads.relay_pods, "relay").await;
        self.approvers = health(&self.workloads.approver_pods, "approver").await;
        self.takeovers = health(&self.workloads.takeover_pods, "takeover").await;
        if self.workloads.standing_by().is_some() {
            // A relay is not ready until the takeover, which has a hop of its own.
            let waiting = self.relays.iter_mut().filter(|pod| matches!(pod.health, Health::Unready(_)));
            waiting.for_each(|pod| pod.health = Health::Running);
        }
        let port = self.settings.listen.health.port();
        let running = self.workloads.gateway_pods.iter().filter(|pod| is_running(pod, GATEWAY));
        self.signing =
            join_all(running.clone().map(|pod| signing(cluster, pod, port))).await.into_iter().flatten().collect();
        let reasons = running.map(async |pod| Some((pod.name_any(), unready_reason(cluster, pod, port).await?)));
        self.unready = join_all(reasons).await.into_iter().flatten().next();
    }

    async fn look_at_cloudcores(&mut self, cluster: &Cluster) {
        let record = call(cluster.own::<ConfigMap>().get_opt(RECORD_NAME)).await.ok();
        let record = record.filter(|_| self.unreadable.is_none());
        self.record = record.map(|map| map.and_then(|map| parse_record(&map).ok()).unwrap_or_default());
        self.cloudcore_addresses = self.workloads.cloudcore_pods.iter().filter_map(|pod| pod_ips(pod).next()).collect();
        self.cloudcore_addresses.extend(self.record.iter().flat_map(TunnelPorts::keys));
        if !self.has_chart() {
            return;
        }
        let listen = &self.settings.listen;
        let ports = match self.workloads.cloudcore_settings() {
            Some(Ok(cloudcore)) => cloudcore.stream_ports,
            _ => StreamPorts { kubelet: listen.kubelet.port(), tunnel: listen.tunnel.port() },
        };
        let names: Vec<_> = self.edges.iter().take(THOROUGH_NODES).map(ResourceExt::name_any).collect();
        let open = join_all(self.cloudcore_addresses.iter().map(|ip| OpenCloudStream::find(*ip, ports, &names))).await;
        self.open_cloud_streams = open.into_iter().flatten().collect();
    }

    async fn look_at_api_server(&mut self, cluster: &Cluster) {
        let slice = call(Api::<EndpointSlice>::namespaced(cluster.client.clone(), "default").get("kubernetes")).await;
        let addresses = slice.iter().flat_map(|slice| &slice.endpoints).flat_map(|endpoint| &endpoint.addresses);
        self.api_addresses = addresses.filter_map(|address| address.parse().ok()).collect();
        self.is_on_api_host = self.api_addresses.iter().copied().any(is_local_address);
        self.api_server = ApiServerProcess::in_static_pod(cluster).await;
        if self.is_on_api_host {
            self.api_server = self.api_server.take().or_else(ApiServerProcess::on_this_host);
            self.rules = Rules::read().await;
        }
    }

    pub(super) fn has_chart(&self) -> bool {
        self.workloads.chart.is_some()
    }

    pub(super) fn sees_api_servers_environment(&self) -> bool {
        self.api_server.as_ref().is_some_and(|process| process.environment.is_some())
    }

    /// The value of one of the API server's flags: `None` if they cannot be seen.
    pub(super) fn flag(&self, name: &str) -> Option<&str> {
        Some(self.api_server.as_ref()?.flag(name))
    }

    /// Whether the API server or a cloud node has this address too.
    pub(super) fn is_cloud_host(&self, address: &Address) -> bool {
        let mut of_nodes = self.workloads.cloud_nodes.iter().flat_map(addresses_of);
        address.ip().is_some_and(|ip| self.api_addresses.contains(&ip))
            || of_nodes.any(|it| it.address.parse().is_ok_and(|held: Address| held == *address))
    }
}

async fn clock_ahead(cluster: &Cluster) -> Option<i64> {
    let response =
        call(cluster.client.send(Request::get("/version").body(kube::client::Body::empty()).ok()?)).await.ok()?;
    let theirs = k8s_openapi::jiff::fmt::rfc2822::DateTimeParser::new()
        .parse_timestamp(response.headers().get("date")?.as_bytes())
        .ok()?;
    Some(Timestamp::now().as_second() - theirs.as_second())
}

async fn second_machines(cluster: &Cluster, clock_ahead: i64) -> HashMap<String, String> {
    let cutoff = Timestamp::now().as_second() - clock_ahead - EVENT_REPEATS_WITHIN_SECONDS;
    let events = Api::<core::Event>::namespaced(cluster.client.clone(), "default");
    let mut said = HashMap::new();
    let note = |event: core::Event| {
        if event.creation_timestamp().is_some_and(|time| time.0.as_second() > cutoff) {
            said.extend(event.involved_object.name.zip(event.message.as_deref().map(printable)));
        }
    };
    list_each(&events, ListParams::default().fields(&format!("reason={TWO_MACHINES}")), note).await.ok();
    said
}

async fn pending_request(cluster: &Cluster, clock_ahead: i64) -> Option<PendingRequest> {
    let ours = ListParams::default().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1)).limit(100);
    let cutoff = Timestamp::now().as_second() - clock_ahead - PENDING_AFTER_SECONDS;
    let request = call(cluster.all::<Csr>().list(&ours)).await.ok()?.into_iter().find(|request| {
        request.status.as_ref().is_none_or(|status| status.certificate.is_none())
            && request.creation_timestamp().is_some_and(|created| created.0.as_second() <= cutoff)
    })?;
    Some(match condition(&request, "Approved") {
        Some(_) => PendingRequest::Unsigned(request.name_any()),
        None => PendingRequest::Unapproved(request.name_any()),
    })
}
