//! What the install found, kept as an annotation on cloudcore's ConfigMap. `deploy/install` writes it too.

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

pub(super) const BEFORE_ANNOTATION: &str = "edgegate/before";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Before {
    version: u32,
    pub cloud_stream: bool,
}

impl Before {
    pub(super) fn new(cloud_stream: bool) -> Self {
        Self { version: FORMAT_VERSION, cloud_stream }
    }

    pub(super) fn of(map: &ConfigMap) -> anyhow::Result<Option<Self>> {
        let read = |text: &String| {
            let before: Self = serde_json::from_str(text)?;
            ensure!(before.version == FORMAT_VERSION, "its version, {}, is unknown to this release", before.version);
            Ok(before)
        };
        (map.annotations().get(BEFORE_ANNOTATION).map(read).transpose()).with_context(|| {
            format!("the annotation {BEFORE_ANNOTATION} on cloudcore's ConfigMap is unusable; remove it")
        })
    }

    pub(super) fn encode(self) -> String {
        serde_json::json!(self).to_string()
    }
}
