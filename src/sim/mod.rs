//! What `edgegate demo` needs: a simulated edge, a caller and throwaway CAs. The tests build on it,
//! and bring a fuller kubelet of their own in `tests/support/kubelet`.

pub(crate) mod caller;
mod demo_kubelet;
pub(crate) mod edge;
pub(crate) mod exec;
mod pki;
mod request;
pub mod runtime;
mod setup;

pub(crate) use caller::Connection;
pub use caller::{Caller, Dial, Page};
pub(crate) use demo_kubelet::demo_kubelet;
pub use edge::Dialler;
pub use pki::{Identity, TestCa};
pub use request::Request;
pub use setup::Setup;
