//! The things other than edge nodes that hold addresses.

use derive_more::Display;

/// Something other than an edge node that holds addresses.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Display)]
pub enum Owner {
    #[display("the API server")]
    ApiServer(String),
    #[display("the Service {_0}")]
    Service(String),
    #[display("the non-edge node {_0}")]
    CloudNode(String),
    /// Only the approver knows these.
    #[display("the node {_0}, which has been a cloud node; if it is one no longer, delete that Node")]
    RecordedCloudNode(String),
    /// These include its load balancer, which is no host of the cloud's.
    #[display("the API server, whose certificate names it")]
    ApiServerCertificate,
    #[display("a gateway")]
    Gateways,
}

impl Owner {
    /// Says whether the owner is the API server or a cloud node.
    pub(crate) fn is_host(&self) -> bool {
        matches!(self, Self::ApiServer(_) | Self::CloudNode(_))
    }
}
