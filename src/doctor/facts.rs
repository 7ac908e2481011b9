//! Everything that `doctor` looks at. What it may not read is `None`.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use http::Request;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{self as core, ConfigMap, ServiceAccount};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::api_server::ApiServerProcess;
use super::attempt::Attempt;
use super::local::Rules;
use super::probe::Probe;
use super::setup::SetupFacts;
use super::symptom::Symptom;
use super::workloads::{GATEWAY, Workloads, address_of, addresses_of};
use super::{Doctor, rights};
use crate::config::EDGED_PORT;
use crate::kube::{CLOUDCORE, Cluster, call};
use crate::net::is_local_address;
use crate::nodes::{Holder, Node, RECORD_NAME, TunnelPorts, edge_node, parse_record};
use crate::pki::{MANAGED_BY, condition};
use crate::wire::Address;

/// Longer than the API server waits for a handshake.
const ATTEMPT: Duration = Duration::from_secs(12);
/// A certificate request of this age counts as stuck.
const PENDING_AFTER_SECONDS: i64 = 3;

pub(super) struct ClusterFacts {
    /// `Err` says why the workloads cannot be read.
    pub setup: Result<SetupFacts, String>,
    /// With the chart, its gateways take the record's place.
    pub record: Option<TunnelPorts>,
    pub api_addresses: Vec<IpAddr>,
    /// How far this host's clock is ahead of the API server's, in seconds.
    pub clock_ahead: Option<i64>,
    pub is_on_api_host: bool,
    pub api_server: Option<ApiServerProcess>,
    pub rules: Option<Rules>,
    pub gateway_user: String,
    pub missing_rights: Option<Vec<String>>,
    /// The name of one of our requests that has no certificate, and whether it is approved.
    pub pending_request: Option<(String, bool)>,
}

impl ClusterFacts {
    pub(super) async fn gather(doctor: &Doctor, edges: &[core::Node]) -> Self {
        let cluster = &doctor.cluster;
        let client = || cluster.client.clone();
        let record = call(Api::<ConfigMap>::namespaced(client(), &cluster.namespace).get_opt(RECORD_NAME)).await.ok();
        let record = record.map(|map| map.and_then(|map| parse_record(&map).ok()).unwrap_or_default());
        let setup = match Box::pin(Workloads::read(cluster)).await {
            Ok(workloads) => {
                Ok(Box::pin(SetupFacts::gather(cluster, workloads, &record.clone().unwrap_or_default(), edges)).await)
            }
            Err(error) => Err(error.to_string()),
        };
        let workloads = setup.as_ref().ok().map(|setup| &setup.workloads);
        let chart = workloads.filter(|workloads| workloads.chart.is_some());
        let record = match chart {
            Some(chart) => Some(chart.gateway_pods().filter_map(address_of).map(|ip| (ip, EDGED_PORT)).collect()),
            None => record,
        };
        let endpoints = call(Api::<EndpointSlice>::namespaced(client(), "default").get("kubernetes")).await;
        let api_addresses =
            endpoints.iter().flat_map(|slice| &slice.endpoints).flat_map(|endpoint| &endpoint.addresses);
        let api_addresses: Vec<IpAddr> = api_addresses.filter_map(|address| address.parse().ok()).collect();
        let is_on_api_host = api_addresses.iter().copied().any(is_local_address);
        let account = if chart.is_some() { GATEWAY } else { CLOUDCORE };
        let gateway_user = doctor.gateway_user.clone().unwrap_or_else(|| cluster.service_account(account));
        let accounts = Api::<ServiceAccount>::namespaced(client(), &cluster.namespace);
        let user_exists = doctor.gateway_user.is_some() || call(accounts.get(account)).await.is_ok();
        let settings = workloads.and_then(|workloads| workloads.settings()?.ok());
        let clock_ahead = clock_ahead(cluster).await;
        Self {
            api_server: ApiServerProcess::in_static_pod(cluster)
                .await
                .or_else(|| is_on_api_host.then(ApiServerProcess::on_this_host).flatten()),
            rules: if is_on_api_host { Rules::read().await } else { None },
            missing_rights: if user_exists {
                rights::missing(cluster, &gateway_user, settings.as_ref()).await.ok()
            } else {
                None
            },
            pending_request: pending_request(cluster, clock_ahead.unwrap_or(0)).await,
            clock_ahead,
            is_on_api_host,
            gateway_user,
            setup,
            record,
            api_addresses,
        }
    }

    pub(super) fn workloads(&self) -> Option<&Workloads> {
        self.setup.as_ref().ok().map(|setup| &setup.workloads)
    }

    pub(super) fn has_chart(&self) -> bool {
        self.workloads().is_some_and(|workloads| workloads.chart.is_some())
    }

    /// The value of one of the API server's flags: `None` if they cannot be seen.
    pub(super) fn flag(&self, name: &str) -> Option<&str> {
        Some(self.api_server.as_ref()?.flag(name))
    }

    /// Whether the API server or a cloud node has this address too.
    pub(super) fn is_cloud_host(&self, address: &Address) -> bool {
        let mut of_nodes = self.workloads().into_iter().flat_map(|it| &it.cloud_nodes).flat_map(addresses_of);
        address.ip().is_some_and(|ip| self.api_addresses.contains(&ip))
            || of_nodes.any(|text| text.parse().is_ok_and(|held: Address| held == *address))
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

async fn pending_request(cluster: &Cluster, clock_ahead: i64) -> Option<(String, bool)> {
    let ours = ListParams::default().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1)).limit(100);
    let cutoff = Timestamp::now().as_second() - clock_ahead - PENDING_AFTER_SECONDS;
    let request =
        call(Api::<Csr>::all(cluster.client.clone()).list(&ours)).await.ok()?.into_iter().find(|request| {
            request.status.as_ref().is_none_or(|status| status.certificate.is_none())
                && request.creation_timestamp().is_some_and(|created| created.0.as_second() <= cutoff)
        })?;
    Some((request.name_any(), condition(&request, "Approved").is_some()))
}

