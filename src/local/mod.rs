//! What every operating system offers: this host's addresses, a one-off request, and running a program.

mod address;
mod fetch;
mod program;

pub(crate) use address::{is_local_address, may_be_local_address};
pub(crate) use fetch::{fetch, read_text};
pub(crate) use program::run as run_program;
