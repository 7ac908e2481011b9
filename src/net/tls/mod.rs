//! The server's side of TLS, with no buffer while a connection is idle.
//!
//! tokio-rustls keeps 4 KiB for each connection, which is over a third of an idle tunnel. So this drives rustls's
//! unbuffered API.

mod hello;
mod records;
mod stream;
#[cfg(test)]
mod tests;

pub(crate) use hello::ClientHello;
pub(crate) use stream::TlsStream;
