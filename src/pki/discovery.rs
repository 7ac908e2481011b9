//! CAs and certificates that the cluster publishes.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Resource};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use serde::de::DeserializeOwned;
use tracing::warn;

use super::{Epoch, Live, Trust};
use crate::kube::{Cluster, Update, follow, only};
use crate::telemetry::Metrics;
use crate::tls::certified_key;
use crate::wire::pem::certificates;
use crate::wire::sha256;

/// Keeps `live` at the CA that the cluster publishes for its clients.
pub(crate) async fn follow_client_ca(cluster: Cluster, live: Arc<Live<Trust>>, metrics: Arc<Metrics>) {
    let source = Source {
        namespace: "kube-system",
        name: "extension-apiserver-authentication",
        keys: ["client-ca-file"],
        instead: "set clients.caFile",
    };
    source.follow::<ConfigMap, _>(&cluster, &live, &metrics, |[pem]| Trust::from_pem(&pem)).await;
}

/// Keeps `live` at KubeEdge's CA.
pub(crate) async fn follow_tunnel_ca(cluster: Cluster, live: Arc<Live<Trust>>, metrics: Arc<Metrics>) {
    let source = Source {
        namespace: &cluster.namespace,
        name: "casecret",
        keys: ["cadata"],
        instead: "start cloudcore, or set tunnel.caFile",
    };
    source.follow::<Secret, _>(&cluster, &live, &metrics, |[der]| Trust::new(vec![der.into()])).await;
}

/// Keeps `live` at cloudcore's certificate.
pub(crate) async fn follow_cloudcore_certificate(
    cluster: Cluster,
    live: Arc<Live<CertifiedKey>>,
    metrics: Arc<Metrics>,
) {
    let keys = ["cloudcoredata", "cloudcorekeydata"];
    let source = Source {
        namespace: &cluster.namespace,
        name: "cloudcoresecret",
        keys,
        instead: "until then, edges see a self-signed certificate",
    };
    let parse = |[der, key]: [Vec<u8>; 2]| {
        certified_key(vec![der.into()], PrivateKeyDer::try_from(key).map_err(|error| anyhow!(error))?)
    };
    source.follow::<Secret, _>(&cluster, &live, &metrics, parse).await;
}

/// Keeps `live` at the digest of the cluster's root bundle. The signer's CA is not published, but the cluster's root
/// bundle changes when it is rotated.
pub(crate) async fn follow_root_ca(cluster: Cluster, live: Arc<Live<Epoch>>, metrics: Arc<Metrics>) {
    let source = Source {
        namespace: &cluster.namespace,
        name: "kube-root-ca.crt",
        keys: ["ca.crt"],
        instead: "until then, a rotated CA goes unnoticed",
    };
    source.follow::<ConfigMap, _>(&cluster, &live, &metrics, |[pem]| Ok(Epoch::of(&certificates(&pem)?))).await;
}

struct Source<'a, const KEYS: usize> {
    namespace: &'a str,
    name: &'static str,
    keys: [&'static str; KEYS],
    instead: &'static str,
}

impl<const KEYS: usize> Source<'_, KEYS> {
    async fn follow<K: Entries, T>(
        &self,
        cluster: &Cluster,
        live: &Live<T>,
        metrics: &Metrics,
        parse: impl Fn([Vec<u8>; KEYS]) -> anyhow::Result<T>,
    ) {
        let source = format!("the {} {}/{}", K::kind(&()), self.namespace, self.name);
        let mut seen = None;
        let apply = |update: Update<K>| match update {
            Update::Changed(_, Some(object)) => {
                let mut entries = object.entries();
                let missing = self.keys.iter().find(|key| !entries.contains_key(**key));
                let present = missing.map_or(Ok(()), |key| Err(anyhow!("it has no {key}; {}", self.instead)));
                let values = self.keys.map(|key| entries.remove(key).unwrap_or_default());
                let digest = Some(sha256(&values.concat()));
                if std::mem::replace(&mut seen, digest) != digest {
                    live.offer(present.and_then(|()| parse(values).context("it is unusable")), &source, metrics);
                }
            }
            Update::Changed(_, None) => warn!("{source} was deleted; what it held stays in force"),
            Update::Listed if seen.is_none() => warn!("{source} does not exist yet; {}", self.instead),
            Update::Listed => {}
        };
        follow(Api::namespaced(cluster.client.clone(), self.namespace), only(self.name), apply).await;
    }
}

trait Entries:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + DeserializeOwned + Debug + Send + 'static
{
    fn entries(self) -> BTreeMap<String, Vec<u8>>;
}

impl Entries for ConfigMap {
    fn entries(self) -> BTreeMap<String, Vec<u8>> {
        self.data.into_iter().flatten().map(|(key, value)| (key, value.into())).collect()
    }
}

impl Entries for Secret {
    fn entries(self) -> BTreeMap<String, Vec<u8>> {
        self.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect()
    }
}