pub(super) struct NodeFacts {
    pub node: Node,
    pub is_ready: bool,
    /// How far the node's clock is ahead of this host's, going by its Lease.
    pub clock_ahead: Option<Duration>,
    /// The address that the API server is expected to dial.
    pub address: Option<Address>,
    /// The host of the proxy that the API server's environment gives it for that address.
    pub https_proxy: Option<String>,
    pub symptom: Symptom,
    /// What the API server answered.
    pub answer: String,
    /// Where the node's port leads, and what answers there when asked for this node by name.
    pub gateway: Option<(SocketAddr, Probe)>,
    /// What answers a dial like the API server's.
    pub as_dialled: Option<Probe>,
}

impl NodeFacts {
    /// `None` for a node that is no edge.
    pub(super) async fn gather(doctor: &Doctor, cluster: &ClusterFacts, object: &core::Node) -> Option<Self> {
        let node = edge_node(object)?;
        let (client, name) = (&doctor.cluster.client, node.name.as_str());
        let address = dialled_address(object, cluster);
        let gateway = gateway_of(&node, cluster, doctor.gateway_port);
        let by_name = async { Some((gateway?, Probe::of(gateway?, Some(&node.name)).await)) };
        let as_dialled = async {
            Some(match address.as_ref()? {
                Address::Ip(ip) if cluster.is_on_api_host => {
                    Probe::of(SocketAddr::new(*ip, node.kubelet_port?), None).await
                }
                // The relay would name the node, and only a relay may.
                Address::Ip(_) if cluster.has_chart() => Probe::of(gateway?, Some(&node.name)).await,
                Address::Ip(_) => Probe::of(gateway?, None).await,
                Address::Dns(name) => Probe::of(gateway?, Some(name)).await,
            })
        };
        let (Attempt { symptom, answer }, gateway, as_dialled) =
            tokio::join!(Attempt::make(&doctor.cluster, name, ATTEMPT), by_name, as_dialled);
        let https_proxy = address.as_ref().and_then(|address| proxy_to(address, &node, cluster));
        let dials_as_we_do =
            https_proxy.is_none() && cluster.api_server.as_ref().is_some_and(ApiServerProcess::shows_environment);
        // If a connection can be made, a timeout means that edged is silent and not that the network is at
        // fault.
        let symptom = symptom.unwrap_or(match &as_dialled {
            Some(Probe::Answered { .. }) if cluster.is_on_api_host && dials_as_we_do => Symptom::EdgedFailed,
            Some(Probe::Answered { .. }) if cluster.is_on_api_host => Symptom::Unknown,
            _ => Symptom::NoConnection,
        });
        let lease = call(Api::<Lease>::namespaced(client.clone(), "kube-node-lease").get(name)).await.ok();
        let renewed = lease.and_then(|lease| lease.spec?.renew_time).map(|time| SystemTime::from(time.0));
        let mut conditions = object.status.iter().flat_map(|status| status.conditions.iter().flatten());
        Some(Self {
            is_ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            clock_ahead: renewed.and_then(|renewed| renewed.duration_since(SystemTime::now()).ok()),
            https_proxy,
            node,
            address,
            symptom,
            answer,
            gateway,
            as_dialled,
        })
    }
}

fn proxy_to(address: &Address, node: &Node, cluster: &ClusterFacts) -> Option<String> {
    let port = node.kubelet_port?;
    let authority =
        address.ip().map_or_else(|| format!("{address}:{port}"), |ip| SocketAddr::new(ip, port).to_string());
    cluster.api_server.as_ref()?.proxy_to(&format!("https://{authority}").parse().ok()?)
}

fn dialled_address(node: &core::Node, cluster: &ClusterFacts) -> Option<Address> {
    let preference = match cluster.flag("--kubelet-preferred-address-types") {
        Some("") => "Hostname,InternalDNS,InternalIP,ExternalDNS,ExternalIP",
        Some(types) => types,
        // What kubeadm and k3s choose.
        None => "InternalIP,ExternalIP,Hostname",
    };
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    preference.split(',').find_map(|kind| addresses.iter().find(|address| address.type_ == kind))?.address.parse().ok()
}

/// Only addresses from this host's rules or the `tunnelport` record are dialled, because an edge can write the
/// annotation.
fn gateway_of(node: &Node, cluster: &ClusterFacts, gateway_port: u16) -> Option<SocketAddr> {
    let by_rule = cluster
        .rules
        .as_ref()
        .filter(|rules| !rules.has_relay && !cluster.has_chart())
        .and_then(|rules| rules.dnat_target(node.kubelet_port?));
    let holder = Holder::of(node).and_then(|holder| holder.address);
    let likeliest = cluster
        .record
        .iter()
        .flatten()
        .max_by_key(|(ip, port)| (Some(**port) == node.kubelet_port, Some(**ip) == holder, **port));
    by_rule.or(likeliest.map(|(ip, _)| SocketAddr::new(*ip, gateway_port)))
}
