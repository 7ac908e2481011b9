//! Looking at whatever answers on a kubelet port, with no credentials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::net::fetch;
use crate::nodes::NodeName;
use crate::pki::{Summary, inspecting_client};

const STEP: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub enum Probe {
    Unreachable(String),
    NoHandshake,
    Answered { certificate: Box<Summary>, is_edgegate: bool, wants_credentials: bool },
}

impl Probe {
    pub async fn of(address: SocketAddr, server_name: Option<&NodeName>) -> Self {
        match timeout(STEP, TcpStream::connect(address)).await {
            Ok(Ok(socket)) => {
                timeout(STEP, converse(socket, address, server_name)).await.ok().flatten().unwrap_or(Self::NoHandshake)
            }
            Ok(Err(error)) => Self::Unreachable(error.to_string()),
            Err(_) => Self::Unreachable(format!("no answer in {STEP:?}")),
        }
    }

    pub fn certificate(&self) -> Option<&Summary> {
        if let Self::Answered { certificate, .. } = self { Some(certificate) } else { None }
    }
}

async fn converse(socket: TcpStream, address: SocketAddr, server_name: Option<&NodeName>) -> Option<Probe> {
    let name = server_name.and_then(|name| ServerName::try_from(name.to_string()).ok()).unwrap_or(address.ip().into());
    let tls = TlsConnector::from(Arc::new(inspecting_client().ok()?.with_no_client_auth()))
        .connect(name, socket)
        .await
        .ok()?;
    let certificate = Box::new(Summary::of(tls.get_ref().1.peer_certificates()?.first()?)?);
    // A server that insists on a client certificate ends the connection here.
    let (status, text) = fetch(tls, "/healthz").await.unwrap_or((StatusCode::UNAUTHORIZED, String::new()));
    let wants_credentials = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    Some(Probe::Answered { certificate, is_edgegate: text.starts_with("edgegate:"), wants_credentials })
}
