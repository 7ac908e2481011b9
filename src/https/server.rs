//! From an accepted socket to HTTP requests: the certificate, the handshake and their limits.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use parking_lot::Mutex;
use rustls::server::Acceptor;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::caller::Protocol;
use super::credentials::ClientCertificate;
use super::origin::Origin;
use super::socket::{CallerSocket, linger, resets_after};
use super::{Caller, Context, Handler, Hello, NoCertificate, ServingCertificate, http1, http2};
use crate::net::{Listener, PendingConnections, PendingSlot, bound_kernel_buffers, detect_dead_peer};
use crate::nodes::Claim;
use crate::telemetry::{Asked, AuditRecord, Ending, Metrics, Throttle, warn_throttled};
use crate::tls::{HTTP_1, HTTP_2, Summary, server_config};
use crate::tunnel::TunnelHold;
use crate::wire::opening::{FIRST_BYTES, Intermediary};
use crate::wire::proxy::TRY_ANOTHER_GATEWAY;

/// How long a handshake is safe from being closed to make room. A second is ample within the cloud.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(1);

/// The HTTPS server under the kubelet port and the admin port.
pub(crate) struct HttpsServer {
    context: Arc<Context>,
    pending: Arc<PendingConnections>,
    warnings: Throttle,
}

/// Why a connection got no further than its TLS handshake.
#[derive(Debug, thiserror::Error)]
enum HandshakeFailure {
    /// The caller was not refused, but there is nothing to show it yet.
    #[error("{why}")]
    NoCertificate { caller: SocketAddr, why: String },
    #[error("{0:#}")]
    Refused(#[from] anyhow::Error),
}

struct Handshake {
    tls: TlsStream<TcpStream>,
    origin: Origin,
    claims: Vec<Claim>,
    hold: Option<TunnelHold>,
}

impl HttpsServer {
    /// Makes a server whose new connections count in `pending`.
    pub(crate) fn new(context: Context, pending: Arc<PendingConnections>) -> Arc<Self> {
        Arc::new(Self { context: Arc::new(context), pending, warnings: Throttle::default() })
    }

    /// Serves every connection that `listener` accepts.
    pub(crate) async fn accept_from(self: Arc<Self>, listener: Listener, handler: Arc<impl Handler>) {
        loop {
            let (socket, peer) = listener.accept().await;
            self.spawn(socket, peer, handler.clone()).await;
        }
    }

    /// Serves one connection, in a task of its own.
    pub(crate) async fn spawn(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr, handler: Arc<impl Handler>) {
        let source = Origin::likely_source(&socket, peer, &self.context.insiders);
        let Some(slot) = self.pending.admit(source).await else { return };
        let server = self.clone();
        let slot = Arc::new(slot);
        self.context.tasks.spawn(async move {
            tokio::select! {
                () = server.serve(socket, peer, slot.clone(), handler) => {}
                () = slot.evicted() => debug!(%peer, "closed to make room: no request of its was authorized"),
            }
        });
    }

    async fn serve(&self, socket: TcpStream, peer: SocketAddr, slot: Arc<PendingSlot>, handler: Arc<impl Handler>) {
        // Each step is boxed, so that a connection holds the state of only the one that it is in.
        let Some((socket, caller)) = Box::pin(self.establish(socket, peer, slot, &*handler)).await else { return };
        let served = match caller.protocol {
            Protocol::Http2 => Box::pin(http2::serve(socket, caller, handler)).await,
            Protocol::Http1 => Box::pin(http1::serve(socket, caller, handler)).await,
        };
        if let Err(error) = served {
            debug!(%peer, "connection ended: {error}");
        }
    }

    async fn establish(
        &self,
        socket: TcpStream,
        peer: SocketAddr,
        slot: Arc<PendingSlot>,
        handler: &impl Handler,
    ) -> Option<(CallerSocket, Arc<Caller>)> {
        let handshake = self.context.draining.run_until_cancelled(self.handshake(socket, peer, &slot, handler));
        let handshake = handshake.await?.transpose()?;
        Metrics::count_result(&self.context.metrics.handshakes, &handshake);
        let Handshake { tls, origin, claims, hold } =
            handshake.inspect_err(|error| self.report_failure(peer, error)).ok()?;
        let (socket, session) = tls.get_ref();
        bound_kernel_buffers(socket, self.context.limits.stream_buffer.in_memory());
        detect_dead_peer(socket, self.context.limits.caller_silence);
        let certificate =
            session.peer_certificates().map(|chain| ClientCertificate::verify(chain, &self.context.trust));
        if let Some(Err(rejection)) = &certificate {
            warn_throttled!(self.warnings, %peer, "{rejection}");
        }
        let caller = Arc::new(Caller {
            peer,
            source: origin.source,
            can_be_passed_on: origin.can_be_passed_on(),
            has_been_answered: false.into(),
            relays: origin.relays,
            claims,
            slot,
            context: self.context.clone(),
            certificate,
            protocol: if session.alpn_protocol() == Some(HTTP_2) { Protocol::Http2 } else { Protocol::Http1 },
            admitted: Mutex::default(),
            hold: Mutex::new(hold),
            has_asked: CancellationToken::new(),
        });
        Some((CallerSocket::new(tls), caller))
    }

