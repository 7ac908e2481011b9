//! The start of a handshake, before the server has chosen its certificate.

use std::io;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::TlsStream;
use super::records::{Records, invalid_data};

/// A ClientHello with a post-quantum key share fits.
const USUAL_SIZE: usize = 2048;

/// A connection whose ClientHello has arrived.
pub(crate) struct ClientHello<Io> {
    pub io: Io,
    pub server_name: Option<String>,
    received: Vec<u8>,
}

impl<Io: AsyncRead + AsyncWrite + Unpin> ClientHello<Io> {
    /// Waits for the ClientHello. rustls refuses one of more than 64 KiB.
    pub(crate) async fn read(mut io: Io) -> io::Result<Self> {
        let mut acceptor = Acceptor::default();
        let mut received = Vec::new();
        loop {
            let before = received.len();
            received.reserve(USUAL_SIZE);
            if io.read_buf(&mut received).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let mut fresh = received.split_at(before).1;
            while !fresh.is_empty() {
                acceptor.read_tls(&mut fresh)?;
                match acceptor.accept() {
                    Ok(None) => {}
                    Ok(Some(accepted)) => {
                        let server_name = accepted.client_hello().server_name().map(str::to_owned);
                        return Ok(Self { io, server_name, received });
                    }
                    Err((error, mut alert)) => {
                        let mut record = Vec::new();
                        alert.write_all(&mut record)?;
                        io.write_all(&record).await.ok();
                        return Err(invalid_data(error));
                    }
                }
            }
        }
    }

    /// Completes the handshake. A failure gives the connection back, so that it can be closed in order.
    pub(crate) async fn accept(self, config: Arc<ServerConfig>) -> Result<TlsStream<Io>, (io::Error, Io)> {
        // An `Acceptor` leads only to a buffered connection, so ours reads the same bytes again.
        match Records::new(config) {
            Ok(records) => TlsStream::handshake(self.io, records, self.received).await,
            Err(error) => Err((error, self.io)),
        }
    }
}
