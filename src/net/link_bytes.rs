//! The bytes that a connection has put on its link.
//!
//! An idle edge sends more bytes of packet headers than of data, and only the kernel knows how many packets there were.
//!
//! Behind a proxy that ends TCP, the packets are the proxy's.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::Get;
use nix::{getsockopt_impl, libc, sockopt_impl};

/// A tunnel's bytes are read from the kernel this often while streams move, and while only pings do.
pub(crate) const MEASURE_BUSY: Duration = Duration::from_secs(1);
pub(crate) const MEASURE_IDLE: Duration = Duration::from_secs(15);
/// The IP header, and the TCP header with timestamps.
const HEADERS_IPV4: u64 = 20 + 32;
const HEADERS_IPV6: u64 = 40 + 32;

sockopt_impl!(
    /// Reads Linux's `struct tcp_info`.
    TcpInfo,
    GetOnly,
    libc::IPPROTO_TCP,
    libc::TCP_INFO,
    Counts,
    Zeroed
);

/// The start of that struct, which has had these fields since Linux 4.2.
#[repr(C)]
#[allow(unreachable_pub, reason = "the option above is public, and names this type")]
#[derive(Clone, Copy, Default)]
pub struct Counts {
    _others: [u64; 15],
    bytes_acked: u64,
    bytes_received: u64,
    segments_out: u32,
    segments_in: u32,
}

/// Room for the counts, which stay zero where an old kernel or an emulator gives fewer. nix's own would panic there.
struct Zeroed {
    counts: Counts,
    length: libc::socklen_t,
}

impl Get<Counts> for Zeroed {
    fn uninit() -> Self {
        Self { counts: Counts::default(), length: size_of::<Counts>().try_into().unwrap_or(0) }
    }

    fn ffi_ptr(&mut self) -> *mut libc::c_void {
        (&raw mut self.counts).cast()
    }

    fn ffi_len(&mut self) -> *mut libc::socklen_t {
        &raw mut self.length
    }

    #[expect(unsafe_code, reason = "the trait declares it so, but the counts are initialized from the start")]
    unsafe fn assume_init(self) -> Counts {
        self.counts
    }
}

/// How much of one socket's traffic has been counted.
pub(crate) struct LinkBytes {
    headers: u64,
    bytes: [u64; 2],
    segments: [u32; 2],
}

impl LinkBytes {
    /// Starts counting a connection with `peer`.
    pub(crate) fn new(peer: std::net::SocketAddr) -> Self {
        Self { headers: if peer.is_ipv4() { HEADERS_IPV4 } else { HEADERS_IPV6 }, bytes: [0; 2], segments: [0; 2] }
    }

    /// Returns the bytes sent and received since the last call.
    pub(super) fn advance(&mut self, socket: &impl AsFd) -> [u64; 2] {
        let Ok(now) = getsockopt(socket, TcpInfo) else { return [0; 2] };
        let [bytes_out, bytes_in] = std::mem::replace(&mut self.bytes, [now.bytes_acked, now.bytes_received]);
        let [segments_out, segments_in] = std::mem::replace(&mut self.segments, [now.segments_out, now.segments_in]);
        let total = |bytes: u64, segments: u32| bytes + u64::from(segments) * self.headers;
        let sent = total(now.bytes_acked.saturating_sub(bytes_out), now.segments_out.wrapping_sub(segments_out));
        let received = total(now.bytes_received.saturating_sub(bytes_in), now.segments_in.wrapping_sub(segments_in));
        [sent, received]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    sockopt_impl!(
        /// Answers with four bytes, as `TCP_INFO` does under qemu-user.
        Short,
        GetOnly,
        libc::IPPROTO_TCP,
        libc::TCP_MAXSEG,
        Counts,
        Zeroed
    );

    #[test]
    fn a_short_answer_counts_nothing() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let counts = getsockopt(&socket, Short).unwrap();
        assert_eq!((counts.bytes_acked, counts.segments_in), (0, 0));
    }
}
