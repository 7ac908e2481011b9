//! A gateway's records with no sockets behind them, for the benchmark of a very large fleet.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};

use super::TestCa;
use crate::config::Limits;
use crate::nodes::{Directory, NamePolicy};
use crate::pki::{Authority, CertificateCache, Live, Subject, choose};
use crate::telemetry::Metrics;
use crate::tunnel::{Context, Registry, SpoolSpace};
use crate::wire::NodeName;

pub struct Ledger {
    pub directory: Arc<Directory>,
    certificates: Arc<CertificateCache>,
    tunnels: Arc<Registry>,
    context: Arc<Context>,
}

impl Ledger {
    pub fn new() -> anyhow::Result<Self> {
        let (directory, metrics) = (Arc::new(Directory::new(NamePolicy::default())), Arc::new(Metrics::default()));
        let issuer = Authority::issuer(Live::new(Some(TestCa::new("ca")?.authority()?)), Duration::from_hours(24));
        let certificates = CertificateCache::new(directory.clone(), issuer, None, None, metrics.clone())?;
        tokio::spawn(certificates.clone().maintain());
        let limits = Limits::default();
        let context = Context {
            spool: SpoolSpace::new(std::env::temp_dir(), &limits, metrics.spool_bytes.clone())?,
            limits,
            metrics: metrics.clone(),
            out_of_time: false.into(),
        };
        Ok(Self { directory, certificates, tunnels: Registry::new(metrics), context: Arc::new(context) })
    }

    pub async fn connect(&self, node: NodeName) -> anyhow::Result<()> {
        self.tunnels.install_without_a_link(node, self.context.clone()).await.map_err(anyhow::Error::msg)
    }

    /// Finds the certificate and the tunnel for a caller that dialled `address`.
    pub async fn look_up(&self, address: IpAddr) -> anyhow::Result<()> {
        let subject = choose(None, Some((address, 10350).into()), &self.directory, None).subject;
        self.certificates.get(&subject).await?;
        let Subject::Node(node) = &subject else { bail!("{address} is no single node's") };
        self.tunnels.session(node).map(drop).map_err(|_| anyhow!("{node} has no tunnel"))
    }
}
