//! What this module needs to know about tunnels. `tunnel::Registry` supplies it.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::broadcast;

use crate::wire::NodeName;

pub(crate) trait Tunnels: Send + Sync + 'static {
    fn events(&self) -> broadcast::Receiver<TunnelEvent>;

    /// When the node's tunnel to this gateway was opened, if it has one.
    fn opened_at(&self, node: &NodeName) -> Option<SystemTime>;

    /// Pings the edge, and says whether it answered.
    fn answers(&self, node: &NodeName) -> impl Future<Output = bool> + Send;
}

#[derive(Clone, Debug)]
pub(crate) struct TunnelEvent {
    pub node: NodeName,
    pub change: TunnelChange,
}

#[derive(Clone, Debug)]
pub(crate) enum TunnelChange {
    Connected,
    Lost(Arc<str>),
    Refused(Arc<str>),
}
