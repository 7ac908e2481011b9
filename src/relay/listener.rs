//! Accepts captured connections, and sends each on its way.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::future::join_all;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::capture::steering::Entrance;
use super::hop;
use super::introduction::Introduction;
use super::metrics::RelayMetrics;
use super::routes::Routes;
use crate::config::EDGED_PORT;
use crate::kube::Credentials;
use crate::net::{Listener, Place, Places, original_destination};
use crate::reach::carry_to_gateway;
use crate::telemetry::{Held, warn_throttled};
use crate::wire::NodeName;
use crate::wire::proxy::{Notice, ProxyHeader};

/// For each kind of connection. The gateway ends idle and unauthorized ones, which frees their places here.
const MAX_CONNECTIONS: usize = 16_384;
const NOTICE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Forwarder {
    routes: Arc<Routes>,
    introduction: Arc<Introduction>,
    /// `None` without reach.
    credentials: Option<Credentials>,
    to_kubelets: Arc<Places<IpAddr>>,
    to_other_ports: Arc<Places<IpAddr>>,
    steered: Arc<Places<IpAddr>>,
    pub metrics: Arc<RelayMetrics>,
}

impl Forwarder {
    pub(super) fn new(
        routes: Arc<Routes>,
        introduction: Arc<Introduction>,
        credentials: Option<Credentials>,
        descriptors: u64,
    ) -> Arc<Self> {
        // Each connection takes two descriptors, and anonymous callers must leave half to the API server.
        let anonymous = MAX_CONNECTIONS.min((descriptors / 8).try_into().unwrap_or(usize::MAX));
        let [to_kubelets, to_other_ports, steered] = [MAX_CONNECTIONS, anonymous, anonymous].map(Places::new);
        Arc::new(Self {
            routes,
            introduction,
            credentials,
            to_kubelets,
            to_other_ports,
            steered,
            metrics: RelayMetrics::new(),
        })
    }

    /// Tells every gateway that this relay is stopping, again and again: one that starts later can still be passed
    /// its connections.
    pub(super) async fn keep_telling_gateways(&self, notice: Notice) -> ! {
        let tell = async |gateway| hop::connect(&[gateway], &self.introduction.notice(notice).encode()?).await;
        loop {
            let gateways = self.routes.facts().gateways_for(&[], 0);
            join_all(gateways.into_iter().map(tell)).await;
            sleep(NOTICE_EVERY).await;
        }
    }

    /// Serves the connections to `listener`, up to the last one that arrives before `closing`.
    pub(super) async fn accept_from(
        self: Arc<Self>,
        listener: Listener,
        connections: TaskTracker,
        closing: CancellationToken,
    ) {
        let serve = |(caller, peer): (TcpStream, SocketAddr)| {
            // Close connections that were dialled directly and not redirected.
            let Some(destination) = original_destination(&caller) else { return };
            let forwarder = self.clone();
            connections.spawn(async move {
                forwarder.metrics.accepted.inc();
                let _open = Held::new(&forwarder.metrics.open);
                if let Err(error) = forwarder.forward(caller, peer, destination).await {
                    forwarder.metrics.failed.inc();
                    warn_throttled!(forwarder.routes.warnings, %peer, %destination, "{error:#}");
                }
            });
        };
        while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
            serve(accepted);
        }
        listener.close().into_iter().for_each(serve);
    }

    async fn forward(&self, mut caller: TcpStream, peer: SocketAddr, destination: SocketAddr) -> anyhow::Result<()> {
        // Boxed, so that its state does not weigh on the task for the connection's life.
        match Box::pin(self.connect(&mut caller, peer, destination)).await? {
            Some((gateway, _place)) => hop::copy(caller, gateway).await,
            None => Box::pin(self.reach(caller, peer, destination)).await?,
        }
        Ok(())
    }

    /// Connects to a gateway, unless `destination` is neither a kubelet port nor one of cloudStream's.
    async fn connect(
        &self,
        caller: &mut TcpStream,
        peer: SocketAddr,
        destination: SocketAddr,
    ) -> anyhow::Result<Option<(TcpStream, Place<IpAddr>)>> {
        hop::tune(caller);
        let header = |destination| self.introduction.of_caller(peer, destination).encode();
        if !self.routes.facts().kubelets_at(destination).is_empty() {
            let place = place_in(&self.to_kubelets, peer)?;
            // The Nodes are read again each time, since a gateway passes a connection on when they have changed.
            let gateways = || {
                let facts = self.routes.facts();
                facts.gateways_for(&facts.kubelets_at(destination), destination.port())
            };
            return Ok(Some((hop::find_taker(caller, gateways, header(Some(destination))?).await?, place)));
        }
        let Some((entrance, gateways)) = self.routes.steered(destination) else { return Ok(None) };
        let place = place_in(&self.steered, peer)?;
        let header = if entrance == Entrance::Kubelet { header(None)? } else { Vec::new() };
        Ok(Some((hop::connect(&gateways, &header).await?, place)))
    }

    async fn reach(&self, caller: TcpStream, peer: SocketAddr, destination: SocketAddr) -> anyhow::Result<()> {
        let reach = self.routes.reach.as_ref().zip(self.credentials.as_ref());
        let (addresses, credentials) = reach.ok_or_else(|| anyhow!("it is no longer an edge node's kubelet port"))?;
        let _place = place_in(&self.to_other_ports, peer)?;
        carry_to_gateway(caller, destination, addresses, credentials, |node| self.dial_for_reach(peer, node)).await
    }

    /// The relay itself is the TLS client here, and names the node in the PROXY header.
    async fn dial_for_reach(&self, peer: SocketAddr, node: NodeName) -> anyhow::Result<TcpStream> {
        let listed = self.routes.directory.node(node.as_str());
        let port = listed.as_ref().and_then(|node| node.kubelet_port).unwrap_or(EDGED_PORT);
        let header =
            ProxyHeader { node: Some(node), is_from_own_host: true, ..self.introduction.of_caller(peer, None) };
        hop::connect(&self.routes.facts().gateways_for(listed.as_slice(), port), &header.encode()?).await
    }
}

fn place_in(places: &Arc<Places<IpAddr>>, peer: SocketAddr) -> anyhow::Result<Place<IpAddr>> {
    places.take(peer.ip()).ok_or_else(|| anyhow!("refused: this address has its share of such connections"))
}
