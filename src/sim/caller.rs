//! A client that dials as the API server does, with verification on.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Identity;
use super::edge::connect_from;
use crate::tls::{Summary, provider};
use crate::wire::pem::certificates;
use crate::wire::proxy::ProxyHeader;

/// How a caller names the node that it wants.
#[derive(Clone, Copy, Debug)]
pub enum Dial<'a> {
    /// A name travels as SNI. An IP address does not, as after a DNAT on another host.
    Host(&'a str),
    /// Behind a PROXY header, as from the relay.
    Relayed(SocketAddr),
}

/// A client of the kubelet port.
#[derive(Clone)]
pub struct Caller {
    pub gateway: SocketAddr,
    /// The address to dial from, if not the kernel's choice.
    pub source: Option<Ipv4Addr>,
    /// The PROXY headers that go before TLS.
    headers: Vec<u8>,
    tls: Arc<ClientConfig>,
}

impl Caller {
    /// Makes a caller that trusts `ca`.
    pub fn new(gateway: SocketAddr, ca: &str, identity: Option<&Identity>) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(ca.as_bytes())?);
        let builder = ClientConfig::builder_with_provider(provider().clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match identity.map(Identity::parse).transpose()? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        };
        config.resumption = rustls::client::Resumption::disabled();
        Ok(Self { gateway, source: None, headers: Vec::new(), tls: Arc::new(config) })
    }

    /// Has it accept any certificate, and show none of its own.
    #[cfg(feature = "internals")]
    pub fn verifying_nothing(self) -> anyhow::Result<Self> {
        let mut config = crate::tls::inspecting_client()?.with_no_client_auth();
        config.resumption = rustls::client::Resumption::disabled();
        Ok(Self { tls: Arc::new(config), ..self })
    }

    /// Returns the same caller, offering these protocols by ALPN.
    #[cfg(feature = "internals")]
    #[must_use]
    pub fn offering(mut self, protocols: &[&str]) -> Self {
        Arc::make_mut(&mut self.tls).alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
        self
    }

    /// Returns the same caller, behind one more relay.
    #[cfg(feature = "internals")]
    pub fn behind(mut self, header: &ProxyHeader) -> anyhow::Result<Self> {
        self.headers.extend(header.encode()?);
        Ok(self)
    }

    /// Returns the same caller, with verification off.
    #[cfg(feature = "internals")]
    pub fn trusting_anyone(mut self) -> anyhow::Result<Self> {
        let identity = self.tls.client_auth_cert_resolver.clone();
        self.tls = Arc::new(crate::tls::inspecting_client()?.with_client_cert_resolver(identity));
        Ok(self)
    }

    /// Connects, and completes TLS.
    pub async fn handshake(&self, dial: Dial<'_>) -> anyhow::Result<TlsStream<TcpStream>> {
        let mut socket = connect_from(self.source, self.gateway).await?;
        socket.write_all(&self.headers).await?;
        let name = match dial {
            Dial::Host(host) => ServerName::try_from(host.to_owned())?,
            Dial::Relayed(destination) => {
                socket
                    .write_all(
                        &ProxyHeader { is_from_own_host: true, ..ProxyHeader::between(destination, destination) }
                            .encode()?,
                    )
                    .await?;
                destination.ip().into()
            }
        };
        Ok(TlsConnector::from(self.tls.clone()).connect(name, socket).await?)
    }

    /// Opens an HTTP connection.
    pub async fn connect(&self, dial: Dial<'_>) -> anyhow::Result<Connection> {
        let tls = self.handshake(dial).await?;
        let leaf = tls.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let certificate = leaf.and_then(|leaf| Summary::of(leaf)).context("no certificate")?;
        let (requests, connection) = handshake(TokioIo::new(tls)).await?;
        tokio::spawn(connection.with_upgrades());
        let host = match dial {
            Dial::Host(host) if host.contains(':') => format!("[{host}]:10351"),
            Dial::Host(host) => format!("{host}:10351"),
            Dial::Relayed(destination) => destination.to_string(),
        };
        Ok(Connection { certificate, host, requests })
    }

    /// Fetches one path over a new connection.
    pub async fn get(&self, dial: Dial<'_>, path: &str) -> anyhow::Result<Page> {
        self.connect(dial).await?.get(path, &[]).await
    }
}

/// An HTTP connection to the kubelet port.
pub struct Connection {
    pub certificate: Summary,
    host: String,
    requests: SendRequest<Empty<Bytes>>,
}

/// A whole response.
#[derive(Debug)]
pub struct Page {
    pub status: StatusCode,
    #[cfg(feature = "internals")]
    pub headers: http::HeaderMap,
    pub text: String,
}

impl Page {
    /// Reads a response to its end.
    pub async fn read(response: Response<Incoming>) -> anyhow::Result<Self> {
        let (head, body) = response.into_parts();
        Ok(Self {
            status: head.status,
            #[cfg(feature = "internals")]
            headers: head.headers,
            text: String::from_utf8_lossy(&body.collect().await?.to_bytes()).into(),
        })
    }
}

impl Connection {
    /// Sends a request, and returns once the response's head is there.
    pub async fn send(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
    ) -> anyhow::Result<Response<Incoming>> {
        let request = Request::builder().method(method).uri(path).header("Host", &self.host);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        self.requests.ready().await?;
        Ok(self.requests.send_request(request.body(Empty::new())?).await?)
    }

    /// Fetches one path.
    pub async fn get(&mut self, path: &str, headers: &[(&str, &str)]) -> anyhow::Result<Page> {
        Page::read(self.send("GET", path, headers).await?).await
    }
}
