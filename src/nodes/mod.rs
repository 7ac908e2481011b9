//! The node directory: which edge node has which name and address, and which gateway holds it.
//!
//! It does no I/O; `watches` fills it.

mod changes;
mod condition;
mod directory;
mod holder;
pub(crate) mod holding;
mod index;
mod labels;
mod multimap;
mod names;
mod node;
mod owner;
mod policy;
mod replicas;
mod search;
mod service_ports;

pub(crate) use changes::{Changes, Subscription};
pub(crate) use condition::{CONDITION_TYPE, FORMER_CONDITION_TYPE, Reason, TunnelCondition};
pub use directory::Directory;
pub(crate) use holder::{HOLDER_ANNOTATION, Holder};
pub(crate) use labels::Labels;
pub(crate) use multimap::Multimap;
pub(crate) use names::{NAMES_SHOWN, Names, some_names};
pub use node::Node;
pub(crate) use node::{EDGE_LABEL, Listing, Role};
pub(crate) use owner::Owner;
pub use policy::NamePolicy;
pub(crate) use policy::{LeftOut, SECOND_ADDRESS};
pub(crate) use replicas::{PodState, Replica, Replicas, Source};
pub(crate) use search::{Candidates, Claim, Mismatch};
pub(crate) use service_ports::external_addresses;
