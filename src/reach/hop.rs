//! One captured connection to a node port or a pod port.
//!
//! The caller is anonymous, as it would be at a cloud node's port. So the relay opens a TLS session of its own,
//! proves who it is, and has the gateway switch that session to the caller's bytes.
//!
//! The relay names the node in the PROXY header, and verifies the gateway as that node. It then sends a POST for
//! `/relay/ports/PORT` or `/relay/pods/NAMESPACE/POD/PORT`, with its token and `Upgrade: edgegate-relay/1`. The
//! caller's bytes follow the 101.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{Request, StatusCode};
use http_body_util::Empty;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use rustls::InvalidMessage;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::ReachAddresses;
use super::addresses::Reached;
use crate::kube::Credentials;
use crate::local::read_text;
use crate::net::{self, explain_refusal};
use crate::nodes::Directory;
use crate::telemetry::printable;
use crate::wire::{Address, NodeName, RELAY_PROTOCOL};

/// Longer than the gateway's defaults for a handshake and for the edge's answer, so that its reason comes first.
const OPENING: Duration = Duration::from_secs(45);
/// How long one side may stay open after the other has closed.
const LINGER: Duration = Duration::from_secs(5);
/// How long the gateways are asked in turn. An edge that has lost its gateway finds another in that time.
const SEEKING: Duration = Duration::from_secs(8);
const NEXT_TRY: Duration = Duration::from_millis(200);

/// Which try a dial is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    /// So many tries have failed before it.
    After(usize),
    /// The gateway must answer it, and say what is wrong.
    Last,
}

/// Carries a connection that was captured on its way to `destination`. `dial` connects to a node's gateway.
pub(crate) async fn carry_to_gateway<Dialling: Future<Output = anyhow::Result<TcpStream>>>(
    mut caller: TcpStream,
    destination: SocketAddr,
    addresses: &ReachAddresses,
    credentials: &Credentials,
    dial: impl Fn(NodeName, Turn) -> Dialling,
) -> anyhow::Result<()> {
    // Anything but a clean end resets the caller, even the relay's own exit. A cut must not look like the end of the data.
    caller.set_zero_linger()?;
    let opening = async {
        let Reached { node, path } = addresses.resolve(destination)?;
        let name = name_in_certificate(&node, &addresses.directory).context("the node has no usable address")?;
        let (began, mut tries) = (Instant::now(), 0);
        let tls = loop {
            let turn = if began.elapsed() < SEEKING { Turn::After(tries) } else { Turn::Last };
            match dial(node.clone(), turn).await {
                Ok(socket) => match credentials.tls.connect(name.clone(), socket).await {
                    Err(error) if turn != Turn::Last && is_turned_away(&error) => {}
                    tls => break tls,
                },
                Err(error) if turn == Turn::Last => return Err(error),
                Err(_) => {}
            }
            tries += 1;
            sleep(NEXT_TRY).await;
        };
        let tls = tls.with_context(|| {
            format!("the relay cannot verify the gateway as node {node}; if kubelets have a CA of their own, give it with --reach-ca")
        })?;
        open(tls, &node, path, credentials).await
    };
    let opened =
        timeout(OPENING, opening).await.map_err(|_| anyhow!("the gateway did not answer in {OPENING:?}")).flatten();
    let (is_clean, outcome) = match opened {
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

/// The gateway has just exited, or has passed the connection on, with a byte that begins no TLS record.
fn is_turned_away(error: &io::Error) -> bool {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)) => true,
        _ => matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset),
    }
}

async fn open(
    tls: tokio_rustls::client::TlsStream<TcpStream>,
    node: &NodeName,
    path: String,
    credentials: &Credentials,
) -> anyhow::Result<Upgraded> {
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
    let (from_caller, to_caller) = caller.split();
    let (from_gateway, to_gateway) = io::split(gateway);
    let mut answers = pin!(pass(from_gateway, to_caller));
    let mut requests = pin!(pass(from_caller, to_gateway));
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

async fn pass(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    net::copy(&mut from, &mut to).await?;
    to.shutdown().await
}
