//! Which addresses are inside the cloud.
//!
//! A certificate names its node, and is shown before the caller has authenticated. So it goes only to peers that
//! could dial a cloud node's kubelet anyway.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use tokio::time::timeout;

use super::cache::ExpiringCache;
use super::turns::Turns;
use super::{Access, Gatekeeper, Identity};
use crate::config::Clients;
use crate::net::Recent;
use crate::nodes::Directory;
use crate::pods::Pods;
use crate::telemetry::{Throttle, warn_throttled};
use crate::wire::proxy::RELAY_AUDIENCE;
use crate::wire::sha256;

/// A relay's or a pod's address stays known for this long, which carries it through an outage of the API server.
/// That server confirms each address, which bounds their number.
const MEMORY: Duration = Duration::from_hours(1);
const POD_LIFETIME: Duration = Duration::from_mins(5);
/// Short, because a pod can dial before its address is in the API.
const NO_POD_LIFETIME: Duration = Duration::from_secs(5);
const CACHED_PODS: usize = 16_384;
/// A handshake leaves time for the rest.
const LOOKUP_WAIT: Duration = Duration::from_secs(3);

const RELAY_RIGHT: Access = Access { verb: "create", subresources: &["relay"] };
const TOKEN_POD: &str = "authentication.kubernetes.io/pod-name";

/// Tells the cloud's own callers and relays from outsiders.
pub(crate) struct Insiders {
    directory: Arc<Directory>,
    address_ranges: Vec<IpNet>,
    relay_ranges: Vec<IpNet>,
    /// The addresses that have shown a relay's token. On an overlay network, a host dials pods from an address that
    /// its Node does not list.
    proven_relays: Recent<IpAddr>,
    /// The digests of the tokens that were a relay's.
    relay_tokens: Recent<[u8; 32]>,
    /// `None` with no cluster.
    pods: Option<Pods>,
    pod_addresses: ExpiringCache<bool>,
    known_pods: Recent<IpAddr>,
    lookups: Turns<Lane>,
    warnings: Throttle,
}

/// Strangers cause look-ups too. Each lane has an allowance of its own for those that find nothing.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Lane {
    KnownPod,
    Private,
    Public,
}

impl Insiders {
    /// Makes the check. Without `pods`, no address is looked up as a pod's.
    pub(crate) fn new(settings: &Clients, directory: Arc<Directory>, pods: Option<Pods>) -> Self {
        Self {
            directory,
            address_ranges: settings.address_ranges.clone(),
            relay_ranges: settings.relay_ranges.clone(),
            proven_relays: Recent::new(MEMORY),
            relay_tokens: Recent::new(MEMORY),
            pods,
            pod_addresses: ExpiringCache::new(CACHED_PODS),
            known_pods: Recent::new(MEMORY),
            lookups: Turns::new(2),
            warnings: Throttle::default(),
        }
    }

    /// Says whether `ip` counts as a relay without showing a token.
    pub(crate) fn is_known_relay(&self, ip: IpAddr) -> bool {
        self.is_relay_host(ip) || self.proven_relays.age(&ip).is_some()
    }

    fn is_relay_host(&self, ip: IpAddr) -> bool {
        self.is_in_relay_ranges(ip) || self.directory.is_cloud_host(ip)
    }

    fn is_in_relay_ranges(&self, ip: IpAddr) -> bool {
        self.relay_ranges.iter().any(|range| range.contains(&ip))
    }

    /// Says whether a PROXY header from `ip` counts.
    pub(crate) async fn is_relay(&self, ip: IpAddr, token: Option<&str>, gatekeeper: &Gatekeeper) -> bool {
        self.directory.completed().await;
        let needs_proof = !self.is_relay_host(ip) && self.proven_relays.age(&ip).is_none_or(|age| age >= MEMORY / 2);
        if let Some(token) = token.filter(|_| needs_proof)
            && Box::pin(self.is_relay_token(token, ip, gatekeeper)).await
        {
            self.proven_relays.note(ip);
        }
        self.is_known_relay(ip)
    }

    /// Says whether the peer at `ip` has a relay's token, or is listed as a relay that needs none.
    pub(crate) async fn has_relay_token(&self, ip: IpAddr, token: Option<&str>, gatekeeper: &Gatekeeper) -> bool {
        let Some(token) = token.filter(|_| !self.is_in_relay_ranges(ip)) else { return self.is_in_relay_ranges(ip) };
        self.directory.completed().await;
        let digest = sha256(token.as_bytes());
        if self.relay_tokens.age(&digest).is_none_or(|age| age >= MEMORY / 2)
            && Box::pin(self.is_relay_token(token, ip, gatekeeper)).await
        {
            self.relay_tokens.note(digest);
            self.proven_relays.note(ip);
        }
        self.relay_tokens.age(&digest).is_some()
    }

