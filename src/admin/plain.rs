//! Plain HTTP for probes and for loopback: one request a connection, within a deadline.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::https::Body;
use crate::net::PendingConnections;

/// With these, a flood of 5,000 idle connections a second delays no probe.
const CONNECTIONS: usize = 512;
const GRACE: Duration = Duration::from_millis(100);
const MAX_HEAD: usize = 16 << 10;

/// Answers each request with what a function returns for it.
pub(crate) struct PlainServer<Respond> {
    respond: Arc<Respond>,
    deadline: Duration,
    pending: Arc<PendingConnections>,
}

impl<Respond, Responding> PlainServer<Respond>
where
    Respond: Fn(Request<()>) -> Responding + Send + Sync + 'static,
    Responding: Future<Output = Response<Body>> + Send + 'static,
{
    /// Makes a server whose connections last `deadline` at most.
    pub(crate) fn new(deadline: Duration, respond: Respond) -> Self {
        Self { respond: Arc::new(respond), deadline, pending: PendingConnections::new(CONNECTIONS, GRACE) }
    }

    /// Serves one connection, in a task of its own.
    pub(crate) async fn spawn(&self, socket: TcpStream, peer: SocketAddr) {
        let Some(slot) = self.pending.admit(peer.ip()).await else { return };
        let respond = self.respond.clone();
        let deadline = self.deadline;
        let service = service_fn(move |request: Request<Incoming>| respond(request.map(drop)).map(Ok::<_, Infallible>));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_HEAD)
            .serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move {
            tokio::select! {
                _ = tokio::time::timeout(deadline, connection) => {}
                () = slot.evicted() => {}
            }
        });
    }
}
