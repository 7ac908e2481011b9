//! Connecting to the API server.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use http::StatusCode;
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource};
use tokio::sync::watch;

use super::v1_identity::accept_version_1_identities;
use super::{kubeconfig, transport};
use crate::local::read_text;
use crate::wire::Address;

/// A client of the API server, and the namespace that KubeEdge is in.
#[derive(Clone)]
pub(crate) struct Cluster {
    pub client: Client,
    /// The API server's name or address, as we dial it.
    pub host: String,
    /// KubeEdge's namespace.
    pub namespace: String,
    /// cloudcore writes its Secrets to KubeEdge's namespace, wherever it runs itself.
    pub cloudcore_namespace: String,
    /// The names in the certificates that the API server has shown.
    pub server_names: watch::Receiver<BTreeSet<Address>>,
    pub(super) config: Arc<Config>,
}

impl Cluster {
    /// Makes a client from a kubeconfig. With no file, uses the pod's service account. Nothing is sent yet.
    pub(crate) fn connect(kubeconfig: Option<&Path>, namespace: &str) -> anyhow::Result<Self> {
        let config = match kubeconfig {
            Some(path) => kubeconfig::load(&[path.to_owned()], None)?,
            None => Config::incluster().ok().context("no in-cluster credentials were found, so give a kubeconfig")?,
        };
        Self::new(config, namespace)
    }

    /// Makes a client for a command that a person runs. With no file, looks where kubectl does.
    pub(crate) fn connect_as_kubectl(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
        namespace: &str,
    ) -> anyhow::Result<Self> {
        let files = kubeconfig.map_or_else(kubeconfig::default_files, |file| vec![file.to_owned()]);
        let connected = match (files.is_empty(), context) {
            (false, _) => kubeconfig::load(&files, context).and_then(|config| Self::new(config, namespace)),
            (true, Some(_)) => Err(anyhow!("--context needs a kubeconfig, and none was found")),
            (true, None) => Self::connect(None, namespace),
        };
        match kubeconfig.is_some() || files.is_empty() {
            true => {
                connected.context("cannot connect to the cluster; check --kubeconfig, KUBECONFIG or ~/.kube/config")
            }
            false => connected,
        }
    }

    fn new(config: Config, namespace: &str) -> anyhow::Result<Self> {
        let host = config.cluster_url.host().unwrap_or_default().to_owned();
        accept_version_1_identities();
        let (names, server_names) = watch::channel(BTreeSet::new());
        let client = transport::client(&config, names)?;
        let [namespace, cloudcore_namespace] = [namespace; 2].map(String::from);
        Ok(Self { client, host, namespace, cloudcore_namespace, server_names, config: Arc::new(config) })
    }

    /// Has cloudcore looked for in another namespace than KubeEdge's, if one is given.
    pub(crate) fn with_cloudcore_in(self, namespace: Option<String>) -> Self {
        Self { cloudcore_namespace: namespace.unwrap_or(self.cloudcore_namespace), ..self }
    }

    /// Sends a request with no body, and returns the status and the text of whatever answers it.
    pub(crate) async fn fetch(&self, request: http::request::Builder) -> anyhow::Result<(StatusCode, String)> {
        read_text(self.client.send(request.body(kube::client::Body::empty())?).await?).await
    }

    /// Returns the API for one kind of object in KubeEdge's namespace.
    pub(crate) fn own<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Returns the API for one kind of object in the namespace that cloudcore runs in.
    pub(crate) fn of_cloudcore<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.cloudcore_namespace)
    }

    /// Returns the API for one kind of object in the whole cluster.
    pub(crate) fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// Returns the user name of a service account in KubeEdge's namespace.
    pub(crate) fn service_account(&self, name: &str) -> String {
        format!("system:serviceaccount:{}:{name}", self.namespace)
    }
}
