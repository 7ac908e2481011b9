//! The gateways' pods, as the watch of their Service shows them.

use std::net::IpAddr;

use tokio::sync::watch;

use super::{FeedObserver, GatewayPod};

/// The pods behind the gateways' Service. There are none without the chart.
#[derive(Default)]
pub(crate) struct Peers(watch::Sender<Vec<GatewayPod>>);

impl FeedObserver for Peers {
    fn gateways(&self, pods: &[GatewayPod]) {
        self.0.send_if_modified(|known| std::mem::replace(known, pods.to_vec()) != pods);
    }
}

impl Peers {
    /// Returns the addresses of the gateways that take tunnels.
    pub(crate) fn ready(&self) -> Vec<IpAddr> {
        self.0.borrow().iter().filter(|pod| pod.is_ready).map(|pod| pod.ip).collect()
    }

    /// Follows the list of pods.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Vec<GatewayPod>> {
        self.0.subscribe()
    }
}
