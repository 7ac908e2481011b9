//! Binding a port that an earlier relay on this host may still have.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use crate::net::Listener;

const PORT_RETRY: Duration = Duration::from_millis(100);

/// Waits for as long as another program holds the port. `flag` and `hint` are for the warning.
pub(super) async fn share_port(address: SocketAddr, flag: &str, hint: &str) -> Listener {
    let mut has_warned = false;
    loop {
        match Listener::share(address, flag, hint) {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => warn!("{error:#}. Waiting for it"),
            Err(_) => {}
        }
        sleep(PORT_RETRY).await;
    }
}
