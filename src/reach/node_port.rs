//! Finding out that a node's port is closed.
//!
//! The edge says nothing when a dial fails, so silence means either a closed port or a slow server. But the edge
//! confirms a remove only for a stream whose dial has succeeded. A second stream to the port is therefore opened
//! and removed, and requests to edged show when the confirmation would have arrived.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::time::sleep;

use crate::tunnel::Stream;
use crate::wire::tunnel::{EdgePath, EdgeRequest};

/// Most answers come sooner, and then cost the link nothing more.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
/// A busy edge may run its goroutines out of order.
const SLACK: Duration = Duration::from_millis(250);

/// Resolves, with the words for the caller, if nothing accepts connections at `address`, and otherwise never.
pub(super) async fn closed(
    address: SocketAddr,
    edged_port: u16,
    open: impl Fn(&EdgeRequest) -> Option<Stream>,
) -> anyhow::Error {
    sleep(SUSPECT_AFTER).await;
    if find_closed(address, edged_port, open).await.is_none() {
        std::future::pending::<()>().await;
    }
    anyhow::anyhow!(
        "it is closed or filtered at {address}. The program must listen on that address or on all, and not on loopback \
         alone. If edgecore has HTTP_PROXY set, it dials that proxy instead, unless its NO_PROXY covers the address"
    )
}

async fn find_closed(
    address: SocketAddr,
    edged_port: u16,
    open: impl Fn(&EdgeRequest) -> Option<Stream>,
) -> Option<()> {
    let request = |method, address, path: &str, more: Option<(&str, &str)>| {
        let headers = [("Connection", "close")].into_iter().chain(more);
        let headers: BTreeMap<_, _> = headers.map(|(name, value)| (name.into(), vec![value.into()])).collect();
        EdgeRequest { method, address, path: EdgePath::Plain(path.into()), query: String::new(), headers }
    };
    let round_trip = async || {
        let mut health = open(&request("GET", (Ipv4Addr::LOCALHOST, edged_port).into(), "/healthz", None))?;
        health.recv().await.ok()??;
        sleep(SLACK).await;
        Some(())
    };
    // Most servers refuse an unknown expectation before any handler runs.
    let mut probe = open(&request("OPTIONS", address, "/", Some(("Expect", "nothing"))))?;
    probe.allow_silence();
    for is_removing in [false, true] {
        if is_removing {
            probe.ask_to_end();
        }
        tokio::select! {
            biased;
            _ = probe.recv() => return None,
            done = round_trip() => done?,
        }
    }
    Some(())
}
