//! Looking at whatever answers on a kubelet port, with no credentials.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::local::fetch;
use crate::tls::{OUTSIDER_NAMES, STAND_IN_NAMES, Summary, inspecting_client};
use crate::wire::NodeName;

const STEP: Duration = Duration::from_secs(3);

/// What answers at an address.
#[derive(Debug)]
pub(crate) enum Probe {
    Closed,
    Unreachable(String),
    NoHandshake,
    Answered { certificate: Box<Summary>, is_edgegate: bool, wants_credentials: bool },
}

impl Probe {
    /// Connects to `address`, and asks for its health.
    pub(crate) async fn of(address: SocketAddr, server_name: Option<&NodeName>) -> Self {
        let socket = match timeout(STEP, TcpStream::connect(address)).await {
            Ok(Ok(socket)) => socket,
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => return Self::Closed,
            Ok(Err(error)) => return Self::Unreachable(error.to_string()),
            Err(_) => return Self::Unreachable(format!("no answer in {STEP:?}")),
        };
        timeout(STEP, converse(socket, address, server_name)).await.ok().flatten().unwrap_or(Self::NoHandshake)
    }

    /// Returns why no connection could be made.
    pub(crate) fn failure(&self) -> Option<&str> {
        match self {
            Self::Closed => Some("connection refused"),
            Self::Unreachable(error) => Some(error),
            Self::NoHandshake | Self::Answered { .. } => None,
        }
    }

    /// Returns the certificate that was shown, unless it is the one for outsiders or the stand-in.
    pub(crate) fn certificate(&self) -> Option<&Summary> {
        let Self::Answered { certificate, .. } = self else { return None };
        let unsigned = [OUTSIDER_NAMES, STAND_IN_NAMES].concat();
        let is_unsigned = certificate.addresses.iter().any(|name| unsigned.contains(&name.to_string().as_str()));
        (!is_unsigned).then_some(certificate)
    }
}

/// TLS with whoever answers, whatever its certificate.
pub(super) async fn handshake(socket: TcpStream, name: ServerName<'static>) -> anyhow::Result<TlsStream<TcpStream>> {
    Ok(TlsConnector::from(Arc::new(inspecting_client()?.with_no_client_auth())).connect(name, socket).await?)
}

async fn converse(socket: TcpStream, address: SocketAddr, server_name: Option<&NodeName>) -> Option<Probe> {
    let name = server_name.and_then(|name| ServerName::try_from(name.to_string()).ok()).unwrap_or(address.ip().into());
    let tls = handshake(socket, name).await.ok()?;
    let certificate = Box::new(Summary::of(tls.get_ref().1.peer_certificates()?.first()?)?);
    // A server that insists on a client certificate ends the connection here.
    let (status, text) = fetch(tls, "localhost", "/healthz").await.unwrap_or((StatusCode::UNAUTHORIZED, String::new()));
    let wants_credentials = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    Some(Probe::Answered { certificate, is_edgegate: text.starts_with("edgegate:"), wants_credentials })
}
