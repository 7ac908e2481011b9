//! Whether anyone has touched the relay's nftables table.
//!
//! `nft` reads a whole set to list its table, which is slow with many nodes. The kernel announces every change on a
//! netlink socket, so the table is listed only after one that names it.

use std::io::{self, ErrorKind};

use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use tokio::net::UnixDatagram;

/// The bit of the group `NFNLGRP_NFTABLES`.
const NFTABLES_GROUP: u32 = 1 << 6;
/// The kernel's notices are 8 KiB at most.
const BUFFER: usize = 32 << 10;
/// More than the socket's buffer holds, so this ends only a flood.
const MOST_READS: usize = 4096;

/// tokio has no netlink socket, but its datagram socket reads from any.
pub(in crate::relay) struct NftEvents(UnixDatagram);

impl NftEvents {
    pub(super) fn subscribe() -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(NETFILTER))?;
        bind(&socket, &SocketAddrNetlink::new(0, NFTABLES_GROUP))?;
        UnixDatagram::from_std(socket.into()).map(Self)
    }

    /// Resolves when a notice since the last call names `table`, or notices were lost.
    pub(super) async fn touched(&self, table: &str) {
        let mut notices = vec![0; BUFFER];
        let names_table =
            |notices: &[u8], size| notices.windows(table.len()).take(size).any(|it| it == table.as_bytes());
        while self.0.recv(&mut notices).await.is_ok_and(|size| !names_table(&notices, size)) {}
        // The check that follows answers for the notices that are still waiting too.
        for _ in 0..MOST_READS {
            if self.0.try_recv(&mut notices).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                break;
            }
        }
    }
}
