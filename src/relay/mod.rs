//! The relay: carries a connection's original destination to the gateway that holds its tunnel.

mod firewall;
mod hop;
mod iptables;
mod keeper;
mod links;
mod listener;
mod nft_events;
mod nftables;
mod program;
mod reach;
mod reach_hop;
mod routes;
mod rules;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

pub(crate) use firewall::Backend;
pub(crate) use program::run as run_program;
pub(crate) use reach::ReachPolicy;
pub(crate) use routes::Policy;

use self::firewall::Firewall;
use self::keeper::keep_rules;
use self::listener::Forwarder;
use self::reach::ReachRoutes;
use self::routes::Routes;
use self::rules::Ruleset;
use crate::kube::{Cluster, Credentials};
use crate::net::{Listener, answer_probes, raise_descriptor_limit};
use crate::nodes::{Directory, NamePolicy, TunnelPorts, feed_directory};
use crate::telemetry::Throttle;

const PORT_RETRY: Duration = Duration::from_millis(100);
const OTHER_RELAY: &str = "Stop the other relay";
const DRAIN: Duration = Duration::from_secs(5);

pub(crate) struct Relay {
    pub backend: Backend,
    pub port: u16,
    pub gateway_service: Option<String>,
    pub hands_over: bool,
    pub probe_socket: Option<PathBuf>,
    pub host_addresses: Vec<IpAddr>,
    pub names: NamePolicy,
    pub policy: Policy,
    pub reach: Option<(ReachPolicy, Credentials)>,
}

impl Relay {
    pub(crate) async fn run_until(self, cluster: Cluster, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let descriptors = raise_descriptor_limit();
        let (address, mut shutdown) = (address(self.port), pin!(shutdown));
        // Holding the port first keeps a second relay away from the first one's rules.
        let alone = (!self.hands_over).then(|| Listener::bind(address, "--port", OTHER_RELAY)).transpose()?;
        let firewall = Firewall::find(self.backend).await?;
        let is_capturing = Arc::new(AtomicBool::new(false));
        if let Some(path) = &self.probe_socket {
            let is_capturing = is_capturing.clone();
            let unready = move || (!is_capturing.load(Ordering::Relaxed)).then(|| "the rules are not installed".into());
            tokio::spawn(answer_probes(path, unready)?);
        }
        let (ports, record) = watch::channel(TunnelPorts::new());
        let (directory, (reach, credentials)) = (Arc::new(Directory::new(self.names)), self.reach.unzip());
        let reach = reach.map(|policy| ReachRoutes::new(policy, directory.clone()));
        let routes = Arc::new(Routes { directory, record, policy: self.policy, reach, warnings: Throttle::default() });
        let mut feeding = JoinSet::new();
        if let Some(reach) = &routes.reach {
            feeding.spawn(reach.pods.clone().follow_all(cluster.client.clone()));
        }
        feeding.spawn(feed_directory(cluster, self.gateway_service, routes.directory.clone(), ports));
        let listener = match alone {
            Some(listener) => listener,
            None => tokio::select! {
                listener = share_port(address, &routes) => listener,
                () = &mut shutdown => return Ok(()),
            },
        };
        info!(address = %listener.address(), backend = %firewall, "relaying");
        let rules =
            Ruleset { targets: [].into(), port: listener.address().port(), host_addresses: self.host_addresses };
        let (connections, mut accepting) = (TaskTracker::new(), JoinSet::new());
        let forwarder = Forwarder::new(routes.clone(), credentials, descriptors);
        let accept = |listener| forwarder.clone().accept_from(listener, connections.clone());
        accepting.spawn(accept(listener));
        let kept = tokio::select! {
            kept = keep_rules(&firewall, &routes, rules, &is_capturing, shutdown) => kept,
            ended = feeding.join_next() => Err(anyhow!("a watch ended: {ended:?}")),
            ended = accepting.join_next() => Err(anyhow!("the listener ended: {ended:?}")),
        };
        // Once our listener is closed, the port is still taken only if a newer relay has it.
        let mut has_successor = false;
        if self.hands_over {
            accepting.shutdown().await;
            match Listener::bind(address, "--port", OTHER_RELAY) {
                Ok(listener) => drop(accepting.spawn(accept(listener))),
                Err(_) => has_successor = true,
            }
        }
        // The rules stay meanwhile: taking them away would break the open connections too.
        connections.close();
        timeout(DRAIN, connections.wait()).await.ok();
        if has_successor {
            info!("leaving the rules to the relay that follows");
            return kept;
        }
        kept.and(firewall.remove().await.context("cannot remove the rules"))
    }
}

fn address(port: u16) -> SocketAddr {
    (Ipv6Addr::UNSPECIFIED, port).into()
}

/// The directory must load first, because the kernel sends connections to a shared port as soon as it is bound.
async fn share_port(address: SocketAddr, routes: &Routes) -> Listener {
    routes.loaded().await;
    let mut has_warned = false;
    loop {
        match Listener::share(address, "--port", OTHER_RELAY) {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => warn!("{error:#}. Waiting for it"),
            Err(_) => {}
        }
        sleep(PORT_RETRY).await;
    }
}

/// Removes what a killed relay left, on every backend. Fails while a relay runs on `port`.
pub(crate) async fn remove_rules(port: u16) -> anyhow::Result<()> {
    let _held = Listener::bind(address(port), "--port", OTHER_RELAY)?;
    // Both kinds of iptables use the same ipsets, so one may fail until the other has had its turn.
    let mut failed = Vec::new();
    for backend in [Backend::Nftables, Backend::Iptables, Backend::IptablesLegacy] {
        if let Ok(firewall) = Firewall::find(backend).await
            && firewall.remove().await.is_err()
        {
            failed.push(firewall);
        }
    }
    for firewall in failed {
        firewall.remove().await.with_context(|| format!("cannot remove the {firewall} rules"))?;
    }
    Ok(())
}
