//! One captured connection to a node port or a pod port.
//!
//! The caller is anonymous, as it would be at a cloud node's port. So the relay opens a TLS session of its own,
//! proves who it is, and has the gateway switch that session to the caller's bytes.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{Request, StatusCode};
use http_body_util::Empty;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy_buf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::hop::{self, BUFFER, LINGER};
use super::reach::Reached;
use super::routes::Routes;
use crate::config::EDGED_PORT;
use crate::kube::Credentials;
use crate::net::{explain_refusal, read_text};
use crate::nodes::Directory;
use crate::telemetry::printable;
use crate::wire::proxy::ProxyHeader;
use crate::wire::{Address, NodeName, RELAY_PROTOCOL};

/// Longer than the gateway's defaults for a handshake and for the edge's answer, so that its reason comes first.
const OPENING: Duration = Duration::from_secs(45);

pub(super) async fn carry(
    mut caller: TcpStream,
    header: ProxyHeader,
    destination: SocketAddr,
    routes: &Routes,
    credentials: &Credentials,
) -> anyhow::Result<()> {
    // Anything but a clean end resets the caller, even the relay's own exit. A cut must not look like the end of the data.
    caller.set_zero_linger()?;
    let opening = timeout(OPENING, open(header, destination, routes, credentials)).await;
    let (is_clean, outcome) = match opening
        .unwrap_or_else(|_| Err(anyhow!("the gateway did not answer in {OPENING:?}")))
    {
        Ok(gateway) => {
            let copied = copy(&mut caller, TokioIo::new(gateway)).await;
            (copied.inspect_err(|error| debug!("a connection ended: {error}")).is_ok(), Ok(()))
        }
        Err(error) => {
            (explain_refusal(&mut caller, Vec::new(), StatusCode::BAD_GATEWAY, &format!("{error:#}")).await, Err(error))
        }
    };
    if is_clean {
        SockRef::from(&caller).set_linger(None)?;
    }
    outcome
}

async fn open(
    header: ProxyHeader,
    destination: SocketAddr,
    routes: &Routes,
    credentials: &Credentials,
) -> anyhow::Result<Upgraded> {
    let reach = routes.reach.as_ref().context("reach is off")?;
    let Reached { node, path } = reach.resolve(destination).map_err(anyhow::Error::msg)?;
    let listed = routes.directory.node(node.as_str());
    let port = listed.as_ref().and_then(|node| node.kubelet_port).unwrap_or(EDGED_PORT);
    let gateways = routes.gateways_for(listed.as_slice(), port);

    let name = name_in_certificate(&node, &routes.directory).context("the node has no usable address")?;
    let header = ProxyHeader { node: Some(node.clone()), is_from_own_host: true, ..header };
    let socket = hop::connect(&gateways, &header.encode()?).await?;
    let tls = credentials.tls.connect(name, socket).await.with_context(|| {
        format!("the relay cannot verify the gateway as node {node}; if kubelets have a CA of their own, give it with --reach-ca")
    })?;

    let request =
        Request::post(path).header(HOST, node.as_str()).header(CONNECTION, "Upgrade").header(UPGRADE, RELAY_PROTOCOL);
    let request = credentials.sign(request.body(Empty::new())?).await?;
    let (mut requests, connection) = hyper::client::conn::http1::handshake(TokioIo::new(tls)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
    let response = requests.send_request(request).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        let text = read_text(response).await?.1;
        bail!("{}", printable(text.trim().trim_start_matches("edgegate: ")));
    }
    Ok(hyper::upgrade::on(response).await?)
}

/// Kubernetes takes Node names that TLS does not, such as `123`, and some that no certificate gets. Any other address
/// of the node does as well.
fn name_in_certificate(node: &NodeName, directory: &Directory) -> Option<ServerName<'static>> {
    let mut addresses = directory.listing(node.as_str())?.addresses;
    addresses.sort_by_key(|address| *address != Address::Dns(node.clone()));
    addresses.iter().find_map(|address| address.to_string().try_into().ok())
}

/// Either side may close first. The gateway marks a cut by leaving out TLS's own end, which is an error here.
async fn copy(caller: &mut TcpStream, gateway: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let ((from_caller, to_caller), (from_gateway, to_gateway)) = (caller.split(), io::split(gateway));
    let (mut answers, mut requests) = (pin!(pass(from_gateway, to_caller)), pin!(pass(from_caller, to_gateway)));
    tokio::select! {
        answered = &mut answers => {
            answered?;
            // A caller that never closes would keep its place for ever.
            timeout(LINGER, requests).await.ok();
            Ok(())
        }
        requested = &mut requests => match requested {
            Ok(()) => answers.await,
            // If it was the gateway that went, what it sent before that is still due.
            Err(error) => timeout(LINGER, answers).await.unwrap_or(Err(error)),
        },
    }
}

async fn pass(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut to).await?;
    to.shutdown().await
}
