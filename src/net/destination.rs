//! Where a connection was going before it was redirected here.

use std::io;
use std::net::SocketAddr;

use ppp::v2;
use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::listener::canonical;

/// The signature, version, family and length.
const PROXY_FIXED_PART: usize = 16;
/// Room for the addresses and the extensions that load balancers add.
const MAX_PROXY_HEADER: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub destination: Option<SocketAddr>,
    /// From a PROXY header, which anyone can send.
    pub claimed_source: Option<SocketAddr>,
}

/// Takes a PROXY v2 header off the stream if there is one, and else asks conntrack.
pub async fn read_origin(stream: &mut TcpStream) -> io::Result<Origin> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    if !v2::PROTOCOL_PREFIX.starts_with(&first) {
        return Ok(Origin { destination: original_destination(stream), claimed_source: None });
    }
    let mut fixed = [0; PROXY_FIXED_PART];
    stream.read_exact(&mut fixed).await?;
    let [.., high, low] = fixed;
    let rest = u16::from_be_bytes([high, low]);
    if !fixed.starts_with(v2::PROTOCOL_PREFIX) || usize::from(rest) > MAX_PROXY_HEADER {
        return Err(io::Error::other("neither TLS nor a PROXY v2 header of at most 4 KiB"));
    }
    let mut header = fixed.to_vec();
    stream.take(rest.into()).read_to_end(&mut header).await?;
    parse_proxy_header(&header)
}

fn parse_proxy_header(bytes: &[u8]) -> io::Result<Origin> {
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

/// After a DNAT on another host, conntrack here has no entry, or one with our own address.
pub fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let local = canonical(stream.local_addr().ok()?);
    let socket = SockRef::from(stream);
    let original = if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    Some(canonical(original.ok()?.as_socket()?)).filter(|original| *original != local)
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
