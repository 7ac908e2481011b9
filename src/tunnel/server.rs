//! The listener that edges dial.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use rustls::server::Acceptor;
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::admission::{Rejection, TunnelTls, admit};
use super::greeting::{Greeting, read_greeting, starts_like_a_greeting};
use super::link::Link;
use super::relays::{Measured, Relays, Visitor};
use super::session::Peer;
use super::{Context, Registry, Session, TunnelEnd};
use crate::config;
use crate::net::{
    BatchedSocket, HandshakeLimiter, LinkBytes, Listener, PendingConnections, PendingSlot, UNSENT_LIMIT,
    detect_dead_peer,
};
use crate::nodes::{Directory, EDGE_LABEL};
use crate::telemetry::{Throttle, warn_throttled};
use crate::wire::NodeName;
use crate::wire::diagnosis::{Code, Diagnosis};
use crate::wire::opening::{FIRST_BYTES, Intermediary};
use crate::wire::tunnel::PROBE_NAME;

/// An edge that is joining can dial before its Node reaches the directory.
const REGISTRATION_WAIT: Duration = Duration::from_secs(5);
/// Several round trips on a satellite link.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(5);
/// A Node that is replaced within this time keeps its tunnel.
const PRUNE_AFTER: Duration = Duration::from_secs(2);
const CA_CHECK_EVERY: Duration = Duration::from_secs(1);

/// Admits edges, and runs their tunnels.
pub(crate) struct TunnelServer {
    pub tls: Arc<dyn TunnelTls>,
    pub settings: config::Tunnel,
    pub directory: Arc<Directory>,
    pub registry: Arc<Registry>,
    pub relays: Arc<Relays>,
    pub context: Arc<Context>,
    pub pending: Arc<PendingConnections>,
    pub limiter: HandshakeLimiter,
    pub tasks: TaskTracker,
    pub warnings: Throttle,
    /// A separate limit, so that untrusted peers cannot keep real edges' refusals out of the log.
    pub untrusted_warnings: Throttle,
}

impl TunnelServer {
    /// Serves every edge that `listener` accepts.
    pub(crate) async fn accept_from(self: Arc<Self>, listener: Listener) {
        let accepting = async {
            loop {
                let (socket, peer) = listener.accept().await;
                if let Some(slot) = self.pending.admit(self.relays.likely_source(&socket, peer)).await {
                    self.tasks.spawn(self.clone().serve(socket, peer, slot));
                }
            }
        };
        tokio::join!(accepting, self.prune(), self.follow_ca());
    }

    async fn follow_ca(&self) {
        let mut checked = self.tls.generation();
        loop {
            sleep(CA_CHECK_EVERY).await;
            if std::mem::replace(&mut checked, self.tls.generation()) == checked {
                continue;
            }
            for session in self.registry.sessions().iter().filter(|it| !self.tls.trusts(&it.credential.ca_digest)) {
                session.end(TunnelEnd::CaRemoved);
            }
        }
    }

    async fn prune(&self) {
        let mut nodes = self.directory.changes();
        let mut tunnels = self.registry.changes();
        let is_gone = |node: &NodeName| self.directory.node(node.as_str()).is_none();
        loop {
            let mut changed = tokio::select! { changed = nodes.next() => changed, changed = tunnels.next() => changed };
            changed.retain(is_gone);
            if !changed.is_empty() {
                sleep(PRUNE_AFTER).await;
                for node in changed.iter().filter(|node| is_gone(node)) {
                    match self.directory.is_unlabelled_edge(node.as_str()) {
                        true => self.registry.forget(node, TunnelEnd::LabelLost),
                        false => self.registry.forget(node, TunnelEnd::NodeDeleted),
                    }
                }
            }
        }
    }

    /// Ends every tunnel, and drops the backlogs, so that callers hear of the cut before the process exits.
    pub(crate) fn end_all_tunnels(&self) {
        self.context.out_of_time.store(true, Ordering::Relaxed);
        self.registry.sessions().iter().for_each(|session| drop(session.end(TunnelEnd::GatewayStops)));
    }

