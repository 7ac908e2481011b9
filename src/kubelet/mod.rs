//! The listener that the API server and scrapers dial, in a kubelet's place.

mod caller;
mod first_head;
mod forward;
mod gateway;
mod http1;
mod http2;
mod locate;
mod refusal;
mod request;
pub mod response;
pub mod route;
mod server;
mod socket;
mod tally;
pub mod upgrade;

pub use caller::Caller;
pub use gateway::Gateway;
pub use locate::Locator;
pub use refusal::{Body, Refusal, reply};
pub use server::{Handler, HttpsServer, ServingCertificate};
pub use tally::Tally;
