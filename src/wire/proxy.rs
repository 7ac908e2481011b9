//! The PROXY protocol's version 2 header, in which the relay passes on where a connection came from and was going.

use std::io;
use std::net::SocketAddr;

use ppp::v2;

use super::NodeName;

/// The signature, version, family and length.
pub(crate) const PROXY_FIXED_PART: usize = 16;
/// Room for the addresses, a token and the extensions that load balancers add.
pub(crate) const MAX_PROXY_HEADER: usize = 8192;
/// The audience of the token with which a relay proves itself. No other server takes such a token.
pub(crate) const RELAY_AUDIENCE: &str = "edgegate-relay";

const AUTHORITY: u8 = 0x02;
// The protocol leaves the types from 0xE0 to applications.
const RELAY_ID: u8 = 0xE0;
const TOKEN: u8 = 0xE1;
const FROM_OWN_HOST: u8 = 0xE2;
const LEAVING: u8 = 0xE3;
const DRAINING: u8 = 0xE4;
const HAS_SUCCESSOR: u8 = 0xE5;
const LAST_TRY: u8 = 0xE6;

/// What a gateway sends a relay in place of its first byte of TLS, which is never zero.
pub(crate) const TRY_ANOTHER_GATEWAY: u8 = 0;

/// What a relay that is stopping tells the gateways, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    /// Its connections should close after their open requests.
    Draining,
    /// Another relay has its place, so each of its tunnels should end once it is idle.
    HandingOver,
    /// It is about to close them itself.
    Leaving,
}

/// Tells one run of a relay from the next on the same host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RelayId(pub u64);

/// One PROXY header. It has no `Debug`, because it holds a token.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct ProxyHeader {
    /// The source and the destination, in one address family. A relay's notice and its heartbeat have none.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    /// The node that is meant, which SNI cannot carry for every name.
    pub node: Option<NodeName>,
    pub relay: Option<RelayId>,
    pub token: Option<String>,
    /// The caller is the relay, or a process on its host, whichever of the host's addresses it used.
    pub is_from_own_host: bool,
    /// The relay will try no other gateway, so this one must answer.
    pub is_last_try: bool,
    pub notice: Option<Notice>,
}

impl ProxyHeader {
    /// Makes a header with only the two addresses.
    pub fn between(source: SocketAddr, destination: SocketAddr) -> Self {
        Self { addresses: Some((source, destination)), ..Self::default() }
    }

    /// Reads a whole header.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let header =
            v2::Header::try_from(bytes).map_err(|error| io::Error::other(format!("bad PROXY header: {error}")))?;
        let addresses: Option<(SocketAddr, SocketAddr)> = match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(pair)) => Some((
                (pair.source_address, pair.source_port).into(),
                (pair.destination_address, pair.destination_port).into(),
            )),
            (v2::Command::Proxy, v2::Addresses::IPv6(pair)) => Some((
                (pair.source_address, pair.source_port).into(),
                (pair.destination_address, pair.destination_port).into(),
            )),
            _ => None,
        };
        let value =
            |kind| header.tlvs().map_while(Result::ok).find(|field| field.kind == kind).map(|field| field.value);
        let text = |kind| String::from_utf8(value(kind)?.into_owned()).ok();
        Ok(Self {
            addresses: addresses.map(|(source, destination)| (canonical(source), canonical(destination))),
            node: text(AUTHORITY).and_then(|name| name.parse().ok()),
            relay: value(RELAY_ID).and_then(|id| Some(RelayId(u64::from_be_bytes(id[..].try_into().ok()?)))),
            token: text(TOKEN),
            is_from_own_host: value(FROM_OWN_HOST).is_some(),
            is_last_try: value(LAST_TRY).is_some(),
            notice: [(LEAVING, Notice::Leaving), (HAS_SUCCESSOR, Notice::HandingOver), (DRAINING, Notice::Draining)]
                .into_iter()
                .find_map(|(kind, notice)| value(kind).map(|_| notice)),
        })
    }

    /// Writes the header.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        // Fields can follow only an address block, so a notice has an empty one.
        let nowhere = SocketAddr::from(([0; 4], 0));
        let (command, addresses) =
            self.addresses.map_or((v2::Command::Local, (nowhere, nowhere)), |both| (v2::Command::Proxy, both));
        let id = self.relay.map(|RelayId(id)| id.to_be_bytes());
        // Each notice includes the earlier ones.
        let gives = |notice| (self.notice >= Some(notice)).then_some(&[][..]);
        let fields: [(u8, Option<&[u8]>); 8] = [
            (AUTHORITY, self.node.as_ref().map(|node| node.as_str().as_bytes())),
            (RELAY_ID, id.as_ref().map(|id| &id[..])),
            (TOKEN, self.token.as_ref().map(String::as_bytes)),
            (FROM_OWN_HOST, self.is_from_own_host.then_some(&[])),
            (LAST_TRY, self.is_last_try.then_some(&[])),
            (DRAINING, gives(Notice::Draining)),
            (HAS_SUCCESSOR, gives(Notice::HandingOver)),
            (LEAVING, gives(Notice::Leaving)),
        ];
        let builder = v2::Builder::with_addresses(v2::Version::Two | command, v2::Protocol::Stream, addresses);
        let mut present = fields.into_iter().filter_map(|(kind, value)| Some((kind, value?)));
        present.try_fold(builder, |builder, (kind, value)| builder.write_tlv(kind, value))?.build()
    }
}

/// Returns an address in its usual form. An IPv4 peer of an IPv6 socket gets its plain IPv4 address.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_carries_every_field_in_either_family_and_with_no_addresses() {
        let pair = |source: &str, destination: &str| Some((source.parse().unwrap(), destination.parse().unwrap()));
        for addresses in [pair("10.0.0.2:4000", "192.168.1.100:10351"), pair("[fd00::2]:4000", "[fd01::9]:10351"), None]
        {
            let full = ProxyHeader {
                addresses,
                node: "123".parse().ok(),
                relay: Some(RelayId(7)),
                token: Some("token".into()),
                is_from_own_host: true,
                is_last_try: true,
                notice: Some(Notice::Leaving),
            };
            for header in [ProxyHeader { addresses, ..ProxyHeader::default() }, full] {
                let bytes = header.encode().unwrap();
                assert!(ProxyHeader::parse(&bytes).unwrap() == header);
                assert!(ProxyHeader::parse(&bytes[..bytes.len() - 1]).is_err());
            }
        }
    }
}
