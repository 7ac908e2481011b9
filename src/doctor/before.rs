//! The annotation in which the chart of an earlier release recorded that it had turned cloudStream off.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde::Deserialize;

pub(super) const BEFORE_ANNOTATION: &str = "edgegate/before";
const FORMAT_VERSION: u32 = 1;

/// Whether cloudcore's ConfigMap says that cloudStream was on before edgegate.
pub(super) fn was_cloud_stream_on(map: &ConfigMap) -> bool {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Before {
        version: u32,
        cloud_stream: bool,
    }
    let before = map.annotations().get(BEFORE_ANNOTATION).and_then(|text| serde_json::from_str::<Before>(text).ok());
    before.is_some_and(|before| before.version == FORMAT_VERSION && before.cloud_stream)
}
