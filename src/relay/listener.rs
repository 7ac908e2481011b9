//! Accepts captured connections, and sends each on its way.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::anyhow;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::routes::Routes;
use super::{hop, reach_hop};
use crate::kube::Credentials;
use crate::net::{Listener, original_destination};

/// For each kind of connection. The gateway ends idle and unauthenticated ones, which frees their places here.
const MAX_CONNECTIONS: usize = 16_384;

pub(super) struct Forwarder {
    routes: Arc<Routes>,
    /// `None` without reach.
    credentials: Option<Credentials>,
    to_kubelets: Semaphore,
    to_other_ports: Semaphore,
    tunnels: Semaphore,
}

impl Forwarder {
    pub(super) fn new(routes: Arc<Routes>, credentials: Option<Credentials>, descriptors: u64) -> Arc<Self> {
        // Each connection takes two descriptors, and anonymous callers must leave half to the API server.
        let anonymous = MAX_CONNECTIONS.min((descriptors / 8).try_into().unwrap_or(usize::MAX));
        let [to_kubelets, to_other_ports, tunnels] = [MAX_CONNECTIONS, anonymous, anonymous].map(Semaphore::new);
        Arc::new(Self { routes, credentials, to_kubelets, to_other_ports, tunnels })
    }

    pub(super) async fn accept_from(self: Arc<Self>, listener: Listener, connections: TaskTracker) {
        loop {
            let (caller, peer) = listener.accept().await;
            // Close connections that were dialled directly and not redirected.
            let Some(destination) = original_destination(&caller) else { continue };
            let forwarder = self.clone();
            connections.spawn(async move {
                if let Err(error) = forwarder.forward(caller, peer, destination).await
                    && forwarder.routes.warnings.allow()
                {
                    warn!(%peer, %destination, "{error:#}");
                }
            });
        }
    }

    async fn forward(&self, caller: TcpStream, peer: SocketAddr, destination: SocketAddr) -> anyhow::Result<()> {
        let full = |_| anyhow!("refused: too many connections of its kind are open");
        hop::tune(&caller);
        let kubelets = self.routes.kubelets_at(destination);
        if !kubelets.is_empty() {
            let _place = self.to_kubelets.try_acquire().map_err(full)?;
            let gateways = self.routes.gateways_for(&kubelets, destination.port());
            hop::copy(caller, hop::dial(&gateways, peer, destination).await?).await;
            return Ok(());
        }
        if let Some(gateways) = self.routes.tunnel_listeners_for(destination) {
            let _place = self.tunnels.try_acquire().map_err(full)?;
            hop::copy(caller, hop::connect(&gateways, &[]).await?).await;
            return Ok(());
        }
        let credentials =
            self.credentials.as_ref().ok_or_else(|| anyhow!("it is no longer an edge node's kubelet port"))?;
        let _place = self.to_other_ports.try_acquire().map_err(full)?;
        Box::pin(reach_hop::carry(caller, peer, destination, &self.routes, credentials)).await
    }
}
