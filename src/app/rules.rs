//! Following the access rules, in the chart's ConfigMap or in the settings file. It goes on through a drain.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use tokio::time::sleep;

use crate::config::{AccessRule, Config};
use crate::kube::{Cluster, Update, follow, only};
use crate::kubelet::AccessRules;

const KEY: &str = "access.yaml";
const READ_EVERY: Duration = Duration::from_secs(1);

pub(super) async fn follow_config_map(cluster: Cluster, name: String, rules: Arc<AccessRules>) {
    let source = format!("the ConfigMap {}/{name}", cluster.namespace);
    let mut offered = None;
    let apply = |update: Update<ConfigMap>| {
        let text = match update {
            Update::Changed(_, map) => map.and_then(|map| map.data?.remove(KEY)),
            Update::Listed if offered.is_none() => None,
            Update::Listed => return,
        };
        if offered.replace(text.clone()).as_ref() != Some(&text) {
            let text = text.with_context(|| format!("it is missing, or has no {KEY}; `helm upgrade` puts it back"));
            rules.offer(text.and_then(|text| AccessRule::parse_list(text.as_bytes())), &source);
        }
    };
    follow(cluster.own(), only(&name), apply).await;
}

pub(super) async fn follow_file(path: PathBuf, mut offered: Vec<AccessRule>, rules: Arc<AccessRules>) {
    let (mut last_read, mut last_parsed) = (None, None);
    loop {
        sleep(READ_EVERY).await;
        let read = tokio::fs::read(&path).await.map_err(|error| error.to_string());
        // Half of a file can be valid, and lack rules. So a file counts only once it has stopped changing.
        if last_read.replace(read.clone()).as_ref() != Some(&read)
            || last_parsed.replace(read.clone()).as_ref() == Some(&read)
        {
            continue;
        }
        let loaded = read.map_err(anyhow::Error::msg).and_then(|bytes| rules_in_file(&bytes));
        if !loaded
            .as_ref()
            .is_ok_and(|new| std::mem::replace(&mut offered, new.clone()) == *new && rules.fault().is_none())
        {
            rules.offer(loaded, &path.display().to_string());
        }
    }
}

fn rules_in_file(bytes: &[u8]) -> anyhow::Result<Vec<AccessRule>> {
    let config = Config::parse(bytes)?;
    ensure!(config.cluster.access_config_map.is_none(), "restart the gateway, so that it uses cluster.accessConfigMap");
    Ok(config.access)
}
