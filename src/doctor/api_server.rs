//! How the API server was started, where that can be seen.

use std::collections::HashMap;

use http::Uri;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;

use crate::kube::{Cluster, call, proxy_for};

/// The API server's arguments and environment.
#[derive(Default)]
pub(super) struct ApiServerProcess {
    pub arguments: Vec<String>,
    /// `None` if it cannot be seen.
    pub environment: Option<HashMap<String, String>>,
}

impl ApiServerProcess {
    pub(super) async fn in_static_pod(cluster: &Cluster) -> Option<Self> {
        let pods = Api::<Pod>::namespaced(cluster.client.clone(), "kube-system");
        let listed = call(pods.list(&ListParams::default().labels("component=kube-apiserver").limit(1))).await;
        let container = listed.ok()?.items.pop()?.spec?.containers.into_iter().next()?;
        Some(Self {
            arguments: container.command.into_iter().chain(container.args).flatten().collect(),
            environment: Some(
                container.env.into_iter().flatten().filter_map(|it| Some((it.name, it.value?))).collect(),
            ),
        })
    }

    pub(super) fn on_this_host() -> Option<Self> {
        std::fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let read = |file| std::fs::read_to_string(process.path().join(file)).ok();
            let arguments: Vec<_> = read("cmdline")?.split('\0').map(String::from).collect();
            let variables = |text: String| {
                text.split('\0')
                    .filter_map(|it| it.split_once('='))
                    .map(|(name, value)| (name.into(), value.into()))
                    .collect()
            };
            (arguments.first()?.ends_with("kube-apiserver"))
                .then(|| Self { arguments, environment: read("environ").map(variables) })
        })
    }

    /// Empty if it is not given.
    pub(super) fn flag(&self, name: &str) -> &str {
        self.arguments
            .iter()
            .rev()
            .find_map(|argument| argument.strip_prefix(name)?.strip_prefix('='))
            .unwrap_or_default()
    }

    /// The host of the proxy through which it dials `kubelet`. The rest of the proxy's URL may hold a password.
    pub(super) fn proxy_to(&self, kubelet: &Uri) -> Option<String> {
        let environment = self.environment.as_ref()?;
        Some(proxy_for(kubelet, |name| environment.get(name).cloned()).ok()??.host()?.to_owned())
    }
}
