//! Who is behind a connection, and what they dialled, going by the kernel and by the relays on the way.

use std::net::{IpAddr, SocketAddr};

use anyhow::ensure;
use tokio::net::TcpStream;

use super::Context;
use crate::auth::Insiders;
use crate::local::is_local_address;
use crate::net::{original_destination, peek_proxy_header, read_proxy_header};
use crate::wire::NodeName;
use crate::wire::proxy::{RelayId, canonical};

/// A relay on a host that is no Node dials a steered port, where another relay takes the connection.
const MAX_RELAYS: usize = 2;

/// Where a connection came from, and where it was going.
pub(crate) struct Origin {
    /// The caller's own end, which is the peer unless that is a relay.
    pub source: SocketAddr,
    pub destination: Option<SocketAddr>,
    pub node: Option<NodeName>,
    /// The caller is on the gateway's host or on a relay's.
    pub(super) is_on_own_host: bool,
    pub(super) relays: Vec<RelayId>,
    is_last_try: bool,
}

impl Origin {
    /// `None` for a relay's notice that it is stopping, which goes to `departures`.
    pub(super) async fn read(
        socket: &mut TcpStream,
        peer: SocketAddr,
        context: &Context,
    ) -> anyhow::Result<Option<Self>> {
        let Context { insiders, gatekeeper, departures, .. } = context;
        let mut origin = Self {
            source: peer,
            destination: original_destination(socket),
            node: None,
            is_on_own_host: is_own(socket, peer),
            relays: Vec::new(),
            is_last_try: false,
        };
        for hop in 0..MAX_RELAYS {
            let Some(header) = read_proxy_header(socket).await? else { break };
            let sender = origin.source.ip();
            ensure!(
                origin.is_on_own_host
                    || insiders.is_relay(sender, header.token.as_deref(), gatekeeper).await
                        && (hop == 0 || !insiders.may_hide_a_pod(sender)),
                "{sender} sent a PROXY header, and no relay is known to run there. If one does, add the address to \
                 clients.relayRanges. If it is a load balancer, turn the PROXY protocol off there"
            );
            if let Some((relay, notice)) = header.relay.zip(header.notice) {
                departures.announce(relay, notice);
                return Ok(None);
            }
            origin.relays.extend(header.relay);
            if let Some((source, destination)) = header.addresses {
                origin.source = source;
                origin.destination = Some(destination).filter(|destination| !destination.ip().is_unspecified());
            }
            origin.node = header.node;
            origin.is_last_try = header.is_last_try;
            origin.is_on_own_host = header.is_from_own_host;
        }
        Ok(Some(origin))
    }

    /// Says whether a relay has brought the connection, and so can take it, or the caller's next, to another gateway.
    pub(crate) fn can_be_passed_on(&self) -> bool {
        !self.relays.is_empty() && !self.is_last_try
    }

    /// The caller's address as far as it can be told without waiting, for the limits that apply at once.
    pub(super) fn likely_source(socket: &TcpStream, peer: SocketAddr, insiders: &Insiders) -> IpAddr {
        let is_relay = is_own(socket, peer) || insiders.is_known_relay(peer.ip());
        let claimed = is_relay.then(|| peek_proxy_header(socket)?.addresses).flatten();
        claimed.map_or(peer, |(source, _)| source).ip()
    }
}

/// A rule such as `REDIRECT` can send this host's connection to another of its addresses.
fn is_own(socket: &TcpStream, peer: SocketAddr) -> bool {
    socket.local_addr().is_ok_and(|local| canonical(local).ip() == peer.ip())
        || (original_destination(socket).is_some() && is_local_address(peer.ip()))
}
