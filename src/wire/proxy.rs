//! The PROXY protocol's version 2 header, in which the relay passes on where a connection was going.

use std::io;
use std::net::SocketAddr;

use ppp::v2;

/// The signature, version, family and length.
pub(crate) const PROXY_FIXED_PART: usize = 16;
/// Room for the addresses and the extensions that load balancers add.
pub(crate) const MAX_PROXY_HEADER: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub destination: Option<SocketAddr>,
    /// From a PROXY header, which anyone can send.
    pub claimed_source: Option<SocketAddr>,
}

pub fn parse_proxy_header(bytes: &[u8]) -> io::Result<Origin> {
    let header = v2::Header::try_from(bytes).map_err(|error| io::Error::other(format!("bad PROXY header: {error}")))?;
    let (source, destination): (SocketAddr, SocketAddr) = match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(pair)) => {
            ((pair.source_address, pair.source_port).into(), (pair.destination_address, pair.destination_port).into())
        }
        (v2::Command::Proxy, v2::Addresses::IPv6(pair)) => {
            ((pair.source_address, pair.source_port).into(), (pair.destination_address, pair.destination_port).into())
        }
        _ => return Ok(Origin::default()),
    };
    Ok(Origin { destination: Some(canonical(destination)), claimed_source: Some(canonical(source)) })
}

pub fn proxy_header(source: SocketAddr, destination: SocketAddr) -> io::Result<Vec<u8>> {
    v2::Builder::with_addresses(v2::Version::Two | v2::Command::Proxy, v2::Protocol::Stream, (source, destination))
        .build()
}

/// An IPv4 peer of an IPv6 socket gets its plain IPv4 address.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_carries_both_addresses_in_either_family() {
        for (source, destination) in [("10.0.0.2:4000", "192.168.1.100:10351"), ("[fd00::2]:4000", "[fd01::9]:10351")] {
            let (source, destination) = (source.parse().unwrap(), destination.parse().unwrap());
            let header = proxy_header(source, destination).unwrap();
            let origin = Origin { destination: Some(destination), claimed_source: Some(source) };
            assert_eq!(parse_proxy_header(&header).unwrap(), origin);
            assert!(parse_proxy_header(&header[..header.len() - 1]).is_err());
        }
    }
}
