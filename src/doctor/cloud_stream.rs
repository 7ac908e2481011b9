//! Whether cloudStream can be reached past the relays' steering, and whose tunnels it holds.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::future::join_all;
use http::StatusCode;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::probe::handshake;
use crate::config::EDGED_PORT;
use crate::kube::StreamPorts;
use crate::local::fetch;
use crate::wire::tunnel::PROBE_NAME;

const PATIENCE: Duration = Duration::from_secs(3);

/// A cloudStream that can be reached.
#[derive(Debug)]
pub(super) struct OpenCloudStream {
    pub address: SocketAddr,
    /// Of the nodes that were asked for, those that it served to an anonymous caller.
    pub holds: Vec<String>,
}

impl OpenCloudStream {
    pub(super) async fn find(cloudcore: IpAddr, ports: StreamPorts, nodes: &[String]) -> Option<Self> {
        let address = SocketAddr::new(cloudcore, ports.tunnel);
        cloud_stream_answers(address).await.then_some(())?;
        let asked = nodes.iter().map(async |node| {
            let served = timeout(PATIENCE, serves(SocketAddr::new(cloudcore, ports.kubelet), node)).await;
            matches!(served, Ok(Ok(true))).then(|| node.clone())
        });
        Some(Self { address, holds: join_all(asked).await.into_iter().flatten().collect() })
    }
}

/// Says whether anything but a gateway shows a certificate at a tunnel port. A gateway hangs up on `PROBE_NAME`.
pub(crate) async fn cloud_stream_answers(tunnel_port: SocketAddr) -> bool {
    let probing = async { handshake(TcpStream::connect(tunnel_port).await?, ServerName::try_from(PROBE_NAME)?).await };
    matches!(timeout(PATIENCE, probing).await, Ok(Ok(_)))
}

/// cloudStream never forgets a tunnel that has ended, and answers 200 for it too, but with nothing.
async fn serves(kubelet_port: SocketAddr, node: &str) -> anyhow::Result<bool> {
    let tls = handshake(TcpStream::connect(kubelet_port).await?, kubelet_port.ip().into()).await?;
    let (status, text) = fetch(tls, &format!("{node}:{EDGED_PORT}"), "/metrics/resource").await?;
    Ok(status == StatusCode::OK && !text.is_empty())
}