    /// Ends the tunnels that are idle, so that their edges dial cloudStream.
    pub(crate) fn release_idle_tunnels(&self) {
        for session in self.registry.sessions().iter().filter(|session| session.is_idle()) {
            session.end(TunnelEnd::LeftToCloudStream);
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, peer: SocketAddr, slot: PendingSlot) {
        // Boxed, so that the handshake's state does not weigh on the task for the tunnel's life.
        let Some((mut link, session, _measured)) = Box::pin(self.establish(socket, peer, slot)).await else { return };
        let reason = link.run().await;
        self.registry.retire(&session, reason);
    }

    async fn establish(
        &self,
        socket: TcpStream,
        address: SocketAddr,
        slot: PendingSlot,
    ) -> Option<(Box<Link>, Arc<Session>, Option<Measured>)> {
        let mut peer = Peer { address, relay: None };
        let admitted = tokio::select! {
            admitted = self.admit(socket, &mut peer, &slot) => admitted,
            () = slot.evicted() => return None,
        };
        let (mut tls, greeting, session) = admitted
            .inspect_err(|error| {
                warn_throttled!(self.untrusted_warnings, peer = %peer.address, "tunnel handshake failed: {error:#}");
            })
            .ok()??;
        let installed = match session {
            Ok(session) => {
                slot.admitted();
                self.registry.install(&session).await.map(|()| session).map_err(Rejection::OfEdge)
            }
            Err(rejection) => Err(rejection),
        };
        let response = match &installed {
            Ok(_) => format!(
                "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {}\r\n\r\n",
                greeting.accept_key
            ),
            Err(rejection) => {
                self.report_refusal(&greeting.node, peer.address, rejection);
                "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n".into()
            }
        };
        // An edge that is refused dials every 2 s, and pays for each handshake.
        let meter = self.registry.meter(&greeting.node).filter(|_| !matches!(installed, Err(Rejection::OfStranger(_))));
        let measured = meter.as_ref().and_then(|meter| self.relays.measure(peer, meter));
        let meter = meter.filter(|_| measured.is_none());
        // This fits in the socket's buffer, and the link notices if it failed.
        tls.write_all(response.as_bytes()).await.ok();
        if let (Err(_), Some(meter)) = (&installed, &meter) {
            meter.add(tls.get_ref().0.measure(&mut LinkBytes::new(peer.address)));
        }
        let session = installed.ok()?;
        // The CA may have gone since the certificate was verified, while `follow_ca` could not see this session.
        if !self.tls.trusts(&session.credential.ca_digest) {
            session.end(TunnelEnd::CaRemoved);
        }
        Some((Box::new(Link::new(tls, session.clone(), meter)), session, measured))
    }

    /// `None` for a probe and for a relay's heartbeat. If a relay names the edge, that becomes the `peer`.
    async fn admit(
        &self,
        mut socket: TcpStream,
        peer: &mut Peer,
        slot: &PendingSlot,
    ) -> anyhow::Result<Option<(TlsStream<BatchedSocket>, Greeting, Result<Arc<Session>, Rejection>)>> {
        let limits = &self.context.limits;
        detect_dead_peer(&socket, limits.tunnel_silence * 2);
        SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_LIMIT).ok();
        let hello = async {
            match self.relays.identify(&mut socket, peer.address).await? {
                Ok(Visitor::Edge(edge)) => *peer = edge,
                Ok(Visitor::Heartbeat(relay)) => {
                    self.relays.keep_heartbeat(socket, peer.address, relay);
                    return Ok(None);
                }
                Err(seen) => self.refuse_intermediary(Some(seen))?,
            }
            slot.attribute_to(peer.address.ip());
            let mut first = [0; FIRST_BYTES];
            if socket.peek(&mut first).await? == 0 {
                return Ok(None);
            }
            match Intermediary::by_first_bytes(&first) {
                // Scanners and health checks speak HTTP too, and say nothing about any edge.
                Some(seen @ (Intermediary::PlainHttp | Intermediary::Connect)) if !starts_like_a_greeting(&first) => {
                    bail!(seen)
                }
                seen => self.refuse_intermediary(seen)?,
            }
            anyhow::Ok(Some(LazyConfigAcceptor::new(Acceptor::default(), BatchedSocket::new(socket)).await?))
        };
        let hello = timeout(limits.handshake, hello).await.context("no ClientHello within limits.handshake")??;
        let Some(hello) = hello.filter(|hello| hello.client_hello().server_name() != Some(PROBE_NAME)) else {
            return Ok(None);
        };
        // The time spent waiting for the limiter does not count against the edge.
        slot.protect_for(Duration::from_hours(1));
        let admitting = async {
            // When a fleet redials at once, work for those that have left would make the rest give up too.
            ensure!(!hello.io.peer_has_closed(), "the peer gave up before its turn came");
            slot.protect_for(HANDSHAKE_GRACE);
            let handshake = timeout(limits.handshake, hello.into_stream(self.tls.server_config()?));
            let mut tls = handshake.await.context("TLS took longer than limits.handshake")??;
            let greeting = timeout(limits.request_head, read_greeting(&mut tls))
                .await
                .context("no request within limits.requestHead")??;
            if tls.get_ref().1.peer_certificates().is_none() {
                self.refuse_intermediary(greeting.intermediary.or(Some(Intermediary::EncryptsAgain)))?;
            }
            let session = self.vet(&greeting.node, *peer, &tls).await;
            Ok(Some((tls, greeting, session)))
        };
        self.limiter.run(admitting).await
    }

