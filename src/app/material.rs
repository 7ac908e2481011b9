//! The CAs, certificates and keys that the settings name.

use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use rustls::sign::CertifiedKey;
use tokio::task::JoinSet;

use crate::config::Config;
use crate::kube::Cluster;
use crate::pki::{self, Authority, CallerTrust, FileWatch, Live, Trust};
use crate::telemetry::Metrics;
use crate::tls::{Summary, serving_pair};

/// The key material that comes from files. What is `None` here is discovered from the cluster.
pub(crate) struct Files {
    authority: Option<FileWatch<Authority, 2>>,
    client_ca: Option<FileWatch<Trust, 1>>,
    tunnel_ca: Option<FileWatch<Trust, 1>>,
    tunnel_certificate: Option<FileWatch<CertifiedKey, 2>>,
    is_self_signed: bool,
}

/// The current key material, wherever it comes from.
pub(crate) struct Material {
    pub authority: Option<Arc<Live<Authority>>>,
    pub trust: CallerTrust,
    pub tunnel_certificate: Arc<Live<CertifiedKey>>,
}

impl Files {
    /// Reads every file that the settings name.
    pub(crate) fn load(config: &Config) -> anyhow::Result<Self> {
        let trust = |setting, path: Option<&Path>| path.map(|path| trust_file(setting, path)).transpose();
        let tunnel = &config.tunnel;
        let files = Self {
            authority: (config.issuer.ca_files())
                .map(|(certificate, key)| {
                    FileWatch::load([("issuer.certFile", certificate), ("issuer.keyFile", key)], Authority::from_pem)
                })
                .transpose()?,
            client_ca: trust("clients.caFile", config.clients.ca_file.as_deref())?,
            tunnel_ca: trust("tunnel.caFile", tunnel.ca_file.as_deref())?,
            tunnel_certificate: (tunnel.cert_file.as_deref().zip(tunnel.key_file.as_deref()))
                .map(|(certificate, key)| {
                    FileWatch::load([("tunnel.certFile", certificate), ("tunnel.keyFile", key)], serving_pair)
                })
                .transpose()?,
            is_self_signed: tunnel.self_signed,
        };
        ensure!(
            !loaded(files.client_ca.as_ref())
                .zip(loaded(files.tunnel_ca.as_ref()))
                .is_some_and(|(clients, edges)| clients.overlaps(&edges)),
            "clients.caFile and tunnel.caFile share a CA. KubeEdge's CA signs any subject for any edge, so give callers another"
        );
        Ok(files)
    }

    /// Says what each file holds, for `edgegate check`.
    pub(crate) fn describe(&self) -> [(&'static str, Option<String>); 4] {
        [
            ("issuer", loaded(self.authority.as_ref()).map(|authority| authority.summary.to_string())),
            ("client CA", loaded(self.client_ca.as_ref()).map(|trust| trust.describe())),
            ("tunnel CA", loaded(self.tunnel_ca.as_ref()).map(|trust| trust.describe())),
            (
                "tunnel certificate",
                (loaded(self.tunnel_certificate.as_ref()).and_then(|key| Some(Summary::describe(key.cert.first()?))))
                    .or(self.is_self_signed.then(|| "self-signed".into())),
            ),
        ]
    }

    /// Spawns the tasks that keep each piece current.
    pub(crate) fn keep_current(
        self,
        cluster: Option<&Cluster>,
        metrics: &Arc<Metrics>,
        tasks: &mut JoinSet<()>,
    ) -> Material {
        let mut sources = Sources { cluster, metrics, tasks };
        Material {
            authority: self.authority.map(|file| sources.file(file)),
            trust: CallerTrust {
                clients: sources.file_or_cluster(self.client_ca, pki::follow_client_ca),
                edges: sources.file_or_cluster(self.tunnel_ca, pki::follow_tunnel_ca),
            },
            tunnel_certificate: match self.is_self_signed {
                true => Live::new(None),
                false => sources.file_or_cluster(self.tunnel_certificate, pki::follow_cloudcore_certificate),
            },
        }
    }
}

/// KubeEdge's Secret holds its CA as DER, and the chart mounts that under a name that says so.
fn trust_file(setting: &'static str, path: &Path) -> anyhow::Result<FileWatch<Trust, 1>> {
    match path.extension().is_some_and(|extension| extension == "der") {
        true => FileWatch::load([(setting, path)], |[der]| Trust::new(vec![der.clone().into()])),
        false => FileWatch::load([(setting, path)], |[pem]| Trust::from_pem(pem)),
    }
}

fn loaded<T, const FILES: usize>(file: Option<&FileWatch<T, FILES>>) -> Option<Arc<T>> {
    file?.live.get()
}

struct Sources<'a> {
    cluster: Option<&'a Cluster>,
    metrics: &'a Arc<Metrics>,
    tasks: &'a mut JoinSet<()>,
}

impl Sources<'_> {
    fn file<T: Send + Sync + 'static, const FILES: usize>(&mut self, file: FileWatch<T, FILES>) -> Arc<Live<T>> {
        let live = file.live.clone();
        self.tasks.spawn(file.follow(self.metrics.clone()));
        live
    }

    fn file_or_cluster<
        T: Send + Sync + 'static,
        const FILES: usize,
        Following: Future<Output = ()> + Send + 'static,
    >(
        &mut self,
        file: Option<FileWatch<T, FILES>>,
        discover: fn(Cluster, Arc<Live<T>>, Arc<Metrics>) -> Following,
    ) -> Arc<Live<T>> {
        if let Some(file) = file {
            return self.file(file);
        }
        let live = Live::new(None);
        if let Some(cluster) = self.cluster {
            self.tasks.spawn(discover(cluster.clone(), live.clone(), self.metrics.clone()));
        }
        live
    }
}
