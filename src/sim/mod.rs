//! A simulated edge and a caller, for the demo, the tests and the benchmarks.

mod caller;
mod commands;
mod edge;
mod edged;
mod exec;
mod pki;
mod runtime;
mod setup;

pub use caller::{Caller, Connection, Dial, Page};
pub use commands::sequence;
pub use edge::{Dialler, Edge, Observed};
pub use exec::{Exec, ExecInput, ExecOutput, Outcome, Received};
pub use pki::{Identity, TestCa};
pub use setup::Setup;