    fn refuse_intermediary(&self, seen: Option<Intermediary>) -> Result<(), Intermediary> {
        seen.inspect(|intermediary| self.registry.record_intermediary(*intermediary)).map_or(Ok(()), Err)
    }

    async fn vet(
        &self,
        node: &NodeName,
        peer: Peer,
        tls: &TlsStream<BatchedSocket>,
    ) -> Result<Arc<Session>, Rejection> {
        let edge = self.tls.verify(tls.get_ref().1.peer_certificates().unwrap_or_default())?;
        let credential = admit(node, &edge, &self.settings).map_err(Rejection::OfEdge)?;
        let deadline = Instant::now() + REGISTRATION_WAIT;
        while self.directory.node(node.as_str()).is_none() {
            if Instant::now() > deadline {
                let (detail, fix) = match self.directory.is_unlabelled_edge(node.as_str()) {
                    true => (
                        format!("its Node lacks the label {EDGE_LABEL}"),
                        "Put it back with `kubectl label node`".into(),
                    ),
                    false => (
                        "no edge node has that name".into(),
                        format!("Check that its Node exists and has the label {EDGE_LABEL}, or that `nodes:` lists it"),
                    ),
                };
                return Err(Rejection::OfEdge(Diagnosis::new(Code::TunnelRefused, detail).with_fix(fix)));
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(Session::new(node.clone(), peer, credential, self.context.clone()))
    }

    fn report_refusal(&self, node: &NodeName, peer: SocketAddr, rejection: &Rejection) {
        match rejection {
            Rejection::OfEdge(reason) if self.directory.node(node.as_str()).is_some() => {
                self.registry.record_refusal(node, peer.ip(), reason.clone());
            }
            Rejection::OfEdge(reason) if self.warnings.allow() => {
                warn!(%node, "a tunnel from {} was refused: {reason}", peer.ip());
            }
            Rejection::OfEdge(_) => {}
            Rejection::OfStranger(reason) => {
                self.context.metrics.tunnel_events.get_or_create(&[("event", "untrusted")]).inc();
                warn_throttled!(self.untrusted_warnings, %peer, "an untrusted peer was refused a tunnel: {reason}");
            }
        }
    }
}
