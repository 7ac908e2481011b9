//! Which addresses are inside the cloud.
//!
//! A certificate names its node, and is shown before the caller has authenticated. So it goes only to peers that
//! could dial a cloud node's kubelet anyway.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::Gatekeeper;
use super::cache::ExpiringCache;
use super::turns::Turns;
use crate::config::Clients;
use crate::nodes::{Directory, Pods};
use crate::telemetry::Throttle;
use crate::wire::sha256;

/// A relay's address stays known for this long, which carries it through an outage of the API server.
const RELAY_LIFETIME: Duration = Duration::from_hours(1);
const POD_LIFETIME: Duration = Duration::from_mins(5);
/// Short, because a pod can dial before its address is in the API.
const NO_POD_LIFETIME: Duration = Duration::from_secs(5);
const CACHED_PODS: usize = 16_384;
/// A handshake leaves time for the rest.
const LOOKUP_WAIT: Duration = Duration::from_secs(3);

pub(crate) struct Insiders {
    directory: Arc<Directory>,
    address_ranges: Vec<IpNet>,
    relay_ranges: Vec<IpNet>,
    /// When each address last showed a relay's token. On an overlay network, a host dials pods from an address that
    /// its Node does not list.
    proven_relays: Mutex<HashMap<IpAddr, Instant>>,
    /// `None` with no cluster.
    pods: Option<Pods>,
    pod_addresses: ExpiringCache<bool>,
    lookups: Turns<()>,
    warnings: Throttle,
}

impl Insiders {
    pub(crate) fn new(settings: &Clients, directory: Arc<Directory>, pods: Option<Pods>) -> Self {
        Self {
            directory,
            address_ranges: settings.address_ranges.clone(),
            relay_ranges: settings.relay_ranges.clone(),
            proven_relays: Mutex::default(),
            pods,
            pod_addresses: ExpiringCache::new(CACHED_PODS),
            lookups: Turns::new(2),
            warnings: Throttle::default(),
        }
    }

    pub(crate) fn is_known_relay(&self, ip: IpAddr) -> bool {
        self.is_relay_host(ip) || self.proven_relays.lock().get(&ip).is_some_and(|when| when.elapsed() < RELAY_LIFETIME)
    }

    fn is_relay_host(&self, ip: IpAddr) -> bool {
        self.relay_ranges.iter().any(|range| range.contains(&ip)) || self.directory.is_cloud_host(ip)
    }

    /// Whether a PROXY header from `ip` counts.
    pub(crate) async fn is_relay(&self, ip: IpAddr, token: Option<&str>, gatekeeper: &Gatekeeper) -> bool {
        self.directory.completed().await;
        let is_fresh = || self.proven_relays.lock().get(&ip).is_some_and(|when| when.elapsed() < RELAY_LIFETIME / 2);
        if let Some(token) = token.filter(|_| !self.is_relay_host(ip) && !is_fresh())
            && gatekeeper.is_relay_token(token, ip, &self.directory).await
        {
            let mut proven = self.proven_relays.lock();
            proven.retain(|_, when| when.elapsed() < RELAY_LIFETIME);
            proven.insert(ip, Instant::now());
        }
        self.is_known_relay(ip)
    }

    pub(crate) async fn includes(&self, ip: IpAddr) -> bool {
        self.directory.completed().await;
        self.address_ranges.iter().any(|range| range.contains(&ip))
            || self.is_known_relay(ip)
            || self.directory.is_in_cloud_pod_range(ip)
            || tokio::time::timeout(LOOKUP_WAIT, Box::pin(self.is_cloud_pod(ip))).await.unwrap_or(false)
    }

    /// Many network plugins take pods' addresses from ranges that no Node lists.
    async fn is_cloud_pod(&self, ip: IpAddr) -> bool {
        let Some(pods) = &self.pods else { return false };
        let look_up = async {
            // Strangers cause these too, so all that find nothing share one allowance.
            let turn = self.lookups.wait(()).await;
            turn.charge();
            let nodes = pods.nodes_at(ip).await.unwrap_or_else(|error| {
                if self.warnings.allow() {
                    warn!("cannot find out whether {ip} is a pod's address, so it counts as an outsider's: {error}");
                }
                Vec::new()
            });
            if !nodes.iter().any(|node| self.directory.is_cloud_node(node)) {
                return (false, NO_POD_LIFETIME);
            }
            turn.refund();
            (true, POD_LIFETIME)
        };
        self.pod_addresses.get(sha256(ip.to_string().as_bytes()), look_up).await
    }
}
