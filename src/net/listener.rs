//! Binding and accepting.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::anyhow;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tracing::{debug, warn};

use crate::telemetry::Throttle;
use crate::wire::proxy::canonical;

/// Holds a whole fleet that redials at once; the kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 16_384;
pub(super) const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A bound TCP port.
pub(crate) struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    warnings: Throttle,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    Alone,
    Shared,
}

impl Listener {
    /// Binds a port. `setting` is where the operator can choose another address, and `hint` says who else may hold the
    /// port.
    pub(crate) fn bind(address: SocketAddr, setting: &str, hint: &str) -> anyhow::Result<Self> {
        Self::open(address, Sharing::Alone, setting, hint)
    }

    /// Binds a port beside any other process of this user that shares it too.
    pub(crate) fn share(address: SocketAddr, setting: &str, hint: &str) -> anyhow::Result<Self> {
        Self::open(address, Sharing::Shared, setting, hint)
    }

    fn open(address: SocketAddr, sharing: Sharing, setting: &str, hint: &str) -> anyhow::Result<Self> {
        let bound = match listen(address, sharing) {
            Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && lacks_ipv6(&error) => {
                listen((Ipv4Addr::UNSPECIFIED, address.port()).into(), sharing)
            }
            bound => bound,
        };
        let socket = bound.map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                anyhow!("cannot listen on {address}: the port is in use. {hint}, or change {setting}")
            }
            _ => anyhow!("cannot listen on {address}: {error}; change {setting}"),
        })?;
        Ok(Self { address: socket.local_addr()?, socket, warnings: Throttle::default() })
    }

    /// Lets `tproxy` give this port connections that were meant for others.
    pub(crate) fn transparent(self) -> anyhow::Result<Self> {
        // Linux applies this option to both address families.
        let set = SockRef::from(&self.socket).set_ip_transparent_v4(true);
        set.map(|()| self).map_err(|error| anyhow!("cannot make a port transparent: {error}; it needs NET_ADMIN"))
    }

    /// Returns the address that was bound.
    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes the port, and returns the connections that were waiting to be accepted. The kernel would reset them.
    pub(crate) fn close(self) -> Vec<(TcpStream, SocketAddr)> {
        let Ok(socket) = self.socket.into_std() else { return Vec::new() };
        let waiting: Vec<_> =
            std::iter::from_fn(|| socket.accept().ok()).take(BACKLOG.unsigned_abs() as usize).collect();
        drop(socket);
        let adopt = |(stream, peer): (std::net::TcpStream, _)| {
            stream.set_nonblocking(true).and(stream.set_nodelay(true)).ok()?;
            Some((TcpStream::from_std(stream).ok()?, canonical(peer)))
        };
        waiting.into_iter().filter_map(adopt).collect()
    }

    /// Waits out errors, such as a lack of descriptors, rather than spin on them.
    pub(crate) async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok((stream, peer)) => {
                    stream.set_nodelay(true).ok();
                    return (stream, canonical(peer));
                }
                Err(error) => {
                    if self.warnings.allow() {
                        warn!(listener = %self.address, "cannot accept: {error}; if descriptors ran out, raise the hard limit on open files");
                    }
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

fn listen(address: SocketAddr, sharing: Sharing) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(sharing == Sharing::Shared)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

fn lacks_ipv6(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL))
}

/// Has the kernel end a connection whose peer takes no byte and answers no probe for `silence`.
pub(crate) fn detect_dead_peer(stream: &TcpStream, silence: Duration) {
    let interval = (silence / 4).clamp(Duration::from_secs(1), Duration::from_secs(30));
    let socket = SockRef::from(stream);
    let keepalive = TcpKeepalive::new().with_time(interval).with_interval(interval);
    if let Err(error) = socket.set_tcp_keepalive(&keepalive).and(socket.set_tcp_user_timeout(Some(silence))) {
        debug!("cannot set TCP timeouts: {error}");
    }
}

/// Keeps what waits in the kernel, unread or unsent, near `size`. Otherwise a stalled connection
/// holds megabytes there, out of memory that every socket on the host shares.
pub(crate) fn bound_kernel_buffers(stream: &TcpStream, size: usize) {
    // The kernel doubles the receive buffer that it is given.
    let socket = SockRef::from(stream);
    let half = size / 2;
    let bounded = socket.set_recv_buffer_size(half).and(socket.set_tcp_notsent_lowat(half.try_into().unwrap_or(0)));
    if let Err(error) = bounded {
        debug!("cannot bound a socket's buffers: {error}");
    }
}

/// Says whether this host has IPv6, which it is taken to have unless the kernel denies it.
pub(crate) fn has_ipv6() -> bool {
    !UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_err_and(|error| lacks_ipv6(&error))
}

/// Raises the limit on open files as far as it goes, and returns it. Each tunnel and caller takes a descriptor, and the
/// usual soft limit is 1,024.
pub fn raise_descriptor_limit() -> u64 {
    let hard = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard }).ok();
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn closing_a_port_returns_the_connections_that_wait_on_it() {
        let listener = Listener::bind("127.0.0.1:0".parse().unwrap(), "", "").unwrap();
        let waiting = TcpStream::connect(listener.address()).await.unwrap();
        let peers: Vec<_> = listener.close().into_iter().map(|(_, peer)| peer).collect();
        assert_eq!(peers, [waiting.local_addr().unwrap()]);
    }
}
