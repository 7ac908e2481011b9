//! KubeEdge's `tunnelport` record: the kubelet port that its DNAT sends to each cloudcore.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde::Deserialize;

pub(crate) const RECORD_NAME: &str = "tunnelport";
const ANNOTATION: &str = "tunnelportrecord.kubeedge.io";

/// Each gateway's address, with the kubelet port that leads to it.
pub(crate) type TunnelPorts = BTreeMap<IpAddr, u16>;

/// Reads the record from its ConfigMap.
pub(crate) fn parse_record(map: &ConfigMap) -> anyhow::Result<TunnelPorts> {
    #[derive(Deserialize)]
    struct Record {
        #[serde(rename = "ipTunnelPort")]
        ports: Option<BTreeMap<String, u16>>,
    }
    let text = map.annotations().get(ANNOTATION).map_or("", String::as_str);
    let record: Record = serde_json::from_str(text).context("the ConfigMap tunnelport has no readable record")?;
    // A cloudcore that cannot find its own address records an empty one.
    Ok(record.ports.into_iter().flatten().filter_map(|(ip, port)| Some((ip.parse().ok()?, port))).collect())
}
