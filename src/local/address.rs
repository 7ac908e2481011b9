//! Which addresses this host has.

use std::io;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};

use rustix::io::Errno;

/// Says whether this host has the address, or false if the kernel cannot be asked.
pub(crate) fn is_local_address(ip: IpAddr) -> bool {
    ask_if_local(ip).unwrap_or(false)
}

/// Says whether this host has the address, or true if the kernel cannot be asked.
pub(crate) fn may_be_local_address(ip: IpAddr) -> bool {
    ask_if_local(ip).unwrap_or(true)
}

/// Sends nothing. Binding alone would pass with `ip_nonlocal_bind`, but a route from an address exists only if it
/// is ours.
fn ask_if_local(ip: IpAddr) -> io::Result<bool> {
    let ask = || {
        let socket = UdpSocket::bind((ip, 0))?;
        socket.connect(socket.local_addr()?)?;
        if ip.is_ipv4() {
            return Ok(true);
        }
        // IPv6 routes from foreign addresses too, but picks a local destination as its own source.
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
        socket.connect((ip, 1))?;
        Ok(socket.local_addr()?.ip() == ip)
    };
    ask().or_else(|error: io::Error| match Errno::from_io_error(&error) {
        Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::INVAL) => {
            Ok(false)
        }
        _ => Err(error),
    })
}
