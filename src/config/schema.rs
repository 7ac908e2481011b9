//! The keys of the settings file and their defaults. `docs/settings.md` explains each.
//!
//! # Adding a setting
//!
//! 1. Add a field to its section, or to `Limits` for a bound. A default other than the type's own needs `SmartDefault`.
//!    Read a switch, a number, a time or a list with a function from `units`, so that every way of typing it works. A
//!    field of `Log` is also a flag of the other commands.
//! 2. Put any rule between keys into `validate` in `src/config/mod.rs`.
//! 3. Use it. `src/app/parts.rs` hands each part its section, and `src/cli/serve.rs` starts the log.
//! 4. Add the key to `config/defaults.yaml`, `deploy/chart/values.schema.json` and `docs/settings.md`. A test fails if
//!    one of them lacks it. The chart needs no default.
//! 5. Add a test in `tests/gateway`, where `Fleet::with` starts a gateway with given settings.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};
use smart_default::SmartDefault;

use super::{AccessRule, Limits, Port, PortRange, units};
use crate::wire::NodeName;

pub(crate) const KUBELET_PORT: u16 = 10003;
pub(crate) const TUNNEL_PORT: u16 = 10004;
pub(crate) const ADMIN_PORT: u16 = 10005;
pub(crate) const RELAY_PORT: u16 = 10007;
pub(crate) const EDGED_PORT: u16 = 10350;
/// Where prometheus-operator scrapes, whatever the Node says.
pub(crate) const STANDARD_KUBELET_PORT: u16 = 10250;
pub(crate) const KUBEEDGE_NAMESPACE: &str = "kubeedge";
pub(crate) const KUBELET_SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

/// The gateway's settings.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    pub kubeconfig: Option<PathBuf>,
    pub nodes: Option<Vec<StaticNode>>,
    #[serde(deserialize_with = "section")]
    pub cluster: Cluster,
    #[serde(deserialize_with = "section")]
    pub issuer: Issuer,
    #[serde(deserialize_with = "section")]
    pub certificates: Certificates,
    #[serde(deserialize_with = "section")]
    pub clients: Clients,
    #[serde(deserialize_with = "section")]
    pub tunnel: Tunnel,
    #[serde(deserialize_with = "section")]
    pub edge: Edge,
    #[serde(deserialize_with = "section")]
    pub reach: Reach,
    #[serde(deserialize_with = "section")]
    pub access: Vec<AccessRule>,
    pub state_dir: Option<PathBuf>,
    pub spool_dir: Option<PathBuf>,
    pub(super) shared_address_ports: Option<PortRange>,
    #[serde(deserialize_with = "section")]
    pub listen: Listen,
    #[serde(deserialize_with = "section")]
    pub log: Log,
    #[serde(deserialize_with = "section")]
    pub audit: Audit,
    #[serde(deserialize_with = "section")]
    pub limits: Limits,
}

/// A section whose keys are all commented out is null in YAML.
fn section<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A node that the settings list, for use without a cluster.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StaticNode {
    pub name: NodeName,
    #[serde(default)]
    pub addresses: Vec<String>,
}

/// How to reach the cluster, and where KubeEdge is in it.
#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Cluster {
    #[default(KUBEEDGE_NAMESPACE.into())]
    pub namespace: String,
    pub cloudcore_namespace: Option<String>,
    pub kubelet_port: Option<Port>,
    pub advertise_address: Option<IpAddr>,
    pub gateway_service: Option<String>,
    pub access_config_map: Option<String>,
    #[serde(deserialize_with = "units::switch")]
    pub steered: bool,
    pub cloudcore_config_file: Option<PathBuf>,
}

/// Who signs serving certificates.
#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Issuer {
    #[serde(deserialize_with = "units::choice")]
    #[default(IssuerKind::Csr)]
    pub kind: IssuerKind,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    #[serde(deserialize_with = "units::optional_duration")]
    pub lifetime: Option<Duration>,
    #[default(KUBELET_SERVING_SIGNER.into())]
    pub signer_name: String,
    #[serde(deserialize_with = "units::choice")]
    #[default(Approve::Internal)]
    pub approve: Approve,
}

/// The ways of getting a certificate signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum IssuerKind {
    Csr,
    Ca,
}

/// Who approves the gateway's certificate signing requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Approve {
    Internal,
    External,
}

