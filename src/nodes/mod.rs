//! The node directory: which edge nodes exist, and which names each may be known by.

mod address;
mod directory;
mod policy;
mod search;

pub use address::{Address, NodeName};
pub use directory::{Directory, Listing, Node, Owner};
pub use policy::{LeftOut, NamePolicy};
pub use search::{Candidates, Claim};
