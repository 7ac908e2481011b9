//! What the relay tells a gateway about itself, in the PROXY header of each connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use tracing::warn;

use crate::local::is_local_address;
use crate::wire::proxy::Notice;
use crate::wire::proxy::{ProxyHeader, RelayId};

/// A kubelet replaces a token minutes before it expires.
const READ_EVERY: Duration = Duration::from_secs(30);

pub(super) struct Introduction {
    id: RelayId,
    token_file: Option<PathBuf>,
    token: ArcSwapOption<String>,
}

impl Introduction {
    pub(super) async fn new(token_file: Option<PathBuf>) -> anyhow::Result<Arc<Self>> {
        let introduction = Self { id: RelayId(fastrand::u64(..)), token_file, token: ArcSwapOption::empty() };
        introduction.read_token().await.map(|()| Arc::new(introduction))
    }

    pub(super) async fn follow_token(self: Arc<Self>) {
        loop {
            tokio::time::sleep(READ_EVERY).await;
            if let Err(error) = self.read_token().await {
                warn!("{error:#}");
            }
        }
    }

    async fn read_token(&self) -> anyhow::Result<()> {
        let Some(path) = &self.token_file else { return Ok(()) };
        let token = tokio::fs::read_to_string(path).await;
        let token = token.with_context(|| format!("cannot read {}; check --token-file", path.display()))?;
        self.token.store(Some(Arc::new(token.trim().into())));
        Ok(())
    }

    /// With no `destination`, the caller dialled the gateway itself.
    pub(super) fn of_caller(&self, peer: SocketAddr, destination: Option<SocketAddr>) -> ProxyHeader {
        let nowhere: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        ProxyHeader {
            addresses: Some((peer, destination.unwrap_or((nowhere, 0).into()))),
            is_from_own_host: is_local_address(peer.ip()),
            ..self.of_relay()
        }
    }

    pub(super) fn notice(&self, notice: Notice) -> ProxyHeader {
        ProxyHeader { notice: Some(notice), ..self.of_relay() }
    }

    /// At the tunnel port, this asks for the heartbeat.
    pub(super) fn of_relay(&self) -> ProxyHeader {
        ProxyHeader { relay: Some(self.id), token: self.token.load().as_deref().cloned(), ..ProxyHeader::default() }
    }
}
