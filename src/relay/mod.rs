//! The relay: keeps a host's packet rules, and carries the connections that they redirect to a gateway.

mod capture;
mod conntrack;
mod firewall;
mod heartbeat;
mod hop;
mod introduction;
mod keeper;
mod listener;
mod metrics;
mod owner;
mod routes;
mod settings;
mod steering_watch;
mod takeover;
mod tunnel;

use std::net::{Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use arc_swap::ArcSwapOption;
pub(crate) use firewall::{remove_rules, run_program};
use futures::FutureExt;
use futures::future::OptionFuture;
pub(crate) use settings::Relay;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use self::capture::rules::Ruleset;
use self::capture::steering::Steering;
use self::firewall::{Firewall, filters_bridges};
use self::heartbeat::Heartbeats;
use self::introduction::Introduction;
use self::keeper::{Fault, Keeper};
use self::listener::Forwarder;
use self::owner::Owner;
use self::routes::Routes;
use self::steering_watch::SteeringWatch;
use self::takeover::Takeover;
use crate::kube::{Cluster, Credentials};
use crate::net::{Listener, answer_probes, raise_descriptor_limit};
use crate::nodes::{Directory, NamePolicy};
use crate::reach::{ReachAddresses, ReachPolicy};
use crate::telemetry::Throttle;
use crate::watches::{FeedObserver, Peers, TunnelPorts, feed_all_pods, feed_directory};
use crate::wire::proxy::Notice;

const PORT_RETRY: Duration = Duration::from_millis(100);
const OTHER_RELAY: &str = "Stop the other relay";
/// After the drain, how long the gateways get to end the remaining streams with the reason.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// Why the relay stops keeping its rules.
enum Stop {
    Signal,
    Uninstall,
    Disowned,
    Failure(anyhow::Error),
}

impl Relay {
    /// Runs the relay until `shutdown`, and then drains it.
    pub(crate) async fn run_until(self, cluster: Cluster, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let reach = self.reach()?;
        let credentials = reach.as_ref().map(|_| Credentials::of(&cluster, self.reach_ca.as_deref())).transpose()?;
        let descriptors = raise_descriptor_limit();
        let address = self.address();
        let mut shutdown = pin!(shutdown);
        // Holding the port first keeps a second relay away from the first one's rules.
        let alone = (!self.hand_over).then(|| Listener::bind(address, "--port", OTHER_RELAY)).transpose()?;
        let firewall = Firewall::find(self.backend, &self.rules(self.port)).await?;
        let fault = Fault::new(Some("the cluster's state has not loaded, so the rules are not written".into()));
        let mut watches = JoinSet::new();
        let peers = Arc::new(Peers::default());
        let routes = self.follow_cluster(&cluster, reach, peers.clone(), &mut watches);
        let owner = self.daemon_set.clone().map(|name| Owner::new(&cluster, name));
        if let Some(owner) = &owner {
            watches.spawn(owner.clone().follow());
        }

        let connections = TaskTracker::new();
        let mut accepting = JoinSet::new();
        let introduction = Introduction::new(self.token_file.clone()).await?;
        watches.spawn(introduction.clone().follow_token());
        let takeover = self.start_steering(&cluster, &routes, &introduction, &peers, &fault, &mut watches).await;
        let heartbeats = takeover.as_ref().map(|takeover| takeover.heartbeats.clone());
        if let Some(path) = &self.probe_socket {
            let fault = fault.subscribe();
            let unready = move || fault.borrow().clone().or_else(|| takeover.as_ref()?.why_standing_by());
            tokio::spawn(answer_probes(path, unready)?);
        }
        let forwarder = Forwarder::new(routes.clone(), introduction, heartbeats, credentials, descriptors);
        if let Some(port) = self.metrics_port {
            watches.spawn(forwarder.metrics.clone().serve(port.get(), routes.clone(), fault.subscribe()));
        }
        let closing = CancellationToken::new();
        let accept = |listener, closing| forwarder.clone().accept_from(listener, connections.clone(), closing);
        let stop = async {
            let mut stop = pin!(async {
                tokio::select! {
                    () = &mut shutdown => Stop::Signal,
                    Some(()) = OptionFuture::from(owner.as_deref().map(Owner::deleted)) => Stop::Uninstall,
                    Some(()) = OptionFuture::from(owner.as_deref().map(Owner::disowned)) => Stop::Disowned,
                    ended = watches.join_next() => Stop::Failure(anyhow!("a watch ended: {ended:?}")),
                }
            });
            let listener = match alone {
                Some(listener) => listener,
                // The kernel sends connections to a shared port as soon as it is bound, so the directory must load first.
                None => tokio::select! {
                    listener = routes.loaded().then(|()| share_port(address, "--port", OTHER_RELAY)) => listener,
                    why = &mut stop => return why,
                },
            };
            let listener = match listener.transparent() {
                Ok(listener) => listener,
                Err(error) => return Stop::Failure(error),
            };
            info!(address = %listener.address(), backend = %firewall, "relaying");
            let rules = self.rules(listener.address().port());
            accepting.spawn(accept(listener, closing.clone()));
            let stop = async {
                tokio::select! {
                    why = stop => why,
                    ended = accepting.join_next() => Stop::Failure(anyhow!("the listener ended: {ended:?}")),
                }
            };
            Keeper::new(&firewall, &routes, &fault, owner.as_deref(), rules).run_until(stop).await
        }
        .await;

        if let (Stop::Uninstall, Some(owner)) = (&stop, &owner) {
            fault.send_replace(Some("edgegate has been uninstalled".into()));
            end_connections(&connections, &forwarder, Notice::Draining, async {}).await;
            clean_host(&firewall).await?;
            // A process that exited now would be started again.
            tokio::select! {
                () = shutdown => {}
                () = owner.recreated() => {}
            }
            return Ok(());
        }
        // Once our listener is closed, the port is still taken only if a newer relay has it.
        let mut has_successor = false;
        let last_call = CancellationToken::new();
        if self.hand_over {
            closing.cancel();
            accepting.join_next().await;
            match Listener::bind(address, "--port", OTHER_RELAY).and_then(Listener::transparent) {
                Ok(listener) => drop(accepting.spawn(accept(listener, last_call.clone()))),
                Err(_) => has_successor = true,
            }
        }
        let drain = async {
            tokio::select! {
                () = sleep(self.drain.into()) => {}
                Some(()) = OptionFuture::from(owner.as_deref().map(Owner::deleted)) => {}
            }
            last_call.cancel();
        };
        // With no successor, a tunnel that is let go would only come back here.
        let notice = if has_successor { Notice::HandingOver } else { Notice::Draining };
        end_connections(&connections, &forwarder, notice, drain).await;
        match &owner {
            Some(owner) if owner.is_deleted() || (!has_successor && owner.is_disowned().await) => {
                clean_host(&firewall).await?;
            }
            None if !has_successor => firewall.remove().await.context("cannot remove the rules")?,
            _ => info!("leaving the rules to the relay that follows"),
        }
        match stop {
            Stop::Failure(error) => Err(error),
            Stop::Disowned => Err(anyhow!("the API server no longer accepts the relay's token")),
            Stop::Signal | Stop::Uninstall => Ok(()),
        }
    }

    /// Returns the rules before anything is known of the cluster.
    fn rules(&self, port: u16) -> Ruleset {
        Ruleset {
            port,
            kubelet_port: self.host_kubelet_port,
            host_addresses: self.host_address.clone(),
            steering: self.steer.then(Steering::default),
            filters_bridges: filters_bridges(),
            ..Ruleset::default()
        }
    }

    /// Starts the heartbeats and the relay's part in the takeover, if it steers.
    async fn start_steering(
        &self,
        cluster: &Cluster,
        routes: &Routes,
        introduction: &Arc<Introduction>,
        peers: &Peers,
        fault: &Fault,
        watches: &mut JoinSet<()>,
    ) -> Option<Arc<Takeover>> {
        let (steering, node_name) = routes.steering_watch.clone().zip(self.node_name.clone())?;
        let heartbeats = Heartbeats::new(node_name.clone(), self.gateway_tunnel_port, introduction.clone());
        watches.spawn(heartbeats.clone().follow(peers.subscribe()));
        let takeover = Arc::new(Takeover {
            cluster: cluster.clone(),
            node_name,
            gateway_port: self.policy.gateway_port,
            steering,
            heartbeats,
            fault: fault.clone(),
            record: watch::Sender::default(),
            found_rules: Firewall::has_taken_over().await,
        });
        watches.spawn(takeover.clone().run());
        Some(takeover)
    }

    fn address(&self) -> SocketAddr {
        (Ipv6Addr::UNSPECIFIED, self.port).into()
    }

    fn follow_cluster(
        &self,
        cluster: &Cluster,
        reach: Option<ReachPolicy>,
        peers: Arc<Peers>,
        watches: &mut JoinSet<()>,
    ) -> Arc<Routes> {
        let (ports, record) = watch::channel(TunnelPorts::new());
        let directory = Arc::new(Directory::new(NamePolicy { address_ranges: self.address_range.clone() }));
        let reach = reach.map(|policy| ReachAddresses::new(policy, directory.clone()));
        if let Some(reach) = &reach {
            watches.spawn(feed_all_pods(cluster.clone(), reach.pods.clone()));
        }
        let steering_watch = self.steering().map(|policy| SteeringWatch::new(policy, cluster.clone()));
        if let Some(watch) = &steering_watch {
            watches.spawn(watch.clone().follow());
        }
        let observer = steering_watch.clone().map(|watch| watch as Arc<dyn FeedObserver>);
        watches.spawn(feed_directory(
            cluster.clone(),
            self.gateway_service.clone(),
            directory.clone(),
            ports,
            observer.into_iter().chain([peers as Arc<dyn FeedObserver>]).collect(),
        ));
        Arc::new(Routes {
            directory,
            record,
            policy: self.policy.clone(),
            reach,
            steering_watch,
            steering: ArcSwapOption::empty(),
            warnings: Throttle::default(),
        })
    }
}

async fn clean_host(firewall: &Firewall) -> anyhow::Result<()> {
    let removed = firewall.remove().await.context("cannot remove the rules");
    firewall.remove_others().await;
    removed.inspect(|()| info!("edgegate has been uninstalled, so the rules are removed"))
}

/// Call it while the rules stand: taking them away breaks the open connections.
async fn end_connections(
    connections: &TaskTracker,
    forwarder: &Forwarder,
    notice: Notice,
    drain: impl Future<Output = ()>,
) {
    connections.close();
    let draining = async {
        tokio::select! {
            _ = forwarder.keep_telling_gateways(notice) => {}
            () = drain => {}
        }
        // The gateways end the remaining streams with the reason. If the relay closed them, an exec would exit 0.
        timeout(LAST_WORDS, forwarder.keep_telling_gateways(Notice::Leaving)).await.ok();
    };
    tokio::select! {
        biased;
        () = connections.wait() => {}
        () = draining => {}
    }
}

async fn share_port(address: SocketAddr, flag: &str, hint: &str) -> Listener {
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
