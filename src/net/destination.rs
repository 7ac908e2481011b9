//! Where a connection came from and was going, before it was redirected or relayed here.

use std::io;
use std::net::SocketAddr;

use ppp::v2;
use rustix::net::{RecvFlags, recv};
use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::wire::proxy::{MAX_PROXY_HEADER, PROXY_FIXED_PART, ProxyHeader, canonical};

/// Takes a PROXY v2 header off the stream, if that is what comes next.
pub(crate) async fn read_proxy_header(stream: &mut TcpStream) -> io::Result<Option<ProxyHeader>> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    if !v2::PROTOCOL_PREFIX.starts_with(&first) {
        return Ok(None);
    }
    let mut fixed = [0; PROXY_FIXED_PART];
    stream.read_exact(&mut fixed).await?;
    let [.., high, low] = fixed;
    let rest = u16::from_be_bytes([high, low]);
    if !fixed.starts_with(v2::PROTOCOL_PREFIX) || usize::from(rest) > MAX_PROXY_HEADER {
        return Err(io::Error::other("neither TLS nor a PROXY v2 header of at most 8 KiB"));
    }
    let mut header = fixed.to_vec();
    stream.take(rest.into()).read_to_end(&mut header).await?;
    ProxyHeader::parse(&header).map(Some)
}

/// Returns the header, if all of it has arrived. It stays on the stream.
pub(crate) fn peek_proxy_header(stream: &TcpStream) -> Option<ProxyHeader> {
    let mut bytes = [0; PROXY_FIXED_PART + MAX_PROXY_HEADER];
    let (size, _) = recv(stream, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT).ok()?;
    ProxyHeader::parse(bytes.get(..size)?).ok()
}

/// Returns the address that the caller dialled before a DNAT on this host. After a DNAT on another host, conntrack here
/// has no entry, or one with our own address.
pub(crate) fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let local = canonical(stream.local_addr().ok()?);
    let socket = SockRef::from(stream);
    let original = if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    Some(canonical(original.ok()?.as_socket()?)).filter(|original| *original != local)
}
