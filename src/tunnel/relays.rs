//! The relays at the tunnel port: their PROXY headers, their heartbeat, and what they measure.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tracing::debug;

use super::Router;
use super::meter::{LinkMeter, RelayedMeters};
use super::session::Peer;
use crate::auth::{Gatekeeper, Insiders};
use crate::net::{Slots, detect_dead_peer, peek_proxy_header, read_proxy_header};
use crate::wire::heartbeat::{BEAT_EVERY, Line, MAX_LINE, PADDING};
use crate::wire::opening::Intermediary;
use crate::wire::proxy::RelayId;

/// Kubernetes supports 5,000 nodes, and each has two relays during a rollout.
const MAX_HEARTBEATS: usize = 16_384;
const RELAY_SILENCE: Duration = Duration::from_mins(1);
/// How long after a tunnel's end its relay may still report on it.
const LAST_REPORT: Duration = Duration::from_secs(5);

pub(super) enum Visitor {
    Edge(Peer),
    Heartbeat(RelayId),
}

/// The tunnel port's side of the relays.
pub(crate) struct Relays {
    insiders: Arc<Insiders>,
    gatekeeper: Arc<Gatekeeper>,
    heartbeats: Arc<Slots<IpAddr>>,
    meters: RelayedMeters,
    router: Arc<Router>,
}

impl Relays {
    /// Makes it, with what decides who is a relay.
    pub(crate) fn new(insiders: Arc<Insiders>, gatekeeper: Arc<Gatekeeper>, router: Arc<Router>) -> Arc<Self> {
        Arc::new(Self {
            insiders,
            gatekeeper,
            heartbeats: Slots::new(MAX_HEARTBEATS),
            meters: RelayedMeters::default(),
            router,
        })
    }

    /// The edge's address as far as it can be told without waiting, for the limits that apply at once.
    pub(super) fn likely_source(&self, socket: &TcpStream, peer: SocketAddr) -> IpAddr {
        let claimed = self.insiders.is_known_relay(peer.ip()).then(|| peek_proxy_header(socket)?.addresses).flatten();
        claimed.map_or(peer, |(source, _)| source).ip()
    }

    /// Reads a relay's header, if there is one. The inner error is for a header that is no relay's.
    pub(super) async fn identify(
        &self,
        socket: &mut TcpStream,
        peer: SocketAddr,
    ) -> anyhow::Result<Result<Visitor, Intermediary>> {
        let Some(header) = read_proxy_header(socket).await? else {
            return Ok(Ok(Visitor::Edge(Peer { address: peer, relay: None })));
        };
        let Some(relay) = header.relay else { return Ok(Err(Intermediary::ProxyProtocol)) };
        // A node port gives any outsider a cloud node's address, so here that address alone is not enough.
        ensure!(
            self.insiders.has_relay_token(peer.ip(), header.token.as_deref(), &self.gatekeeper).await,
            "it says that it is a relay, and its token is missing or was not accepted. Give it --token-file, or add \
             its address to clients.relayRanges"
        );
        Ok(Ok(match header.addresses {
            Some((address, _)) => Visitor::Edge(Peer { address, relay: Some(relay) }),
            None => Visitor::Heartbeat(relay),
        }))
    }

    /// Beats until the relay or this process has gone, so also all through a drain.
    pub(super) fn keep_heartbeat(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr, relay: RelayId) {
        let Some(slot) = self.heartbeats.take(peer.ip()) else { return };
        let relays = self.clone();
        tokio::spawn(async move {
            let _slot = slot;
            if let Err(error) = relays.beat(socket, relay).await {
                debug!(%peer, "a relay's heartbeat ended: {error:#}");
            }
        });
    }

    async fn beat(&self, mut socket: TcpStream, relay: RelayId) -> anyhow::Result<()> {
        detect_dead_peer(&socket, RELAY_SILENCE);
        socket.read_exact(&mut vec![0; PADDING]).await?;
        socket.write_all(&vec![0; PADDING]).await?;
        let (reader, mut writer) = socket.split();
        let beating = async {
            loop {
                writer.write_u8(0).await?;
                sleep(BEAT_EVERY).await;
            }
        };
        let reading = async {
            let mut reader = BufReader::new(reader);
            let mut line = Vec::new();
            while (&mut reader).take(MAX_LINE).read_until(b'\n', &mut line).await? > 0 {
                match serde_json::from_slice(&line).context("it sent a bad line")? {
                    Line::Usage(usage) => self.meters.report(relay, usage),
                    Line::Shed(count) => self.router.shed(relay, count),
                }
                line.clear();
            }
            Ok(())
        };
        tokio::select! {
            ended = beating => ended,
            ended = reading => ended,
        }
    }

    /// Has `meter` count what the relay reports of this tunnel. `None` for a tunnel that no relay carries.
    pub(super) fn measure(self: &Arc<Self>, peer: Peer, meter: &Arc<LinkMeter>) -> Option<Measured> {
        let relay = peer.relay?;
        self.meters.insert(relay, peer.address, meter.clone());
        Some(Measured { relays: self.clone(), relay, peer: peer.address })
    }
}

/// A relay's reports on one tunnel count until a little after this is dropped.
pub(super) struct Measured {
    relays: Arc<Relays>,
    relay: RelayId,
    peer: SocketAddr,
}

impl Drop for Measured {
    fn drop(&mut self) {
        let (relays, relay, peer) = (self.relays.clone(), self.relay, self.peer);
        tokio::spawn(async move {
            sleep(LAST_REPORT).await;
            relays.meters.remove(relay, peer);
        });
    }
}