    /// Says whether a caller that a relay has seen at `ip` may be any pod. Network plugins give a pod its node's
    /// address on the way to another node.
    pub(crate) fn may_hide_a_pod(&self, ip: IpAddr) -> bool {
        self.directory.is_cloud_node_at(ip) && !self.is_in_relay_ranges(ip)
    }

    async fn is_relay_token(&self, token: &str, source: IpAddr, gatekeeper: &Gatekeeper) -> bool {
        let Gatekeeper::Cluster(reviewer) = gatekeeper else { return false };
        let Ok(Some(relay)) = reviewer.token(token, Some(RELAY_AUDIENCE), source).await else { return false };
        matches!(reviewer.allows(&relay, RELAY_RIGHT, None).await, Ok(true)) && self.runs_in_the_cloud(&relay).await
    }

    /// The scheduler can put a relay on an edge that has dropped its label. A token that names no pod is one that an
    /// operator has handed out.
    async fn runs_in_the_cloud(&self, relay: &Identity) -> bool {
        let Some(pod) = relay.extra.as_ref().and_then(|extra| extra.get(TOKEN_POD)?.first()) else { return true };
        let account = relay.name.strip_prefix("system:serviceaccount:").and_then(|it| it.split_once(':'));
        let (Some(pods), Some((namespace, _))) = (&self.pods, account) else { return false };
        matches!(pods.node_of(namespace, pod).await, Ok(Some(node)) if self.directory.is_cloud_node(node.as_str()))
    }

    /// Says whether a caller at `ip` is inside the cloud.
    pub(crate) async fn includes(&self, ip: IpAddr) -> bool {
        self.directory.completed().await;
        self.address_ranges.iter().any(|range| range.contains(&ip))
            || self.is_known_relay(ip)
            || self.directory.is_in_cloud_pod_range(ip)
            || timeout(LOOKUP_WAIT, Box::pin(self.is_cloud_pod(ip))).await.unwrap_or_else(|_| self.was_pod(ip))
    }

    fn was_pod(&self, ip: IpAddr) -> bool {
        self.known_pods.age(&ip).is_some()
    }

    fn lane(&self, ip: IpAddr) -> Lane {
        match ip {
            _ if self.was_pod(ip) => Lane::KnownPod,
            IpAddr::V4(ip) if ip.is_private() => Lane::Private,
            IpAddr::V6(ip) if ip.is_unique_local() => Lane::Private,
            _ => Lane::Public,
        }
    }

    /// Many network plugins take pods' addresses from ranges that no Node lists.
    async fn is_cloud_pod(&self, ip: IpAddr) -> bool {
        let Some(pods) = &self.pods else { return false };
        let look_up = async {
            let turn = self.lookups.wait(self.lane(ip)).await;
            turn.charge();
            match pods.nodes_at(ip).await {
                Ok(nodes) if nodes.iter().any(|node| self.directory.is_cloud_node(node)) => {
                    turn.refund();
                    self.known_pods.note(ip);
                    (true, POD_LIFETIME)
                }
                Ok(_) => (false, NO_POD_LIFETIME),
                Err(error) => {
                    warn_throttled!(self.warnings, "cannot find out whether {ip} is a pod's address: {error}");
                    (self.was_pod(ip), NO_POD_LIFETIME)
                }
            }
        };
        self.pod_addresses.get(sha256(ip.to_string().as_bytes()), look_up).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::NamePolicy;

    #[tokio::test(start_paused = true)]
    async fn a_pod_waits_behind_no_stranger_for_an_hour_and_a_private_address_behind_no_public_one() {
        let insiders = Insiders::new(&Clients::default(), Arc::new(Directory::new(NamePolicy::default())), None);
        let [pod, private, public] = ["10.0.0.1", "fd00::1", "203.0.113.1"].map(|ip| ip.parse().unwrap());
        insiders.known_pods.note(pod);
        assert_eq!([pod, private, public].map(|ip| insiders.lane(ip)), [Lane::KnownPod, Lane::Private, Lane::Public]);
        tokio::time::advance(MEMORY).await;
        assert_eq!(insiders.lane(pod), Lane::Private);
    }
}
