//! cloudcore's own settings file, `cloudcore.yaml`.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use crate::config::{KUBELET_PORT, TUNNEL_PORT};

/// The name of cloudcore's Deployment, its container and its ConfigMap.
pub(crate) const CLOUDCORE: &str = "cloudcore";
const CLOUDCORE_FILE: &str = "cloudcore.yaml";

/// The two ports of cloudStream, or of a gateway in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamPorts {
    /// Where the API server's requests arrive.
    pub kubelet: u16,
    /// Where edges' tunnels arrive.
    pub tunnel: u16,
}

impl Default for StreamPorts {
    fn default() -> Self {
        Self { kubelet: KUBELET_PORT, tunnel: TUNNEL_PORT }
    }
}

/// The few of cloudcore's settings that matter to edgegate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CloudcoreSettings {
    pub cloud_stream: bool,
    pub stream_ports: StreamPorts,
    /// Where edges hold their control link.
    pub hub_port: u16,
    /// Where edges fetch their certificates.
    pub https_port: u16,
    /// Whether cloudcore writes the DNAT rules itself, which it does on its own host only.
    pub has_internal_rules: bool,
    /// Whether an edge gets only what belongs to its own node.
    pub authorizes_edges: bool,
}

impl Default for CloudcoreSettings {
    fn default() -> Self {
        Self::from_tree(&Value::Null)
    }
}

impl CloudcoreSettings {
    /// Reads the settings from cloudcore's ConfigMap.
    pub(crate) fn of(map: &ConfigMap) -> anyhow::Result<Self> {
        let file = map.data.as_ref().and_then(|data| data.get(CLOUDCORE_FILE));
        Self::parse(file.with_context(|| format!("the ConfigMap {CLOUDCORE} has no {CLOUDCORE_FILE}"))?)
    }

    /// Reads the settings from the text of `cloudcore.yaml`.
    pub(crate) fn parse(yaml: &str) -> anyhow::Result<Self> {
        let options =
            serde_saphyr::options! { with_snippet: false, duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
        let file: Value = serde_saphyr::from_str_with_options(yaml, options)
            .map_err(|error| anyhow!("{CLOUDCORE_FILE} is not valid YAML: {error}"))?;
        Ok(Self::from_tree(&file))
    }

    /// What the file leaves out has cloudcore's default.
    fn from_tree(file: &Value) -> Self {
        // Go matches keys in any case.
        let module = |path: &str| {
            ["modules"].into_iter().chain(path.split('.')).try_fold(file, |tree, key| {
                tree.as_object()?.iter().find_map(|(name, value)| name.eq_ignore_ascii_case(key).then_some(value))
            })
        };
        let port = |path, default| module(path).and_then(|port| port.as_u64()?.try_into().ok()).unwrap_or(default);
        Self {
            cloud_stream: module("cloudStream.enable") == Some(&Value::Bool(true)),
            stream_ports: StreamPorts {
                kubelet: port("cloudStream.streamPort", KUBELET_PORT),
                tunnel: port("cloudStream.tunnelPort", TUNNEL_PORT),
            },
            hub_port: port("cloudHub.websocket.port", 10000),
            https_port: port("cloudHub.https.port", 10002),
            has_internal_rules: module("iptablesManager.enable") != Some(&Value::Bool(false))
                && module("iptablesManager.mode").is_none_or(|mode| mode == "internal"),
            // In debug mode, which is the default, it only logs what it would deny.
            authorizes_edges: module("cloudHub.authorization.enable") == Some(&Value::Bool(true))
                && module("cloudHub.authorization.debug") == Some(&Value::Bool(false)),
        }
    }

    /// Returns the ports that cloudcore binds at its next start, each with its module. It exits if one is taken.
    pub(crate) fn ports(&self) -> BTreeMap<u16, &'static str> {
        let stream = [self.stream_ports.kubelet, self.stream_ports.tunnel].into_iter().filter(|_| self.cloud_stream);
        let hub = [self.hub_port, self.https_port].map(|port| (port, "cloudHub"));
        stream.map(|port| (port, "cloudStream")).chain(hub).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cloud_streams_switch_is_read_however_the_file_is_written() {
        for template in [
            "modules:\n  router:\n    enable: true\n  cloudStream:\n    # true: on\n    enable: @ # note\n    tunnelPort: 10014\n",
            "modules:\r\n  cloudstream:\r\n    Enable: @\r\n  router: {enable: false}\r\n",
            r#"{"modules": {"cloudHub": {"enable": true, "dnsNames": [null]}, "cloudStream": {"enable": @}}}"#,
            "modules:\n  cloudStream: {enable: false}\n  cloudStream: {enable: @}\n",
        ] {
            let file = |word: &str| template.replace('@', word);
            for on in ["true", "True", "yes"] {
                assert!(CloudcoreSettings::parse(&file(on)).unwrap().cloud_stream, "{}", file(on));
            }
            assert!(!CloudcoreSettings::parse(&file("false")).unwrap().cloud_stream);
        }
    }

    #[test]
    fn cloud_streams_ports_are_cloudcores_only_while_it_is_on() {
        let ports = |yaml| CloudcoreSettings::parse(yaml).unwrap().ports().into_keys().collect::<Vec<_>>();
        assert_eq!(ports("modules: {cloudStream: {enable: true, tunnelPort: 20004}}"), [10000, 10002, 10003, 20004]);
        assert_eq!(ports("modules: {cloudStream: {streamPort: 10003}}"), [10000, 10002]);
    }
}
