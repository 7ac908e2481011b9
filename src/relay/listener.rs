//! Accepts captured connections, and sends each on its way.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::future::{OptionFuture, join_all};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::balance::Placement;
use super::capture::steering::Entrance;
use super::heartbeat::{Heartbeats, Reachable};
use super::introduction::Introduction;
use super::metrics::RelayMetrics;
use super::routes::Routes;
use super::{hop, tunnel};
use crate::config::EDGED_PORT;
use crate::kube::Credentials;
use crate::net::{Listener, Slot, Slots, original_destination};
use crate::reach::{Turn, carry_to_gateway};
use crate::telemetry::{Held, warn_throttled};
use crate::wire::NodeName;
use crate::wire::proxy::{Notice, ProxyHeader, canonical};

/// For each kind of connection. The gateway ends idle and unauthorized ones, which frees their slots here.
const MAX_CONNECTIONS: usize = 16_384;
const MAX_TUNNELS: usize = 262_144;
const NOTICE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Forwarder {
    routes: Arc<Routes>,
    introduction: Arc<Introduction>,
    /// `None` without steering.
    heartbeats: Option<Arc<Heartbeats>>,
    /// `None` without reach.
    credentials: Option<Credentials>,
    to_kubelets: Arc<Slots<IpAddr>>,
    to_other_ports: Arc<Slots<IpAddr>>,
    steered: Arc<Slots<IpAddr>>,
    tunnels: Arc<Slots<IpAddr>>,
    pub metrics: Arc<RelayMetrics>,
}

