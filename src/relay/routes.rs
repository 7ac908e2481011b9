//! The relay's current knowledge of the cluster, from which `capture` decides.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures::future::OptionFuture;

use super::capture::steering::{Entrance, Stage, Steering};
use super::capture::targets::{Facts, Policy};
use super::steering_watch::SteeringWatch;
use crate::local::{is_local_address, may_be_local_address};
use crate::nodes::Directory;
use crate::reach::ReachAddresses;
use crate::telemetry::Throttle;

const POD_LIST_WAIT: Duration = Duration::from_secs(20);

/// What the relay's watches have found.
pub(super) struct Routes {
    pub directory: Arc<Directory>,
    pub policy: Policy,
    pub reach: Option<ReachAddresses>,
    pub steering_watch: Option<Arc<SteeringWatch>>,
    /// The steering that the rules were last made from.
    pub steering: ArcSwapOption<Steering>,
    pub warnings: Throttle,
}

impl Routes {
    /// Resolves when everything that decides on a target has been listed.
    pub(super) async fn loaded(&self) {
        self.directory.completed().await;
        OptionFuture::from(self.steering_watch.as_deref().map(SteeringWatch::loaded)).await;
        // A relay that may not list pods still serves the kubelet ports.
        let pods = OptionFuture::from(self.reach.as_ref().map(|reach| reach.pods.completed()));
        tokio::time::timeout(POD_LIST_WAIT, pods).await.ok();
    }

    pub(super) fn facts(&self) -> Facts<'_> {
        let Self { policy, directory, reach, .. } = self;
        Facts {
            policy,
            directory,
            replicas: directory.replicas().borrow().clone(),
            reach: reach.as_ref(),
            may_be_this_host: may_be_local_address,
            leaves_nodes_to_cloud_stream: self.on_trial().is_some(),
        }
    }

    /// Returns the steering's watch, if this relay steers and edgegate has not taken over yet.
    pub(super) fn on_trial(&self) -> Option<&SteeringWatch> {
        self.steering_watch.as_deref().filter(|watch| watch.stage() != Some(Stage::TakenOver))
    }

    /// Returns which of cloudStream's ports `destination` stands for, if any.
    pub(super) fn entrance_at(&self, destination: SocketAddr) -> Option<Entrance> {
        self.steering.load().as_ref()?.entrance_at(destination, is_local_address)
    }
}
