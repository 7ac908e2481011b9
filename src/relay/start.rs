//! Builds the relay's parts from its flags, and starts what follows the cluster.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Relay;
use super::capture::rules::Ruleset;
use super::capture::steering::Steering;
use super::firewall::{Firewall, filters_bridges};
use super::heartbeat::Heartbeats;
use super::introduction::Introduction;
use super::keeper::Fault;
use super::listener::Forwarder;
use super::owner::Owner;
use super::routes::Routes;
use super::running::{OTHER_RELAY, Running};
use super::steering_watch::SteeringWatch;
use super::takeover::Takeover;
use crate::kube::{Cluster, Credentials};
use crate::net::{Listener, answer_probes, raise_descriptor_limit};
use crate::nodes::{Directory, NamePolicy};
use crate::reach::{ReachAddresses, ReachPolicy};
use crate::telemetry::Throttle;
use crate::watches::{FeedObserver, feed_all_pods, feed_directory};

impl Relay {
    /// Fails on faults that an operator must fix. It writes no rule yet.
    pub(super) async fn start(&self, cluster: &Cluster) -> anyhow::Result<Running> {
        let reach = self.reach()?;
        let credentials = reach.as_ref().map(|_| Credentials::of(cluster, self.reach_ca.as_deref())).transpose()?;
        let descriptors = raise_descriptor_limit();
        let address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, self.port));
        // Holding the port first keeps a second relay away from the first one's rules.
        let sole_listener = (!self.hand_over).then(|| Listener::bind(address, "--port", OTHER_RELAY)).transpose()?;
        let rules = self.first_rules();
        let firewall = Firewall::find(self.backend, &rules).await?;
        let fault = Fault::new(Some("the cluster's state has not loaded, so the rules are not written".into()));

        let mut watches = JoinSet::new();
        let routes = self.follow_cluster(cluster, reach, &mut watches);
        let owner = self.daemon_set.clone().map(|name| Owner::new(cluster, name));
        if let Some(owner) = &owner {
            watches.spawn(owner.clone().follow());
        }
        let introduction = Introduction::new(self.token_file.clone()).await?;
        watches.spawn(introduction.clone().follow_token());
        let takeover = self.start_steering(cluster, &routes, &introduction, &fault, &mut watches).await;
        let heartbeats = takeover.as_ref().map(|takeover| takeover.heartbeats.clone());
        let forwarder = Forwarder::new(routes.clone(), introduction, heartbeats, credentials, descriptors);

        self.answer_probes(&fault, takeover)?;
        if let Some(port) = self.metrics_port {
            watches.spawn(forwarder.metrics.clone().serve(port.get(), routes.clone(), fault.subscribe()));
        }
        Ok(Running {
            address,
            sole_listener,
            hands_over: self.hand_over,
            drain: self.drain.into(),
            rules,
            firewall,
            fault,
            routes,
            owner,
            forwarder,
            watches,
            accepting: JoinSet::new(),
            closing: CancellationToken::new(),
            connections: TaskTracker::new(),
        })
    }

    fn answer_probes(&self, fault: &Fault, takeover: Option<Arc<Takeover>>) -> anyhow::Result<()> {
        if let Some(path) = &self.probe_socket {
            let fault = fault.subscribe();
            let unready = move || fault.borrow().clone().or_else(|| takeover.as_ref()?.why_standing_by());
            tokio::spawn(answer_probes(path, unready)?);
        }
        Ok(())
    }

    /// Returns the rules before anything is known of the cluster.
    fn first_rules(&self) -> Ruleset {
        Ruleset {
            port: self.port,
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
        fault: &Fault,
        watches: &mut JoinSet<()>,
    ) -> Option<Arc<Takeover>> {
        let (steering, node_name) = routes.steering_watch.clone().zip(self.node_name.clone())?;
        let heartbeats = Heartbeats::new(self.gateway_tunnel_port, introduction.clone());
        watches.spawn(heartbeats.clone().follow(routes.directory.replicas()));
        watches.spawn(heartbeats.clone().even_out());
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

    fn follow_cluster(&self, cluster: &Cluster, reach: Option<ReachPolicy>, watches: &mut JoinSet<()>) -> Arc<Routes> {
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
            observer.into_iter().collect(),
        ));
        Arc::new(Routes {
            directory,
            policy: self.policy.clone(),
            reach,
            steering_watch,
            steering: ArcSwapOption::empty(),
            warnings: Throttle::default(),
        })
    }
}
