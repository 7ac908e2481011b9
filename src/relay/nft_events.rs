//! Whether anyone has touched the relay's nftables table.
//!
//! `nft` reads a whole set to list its table, which is slow with many nodes. The kernel announces every change on a
//! netlink socket, so the table is listed only after one that names it.

use std::os::fd::OwnedFd;

use rustix::io::{Errno, read};
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

/// The bit of the group `NFNLGRP_NFTABLES`.
const NFTABLES_GROUP: u32 = 1 << 6;
/// The kernel's notices are 8 KiB at most.
const BUFFER: usize = 32 << 10;
/// More than the socket's buffer holds, so this ends only a flood.
const MOST_READS: usize = 4096;

pub(super) struct NftEvents(OwnedFd);

impl NftEvents {
    pub(super) fn subscribe() -> std::io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(NETFILTER))?;
        bind(&socket, &SocketAddrNetlink::new(0, NFTABLES_GROUP))?;
        Ok(Self(socket))
    }

    /// Since the last call. Notices that were lost count as a yes.
    pub(super) fn may_have_touched(&self, table: &str) -> bool {
        let (mut notices, mut is_named) = (vec![0; BUFFER], false);
        for _ in 0..MOST_READS {
            match read(&self.0, &mut notices[..]) {
                Ok(size) => is_named |= notices.windows(table.len()).take(size).any(|text| text == table.as_bytes()),
                Err(Errno::AGAIN) => return is_named,
                Err(_) => is_named = true,
            }
        }
        true
    }
}
