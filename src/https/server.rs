//! From an accepted socket to HTTP requests: the certificate, the handshake and their limits.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::PassOn;
use super::credentials::ClientCertificate;
use super::origin::Origin;
use super::socket::{CallerSocket, linger, resets_after};
use super::{Caller, Context, Handler, Hello, ServingCertificate, http1, http2};
use crate::net::{
    ClientHello, Listener, PendingConnections, PendingSlot, TlsStream, bound_kernel_buffers, detect_dead_peer,
};
use crate::nodes::Claim;
use crate::pki::{HTTP_1, HTTP_2, Summary, server_config};
use crate::telemetry::{Asked, AuditRecord, Ending, Metrics, Throttle, warn_throttled};
use crate::tunnel::Visit;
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

/// A caller at this address was not refused, but there is nothing to show it yet.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct NoCertificate(SocketAddr, String);

struct Handshake {
    tls: TlsStream<TcpStream>,
    origin: Origin,
    claims: Vec<Claim>,
    visit: Option<Visit>,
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
            "HTTP/2" => Box::pin(http2::serve(socket, caller, handler)).await,
            _ => Box::pin(http1::serve(socket, caller, handler)).await,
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
        let Handshake { tls, origin, claims, visit } =
            handshake.inspect_err(|error| self.report_failure(peer, error)).ok()?;
        bound_kernel_buffers(&tls.io, self.context.limits.stream_buffer.in_memory());
        detect_dead_peer(&tls.io, self.context.limits.caller_silence);
        let certificate =
            tls.session().peer_certificates().map(|chain| ClientCertificate::verify(chain, &self.context.trust));
        if let Some(Err(rejection)) = &certificate {
            warn_throttled!(self.warnings, %peer, "{rejection}");
        }
        let caller = Arc::new(Caller {
            peer,
            source: origin.source,
            relays: origin.relays,
            claims,
            slot,
            context: self.context.clone(),
            certificate,
            protocol: if tls.session().alpn_protocol() == Some(HTTP_2) { "HTTP/2" } else { "HTTP/1.1" },
            admitted: Mutex::default(),
            visit: Mutex::new(visit),
            has_asked: CancellationToken::new(),
        });
        Some((CallerSocket::new(tls), caller))
    }

    /// `None` for a peer that closes without a word, as port probes do, for a relay's notice, and for a connection
    /// that is passed on.
    async fn handshake(
        &self,
        mut socket: TcpStream,
        peer: SocketAddr,
        slot: &PendingSlot,
        handler: &impl Handler,
    ) -> anyhow::Result<Option<Handshake>> {
        let Context { insiders, limits, stand_in, .. } = &*self.context;
        let deadline = Instant::now() + limits.handshake;
        let hello = async {
            let Some(origin) = Origin::read(&mut socket, peer, &self.context).await? else {
                return Ok(None);
            };
            slot.attribute_to(origin.source.ip());
            let mut first = [0; FIRST_BYTES];
            if socket.peek(&mut first).await? == 0 {
                return Ok(None);
            }
            if let Some(intermediary) = Intermediary::by_first_bytes(&first) {
                bail!("it sent no TLS: {intermediary}");
            }
            let start = ClientHello::read(socket).await;
            Ok(Some((origin, start.context("it sent no usable TLS 1.2 or 1.3 ClientHello")?)))
        };
        let hello = timeout_at(deadline, hello).await.context("no ClientHello within limits.handshake")?;
        let Some((origin, start)) = hello? else { return Ok(None) };
        slot.protect_for(HANDSHAKE_GRACE);

        let hello = Hello { server_name: start.server_name.as_deref(), origin: &origin, insiders };
        let chosen = timeout_at(deadline, handler.certificate(hello)).await;
        let ServingCertificate { key, because, claims, visit } =
            match chosen.unwrap_or_else(|_| Err(anyhow!("the issuer gave no certificate within limits.handshake"))) {
                Err(error) if error.is::<PassOn>() => {
                    start.io.try_write(&[TRY_ANOTHER_GATEWAY]).ok();
                    return Ok(None);
                }
                chosen => chosen.map_err(|error| NoCertificate(origin.source, format!("{error:#}")))?,
            };

        let finishing = timeout_at(deadline, start.accept(server_config(key.clone(), &[HTTP_2, HTTP_1])?));
        let finished = finishing.await;
        if let Some(finished) = finished.as_ref().ok().filter(|_| Arc::ptr_eq(&key, &stand_in.key)) {
            stand_in.note(origin.source.ip(), finished.as_ref().err().map(|(error, _)| error));
        }
        let failure = match finished {
            Ok(Ok(tls)) => return Ok(Some(Handshake { tls, origin, claims, visit })),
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
        Err(anyhow!("{failure}. It was shown {shown}, because {because}{}", source.unwrap_or_default()))
    }

    fn report_failure(&self, peer: SocketAddr, error: &anyhow::Error) {
        warn_throttled!(self.warnings, %peer, "TLS handshake failed: {error:#}");
        let unsigned = error.downcast_ref::<NoCertificate>();
        let ending = if unsigned.is_some() { Ending::Failed } else { Ending::Refused };
        self.context.audit.write(&AuditRecord {
            peer: Some(peer),
            claimed_source: unsigned.map(|it| it.0).filter(|source| *source != peer),
            is_routine: unsigned.is_some(),
            asked: Asked::route("handshake"),
            ending: ending(format!("{error:#}")),
            ..AuditRecord::default()
        });
    }
}