    /// `None` for a peer that closes without a word, as port probes do, for a relay's notice, and for a connection
    /// that is passed on.
    async fn handshake(
        &self,
        socket: TcpStream,
        peer: SocketAddr,
        slot: &PendingSlot,
        handler: &impl Handler,
    ) -> Result<Option<Handshake>, HandshakeFailure> {
        let Context { insiders, limits, stand_in, .. } = &*self.context;
        let deadline = Instant::now() + limits.handshake;
        let hello = timeout_at(deadline, self.read_hello(socket, peer, slot)).await;
        let Some((origin, start)) = hello.context("no ClientHello within limits.handshake")?? else { return Ok(None) };
        slot.protect_for(HANDSHAKE_GRACE);

        let server_name = start.client_hello().server_name().map(str::to_owned);
        let hello = Hello { server_name: server_name.as_deref(), origin: &origin, insiders };
        let unavailable = |why| HandshakeFailure::NoCertificate { caller: origin.source, why };
        let ServingCertificate { key, because, claims, hold } =
            match timeout_at(deadline, handler.certificate(hello)).await {
                Ok(Ok(chosen)) => chosen,
                Ok(Err(NoCertificate::PassOn)) => {
                    start.io.try_write(&[TRY_ANOTHER_GATEWAY]).ok();
                    return Ok(None);
                }
                Ok(Err(NoCertificate::Unavailable(why))) => return Err(unavailable(why)),
                Err(_) => return Err(unavailable("the issuer gave no certificate within limits.handshake".into())),
            };

        let config = server_config(key.clone(), &[HTTP_2, HTTP_1]).context("TLS cannot be set up")?;
        let finished = timeout_at(deadline, start.into_stream(config).into_fallible()).await;
        if let Some(finished) = finished.as_ref().ok().filter(|_| Arc::ptr_eq(&key, &stand_in.key)) {
            stand_in.note(origin.source.ip(), finished.as_ref().err().map(|(error, _)| error));
        }
        let failure = match finished {
            Ok(Ok(tls)) => return Ok(Some(Handshake { tls, origin, claims, hold })),
            Ok(Err((error, socket))) => {
                if !resets_after(&error, &socket) {
                    linger(socket).await;
                }
                error.to_string()
            }
            Err(_) => "it did not finish within limits.handshake".into(),
        };
        let shown = key.cert.first().map(|leaf| Summary::describe(leaf)).unwrap_or_default();
        let source = (origin.source != peer).then(|| format!(". A relay carries it for {}", origin.source));
        Err(anyhow!("{failure}. It was shown {shown}, because {because}{}", source.unwrap_or_default()).into())
    }

    async fn read_hello(
        &self,
        mut socket: TcpStream,
        peer: SocketAddr,
        slot: &PendingSlot,
    ) -> anyhow::Result<Option<(Origin, StartHandshake<TcpStream>)>> {
        let Some(origin) = Origin::read(&mut socket, peer, &self.context).await? else { return Ok(None) };
        slot.attribute_to(origin.source.ip());
        let mut first = [0; FIRST_BYTES];
        if socket.peek(&mut first).await? == 0 {
            return Ok(None);
        }
        if let Some(intermediary) = Intermediary::by_first_bytes(&first) {
            bail!("it sent no TLS: {intermediary}");
        }
        let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await;
        Ok(Some((origin, start.context("it sent no usable TLS 1.2 or 1.3 ClientHello")?)))
    }

    fn report_failure(&self, peer: SocketAddr, failure: &HandshakeFailure) {
        warn_throttled!(self.warnings, %peer, "TLS handshake failed: {failure}");
        let record = AuditRecord { peer: Some(peer), asked: Asked::route("handshake"), ..AuditRecord::default() };
        self.context.audit.write(&match failure {
            HandshakeFailure::NoCertificate { caller, why } => AuditRecord {
                claimed_source: Some(*caller).filter(|caller| *caller != peer),
                is_routine: true,
                ending: Ending::Failed(why.clone()),
                ..record
            },
            HandshakeFailure::Refused(_) => AuditRecord { ending: Ending::Refused(failure.to_string()), ..record },
        });
    }
}
