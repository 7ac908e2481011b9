//! What this module needs to know about tunnels. `tunnel::Registry` supplies it.

use std::sync::Arc;
use std::time::SystemTime;

use super::Subscription;
use crate::wire::NodeName;

pub(crate) trait Tunnels: Send + Sync + 'static {
    /// The nodes whose tunnels open or end.
    fn changes(&self) -> Subscription<NodeName>;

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
