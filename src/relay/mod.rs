//! The relay: keeps a host's packet rules, and carries the connections that they redirect to a gateway.

mod capture;
mod firewall;
mod hop;
mod introduction;
mod keeper;
mod listener;
mod metrics;
mod owner;
mod routes;
mod settings;
mod steering_watch;

use std::net::{Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use arc_swap::ArcSwapOption;
pub(crate) use firewall::run_program;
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
use self::firewall::Firewall;
use self::introduction::Introduction;
use self::keeper::{Fault, Keeper};
use self::listener::Forwarder;
use self::owner::Owner;
use self::routes::Routes;
use self::steering_watch::SteeringWatch;
use crate::kube::{Cluster, Credentials};
use crate::net::{Listener, answer_probes, raise_descriptor_limit};
use crate::nodes::{Directory, NamePolicy};
use crate::reach::{ReachAddresses, ReachPolicy};
use crate::telemetry::Throttle;
use crate::watches::{FeedObserver, TunnelPorts, feed_all_pods, feed_directory};
use crate::wire::proxy::Notice;

const PORT_RETRY: Duration = Duration::from_millis(100);
const OTHER_RELAY: &str = "Stop the other relay";
/// After the drain, how long the gateways get to end the remaining streams with the reason.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// Why the relay stops keeping its rules.
enum Stop {
    Signal,
    Uninstall,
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
        let firewall = Firewall::find(self.backend).await?;
        let fault = Fault::new(Some("the cluster's state has not loaded, so the rules are not written".into()));
        if let Some(path) = &self.probe_socket {
            let fault = fault.subscribe();
            tokio::spawn(answer_probes(path, move || fault.borrow().clone())?);
        }
        let mut watches = JoinSet::new();
        let routes = self.follow_cluster(&cluster, reach, &mut watches);
        let owner = self.daemon_set.clone().map(|name| Owner::new(&cluster, name));
        if let Some(owner) = &owner {
            watches.spawn(owner.clone().follow());
        }

        let connections = TaskTracker::new();
        let mut accepting = JoinSet::new();
        let introduction = Introduction::new(self.token_file.clone()).await?;
        watches.spawn(introduction.clone().follow_token());
        let forwarder = Forwarder::new(routes.clone(), introduction, credentials, descriptors);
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
                    Some(error) = OptionFuture::from(owner.as_deref().map(Owner::disowned)) => Stop::Failure(error),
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
            info!(address = %listener.address(), backend = %firewall, "relaying");
            let rules = Ruleset {
                port: listener.address().port(),
                host_addresses: self.host_address.clone(),
                lease: self.lease,
                ..Ruleset::default()
            };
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
            end_connections(&connections, &forwarder, async {}).await;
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
        if self.hand_over {
            closing.cancel();
            accepting.join_next().await;
            match Listener::bind(address, "--port", OTHER_RELAY) {
                Ok(listener) => drop(accepting.spawn(accept(listener, CancellationToken::new()))),
                Err(_) => has_successor = true,
            }
        }
        let drain = async {
            tokio::select! {
                () = sleep(self.drain.into()) => {}
                Some(()) = OptionFuture::from(owner.as_deref().map(Owner::deleted)) => {}
            }
        };
        end_connections(&connections, &forwarder, drain).await;
        match &owner {
            Some(owner) if owner.is_deleted() => clean_host(&firewall).await?,
            None if !has_successor => firewall.remove().await.context("cannot remove the rules")?,
            _ => info!("leaving the rules to the relay that follows"),
        }
        if let Stop::Failure(error) = stop { Err(error) } else { Ok(()) }
    }

    fn address(&self) -> SocketAddr {
        (Ipv6Addr::UNSPECIFIED, self.port).into()
    }

    fn follow_cluster(&self, cluster: &Cluster, reach: Option<ReachPolicy>, watches: &mut JoinSet<()>) -> Arc<Routes> {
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
            observer.into_iter().collect(),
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
async fn end_connections(connections: &TaskTracker, forwarder: &Forwarder, drain: impl Future<Output = ()>) {
    connections.close();
    let draining = async {
        tokio::select! {
            _ = forwarder.keep_telling_gateways(Notice::Draining) => {}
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