/// Which names may go into certificates, and where those are kept.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Certificates {
    #[serde(deserialize_with = "units::optional_switch")]
    pub(super) fleet: Option<bool>,
    #[serde(deserialize_with = "units::ranges")]
    pub address_ranges: Vec<IpNet>,
    /// How many Secrets hold them. With none, `stateDir` does.
    #[serde(deserialize_with = "units::count")]
    pub secrets: usize,
}

/// How callers are authenticated and authorized.
#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Clients {
    pub ca_file: Option<PathBuf>,
    pub allowed_subjects: Vec<String>,
    #[serde(deserialize_with = "units::switch")]
    #[default(true)]
    pub review_each_node: bool,
    #[serde(deserialize_with = "units::ranges")]
    pub address_ranges: Vec<IpNet>,
    #[serde(deserialize_with = "units::ranges")]
    pub relay_ranges: Vec<IpNet>,
}

/// The TLS of the port that edges dial.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Tunnel {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    #[serde(deserialize_with = "units::switch")]
    pub allow_shared_identity: bool,
    #[serde(deserialize_with = "units::switch")]
    pub self_signed: bool,
}

/// What the gateway assumes about edged, the kubelet inside edgecore.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Edge {
    pub port: Option<Port>,
    pub port_by_node: HashMap<NodeName, Port>,
    #[serde(deserialize_with = "units::switch")]
    pub enable_logs: bool,
    #[serde(deserialize_with = "units::switch")]
    pub enable_configz: bool,
}

impl Edge {
    /// Returns where edged listens on the node's own loopback.
    pub fn port_of(&self, node: &NodeName) -> u16 {
        self.port_by_node.get(node).copied().or(self.port).map_or(EDGED_PORT, Port::get)
    }

    /// Says whether edgecore may listen on this port of the node: edged's, a kubelet's usual two, or its API server's.
    pub fn is_own_port(&self, node: &NodeName, port: u16) -> bool {
        [self.port_of(node), EDGED_PORT, STANDARD_KUBELET_PORT, 10255, 10550].contains(&port)
    }
}

/// Which other ports of a node, and of its pods, may be reached.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Reach {
    #[serde(deserialize_with = "units::ports")]
    pub node_ports: Vec<u16>,
    #[serde(deserialize_with = "units::switch")]
    pub pods: bool,
}

/// The addresses that the gateway listens on.
#[derive(Clone, Copy, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    #[serde(deserialize_with = "units::public_address")]
    #[default((Ipv6Addr::UNSPECIFIED, KUBELET_PORT).into())]
    pub kubelet: SocketAddr,
    #[serde(deserialize_with = "units::public_address")]
    #[default((Ipv6Addr::UNSPECIFIED, TUNNEL_PORT).into())]
    pub tunnel: SocketAddr,
    #[serde(deserialize_with = "units::private_address")]
    #[default((Ipv4Addr::LOCALHOST, ADMIN_PORT).into())]
    pub admin: SocketAddr,
    #[serde(deserialize_with = "units::public_address")]
    #[default((Ipv6Addr::UNSPECIFIED, 10006).into())]
    pub health: SocketAddr,
}

/// The gateway's own log.
#[derive(Clone, Copy, Debug, Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Log {
    /// How log lines are written
    #[arg(long = "log-format", value_enum, ignore_case = true, default_value_t)]
    #[serde(deserialize_with = "units::choice")]
    pub format: LogFormat,
    /// The least severe lines that are written
    #[arg(long = "log-level", value_enum, ignore_case = true, default_value_t)]
    #[serde(deserialize_with = "units::choice")]
    pub level: LogLevel,
}

/// The form of a log line.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The least severe level that is logged.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum LogLevel {
    Error,
    #[value(alias = "warning")]
    Warn,
    #[default]
    Info,
    Debug,
}

/// The audit log.
#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "each is a switch in the file")]
pub struct Audit {
    #[serde(deserialize_with = "units::switch")]
    #[default(true)]
    pub enabled: bool,
    pub file: Option<PathBuf>,
    #[serde(deserialize_with = "units::switch")]
    pub exec_arguments: bool,
    #[serde(deserialize_with = "units::switch")]
    #[default(true)]
    pub starts: bool,
    #[serde(deserialize_with = "units::switch")]
    #[default(true)]
    pub summaries: bool,
}
