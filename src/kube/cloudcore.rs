//! cloudcore's own settings file, `cloudcore.yaml`: what it says, and the one change made to it.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use crate::config::{KUBELET_PORT, TUNNEL_PORT};

/// The name of cloudcore's Deployment, its container and its ConfigMap.
pub(crate) const CLOUDCORE: &str = "cloudcore";
pub(crate) const CLOUDCORE_FILE: &str = "cloudcore.yaml";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CloudcoreSettings {
    pub cloud_stream: bool,
    pub stream_port: u16,
    pub tunnel_port: u16,
    /// Where edges hold their control link.
    pub hub_port: u16,
    /// Where edges fetch their certificates.
    pub https_port: u16,
    pub advertised: Vec<String>,
    /// Whether cloudcore writes the DNAT rules itself, which it does on its own host only.
    pub has_internal_rules: bool,
}

impl CloudcoreSettings {
    pub(crate) fn of(map: &ConfigMap) -> anyhow::Result<Self> {
        Self::parse(cloudcore_file(map)?)
    }

    /// What the file leaves out has cloudcore's default.
    pub(crate) fn parse(yaml: &str) -> anyhow::Result<Self> {
        let options =
            serde_saphyr::options! { with_snippet: false, duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
        let file: Value = serde_saphyr::from_str_with_options(yaml, options)
            .map_err(|error| anyhow!("{CLOUDCORE_FILE} is not valid YAML: {error}"))?;
        // Go matches keys in any case.
        let module = |path: &str| {
            ["modules"].into_iter().chain(path.split('.')).try_fold(&file, |tree, key| {
                tree.as_object()?.iter().find_map(|(name, value)| name.eq_ignore_ascii_case(key).then_some(value))
            })
        };
        let port = |path, default| module(path).and_then(|port| port.as_u64()?.try_into().ok()).unwrap_or(default);
        let advertised = module("cloudHub.advertiseAddress").and_then(Value::as_array).into_iter().flatten();
        Ok(Self {
            cloud_stream: module("cloudStream.enable") == Some(&Value::Bool(true)),
            stream_port: port("cloudStream.streamPort", KUBELET_PORT),
            tunnel_port: port("cloudStream.tunnelPort", TUNNEL_PORT),
            hub_port: port("cloudHub.websocket.port", 10000),
            https_port: port("cloudHub.https.port", 10002),
            advertised: advertised.filter_map(Value::as_str).map(String::from).collect(),
            has_internal_rules: module("iptablesManager.enable") != Some(&Value::Bool(false))
                && module("iptablesManager.mode").is_none_or(|mode| mode == "internal"),
        })
    }

    /// The ports that cloudcore binds at its next start, each with its module. It exits if one is taken.
    pub(crate) fn ports(&self) -> BTreeMap<u16, &'static str> {
        let stream = [self.stream_port, self.tunnel_port].into_iter().filter(|_| self.cloud_stream);
        let hub = [self.hub_port, self.https_port].map(|port| (port, "cloudHub"));
        stream.map(|port| (port, "cloudStream")).chain(hub).collect()
    }
}

pub(crate) fn cloudcore_file(map: &ConfigMap) -> anyhow::Result<&str> {
    let file = map.data.as_ref().and_then(|data| data.get(CLOUDCORE_FILE));
    Ok(file.with_context(|| format!("the ConfigMap {CLOUDCORE} has no {CLOUDCORE_FILE}"))?)
}

/// Changes one word, so that comments and layout stay. The parser decides which word is the right one.
pub(crate) fn with_cloud_stream(yaml: &str, enable: bool) -> anyhow::Result<String> {
    let wanted = CloudcoreSettings { cloud_stream: enable, ..CloudcoreSettings::parse(yaml)? };
    let lower = yaml.to_ascii_lowercase();
    let edits = (["true", "yes", "on", "false", "no", "off"].into_iter())
        .flat_map(|word| lower.match_indices(word))
        .filter_map(|(at, word)| Some(format!("{}{enable}{}", yaml.get(..at)?, yaml.get(at + word.len()..)?)));
    std::iter::once(yaml.to_owned())
        .chain(edits)
        .find(|edited| CloudcoreSettings::parse(edited).is_ok_and(|settings| settings == wanted))
        .with_context(|| {
            format!("{CLOUDCORE_FILE} has no modules.cloudStream.enable to change; set it to {enable} by hand")
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cloud_streams_switch_changes_however_the_file_is_written() {
        for template in [
            "modules:\n  router:\n    enable: true\n  cloudStream:\n    # true: on\n    enable: @ # note\n    tunnelPort: 10014\n",
            "modules:\r\n  cloudstream:\r\n    Enable: @\r\n  router: {enable: false}\r\n",
            r#"{"modules": {"cloudHub": {"enable": true, "dnsNames": [null]}, "cloudStream": {"enable": @}}}"#,
            "modules:\n  cloudStream: {enable: false}\n  cloudStream: {enable: @}\n",
        ] {
            let file = |word: &str| template.replace('@', word);
            for on in ["true", "True", "yes"] {
                assert!(CloudcoreSettings::parse(&file(on)).unwrap().cloud_stream, "{}", file(on));
                assert_eq!(with_cloud_stream(&file(on), false).unwrap(), file("false"));
            }
            assert_eq!(with_cloud_stream(&file("false"), true).unwrap(), file("true"));
            assert_eq!(with_cloud_stream(&file("false"), false).unwrap(), file("false"));
        }
        assert!(with_cloud_stream("modules: {}", true).unwrap_err().to_string().contains("by hand"));
    }

    #[test]
    fn cloud_streams_ports_are_cloudcores_only_while_it_is_on() {
        let ports = |yaml| CloudcoreSettings::parse(yaml).unwrap().ports().into_keys().collect::<Vec<_>>();
        assert_eq!(ports("modules: {cloudStream: {enable: true, tunnelPort: 20004}}"), [10000, 10002, 10003, 20004]);
        assert_eq!(ports("modules: {cloudStream: {streamPort: 10003}}"), [10000, 10002]);
    }
}