impl Forwarder {
    pub(super) fn new(
        routes: Arc<Routes>,
        introduction: Arc<Introduction>,
        heartbeats: Option<Arc<Heartbeats>>,
        credentials: Option<Credentials>,
        descriptors: u64,
    ) -> Arc<Self> {
        // Each connection takes two descriptors. Tunnels and anonymous callers must leave a quarter to the API server.
        let part = |parts: u64| usize::try_from(descriptors / parts).unwrap_or(usize::MAX);
        let anonymous = MAX_CONNECTIONS.min(part(16));
        let [to_kubelets, to_other_ports, steered] = [MAX_CONNECTIONS, anonymous, anonymous].map(Slots::new);
        Arc::new(Self {
            routes,
            introduction,
            heartbeats,
            credentials,
            to_kubelets,
            to_other_ports,
            steered,
            tunnels: Slots::new(MAX_TUNNELS.min(part(4))),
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
        let port = listener.address().port();
        let serve = |(caller, peer): (TcpStream, SocketAddr)| {
            // A diverted connection keeps its own port. One that was dialled directly is closed.
            let diverted = || caller.local_addr().ok().map(canonical).filter(|it| it.port() != port);
            let Some(destination) = original_destination(&caller).or_else(diverted) else { return };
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

    /// Each step is boxed, so that a connection holds the state of only the one that it is in.
    async fn forward(&self, mut caller: TcpStream, peer: SocketAddr, destination: SocketAddr) -> anyhow::Result<()> {
        let is_kubelet = !self.routes.facts().kubelets_at(destination).is_empty();
        let (slots, dialled) = match self.routes.entrance_at(destination) {
            _ if is_kubelet => (&self.to_kubelets, Some(destination)),
            Some(Entrance::Kubelet) => (&self.steered, None),
            Some(Entrance::Tunnel) => return Box::pin(self.carry_tunnel(caller, peer)).await,
            None => return Box::pin(self.reach(caller, peer, destination)).await,
        };
        let _slot = slot_in(slots, peer)?;
        let gateway = Box::pin(self.connect(&mut caller, peer, dialled)).await?;
        let silence =
            self.heartbeats.as_ref().and_then(|heartbeats| heartbeats.silence_of(gateway.peer_addr().ok()?.ip()));
        let silence = silence.unwrap_or_default();
        silence.run_until_cancelled(hop::copy(caller, gateway)).await.context("its gateway has fallen silent")
    }

    /// Connects to a gateway's kubelet port. With no `destination`, the caller dialled cloudStream's.
    async fn connect(
        &self,
        caller: &mut TcpStream,
        peer: SocketAddr,
        destination: Option<SocketAddr>,
    ) -> anyhow::Result<TcpStream> {
        hop::tune(caller);
        let header = self.introduction.of_caller(peer, destination);
        let Some(destination) = destination else {
            let takers = self.heartbeats()?.takers().await.map_err(anyhow::Error::msg)?.into_iter();
            let port = self.routes.policy.gateway_port;
            let gateways: Vec<_> = takers.map(|it| SocketAddr::new(it.tunnel_port.ip(), port)).collect();
            return hop::find_taker(caller, || gateways.clone(), header).await;
        };
        // The Nodes are read again each time, since a gateway passes a connection on when they have changed.
        let gateways = || {
            let facts = self.routes.facts();
            self.without_silent(facts.gateways_for(&facts.kubelets_at(destination), destination.port()))
        };
        hop::find_taker(caller, gateways, header).await
    }

    /// A dial to a silent gateway takes seconds to fail, so it is tried only if there is no other.
    fn without_silent(&self, mut gateways: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let is_silent = |gateway: &SocketAddr| self.heartbeats.as_ref().is_some_and(|it| it.is_silent(gateway.ip()));
        if !gateways.iter().all(is_silent) {
            gateways.retain(|gateway| !is_silent(gateway));
        }
        gateways
    }

    fn heartbeats(&self) -> anyhow::Result<&Heartbeats> {
        self.heartbeats.as_deref().context("this relay does not steer")
    }

    async fn carry_tunnel(&self, edge: TcpStream, peer: SocketAddr) -> anyhow::Result<()> {
        let _slot = slot_in(&self.tunnels, peer)?;
        let given_back = OptionFuture::from(self.routes.on_trial().map(|watch| Box::pin(watch.given_back())));
        let carrying = async {
            let (socket, gateway, _placement) = Box::pin(self.connect_tunnel(peer)).await?;
            tunnel::carry(edge, peer, socket, &gateway).await
        };
        tokio::select! {
            carried = carrying => carried,
            Some(()) = given_back => Ok(()),
        }
    }

    async fn connect_tunnel(&self, peer: SocketAddr) -> anyhow::Result<(TcpStream, Reachable, Placement)> {
        let heartbeats = self.heartbeats()?;
        let header = self.introduction.of_caller(peer, None).encode()?;
        let mut takers = heartbeats.takers().await.map_err(anyhow::Error::msg)?;
        loop {
            let addresses: Vec<_> = takers.iter().map(|taker| taker.tunnel_port.ip()).collect();
            let placement = heartbeats.balance.place(peer.ip(), &addresses).context("no gateway is ready")?;
            let chosen = takers.extract_if(.., |taker| taker.tunnel_port.ip() == placement.gateway).next();
            let gateway = chosen.context("the gateway has gone")?;
            match hop::connect(&[gateway.tunnel_port], &header).await {
                Ok(socket) => return Ok((socket, gateway, placement)),
                Err(error) if takers.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
    }

    async fn reach(&self, caller: TcpStream, peer: SocketAddr, destination: SocketAddr) -> anyhow::Result<()> {
        let reach = self.routes.reach.as_ref().zip(self.credentials.as_ref());
        let (addresses, credentials) = reach.ok_or_else(|| anyhow!("it is no longer an edge node's kubelet port"))?;
        let _slot = slot_in(&self.to_other_ports, peer)?;
        hop::tune(&caller);
        carry_to_gateway(caller, destination, addresses, credentials, |node, turn| {
            self.dial_for_reach(peer, node, turn)
        })
        .await
    }

    /// The relay itself is the TLS client here, and names the node in the PROXY header.
    async fn dial_for_reach(&self, peer: SocketAddr, node: NodeName, turn: Turn) -> anyhow::Result<TcpStream> {
        let listed = self.routes.directory.node(node.as_str());
        let port = listed.as_ref().and_then(|node| node.kubelet_port).unwrap_or(EDGED_PORT);
        let header = ProxyHeader {
            node: Some(node),
            is_from_own_host: true,
            is_last_try: turn == Turn::Last,
            ..self.introduction.of_caller(peer, None)
        };
        let mut gateways = self.without_silent(self.routes.facts().gateways_for(listed.as_slice(), port));
        if let (Turn::After(tries), count @ 1..) = (turn, gateways.len()) {
            gateways.rotate_left(tries % count);
        }
        hop::connect(&gateways, &header.encode()?).await
    }
}

fn slot_in(slots: &Arc<Slots<IpAddr>>, peer: SocketAddr) -> anyhow::Result<Slot<IpAddr>> {
    slots.take(peer.ip()).ok_or_else(|| anyhow!("refused: this address has its share of such connections"))
}
