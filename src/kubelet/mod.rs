//! The kubelet API, which the API server and scrapers call: it parses the route, finds the node,
//! authorizes the caller and forwards the request.

mod body;
mod forward;
mod gateway;
mod inflate;
mod locate;
mod log_text;
mod reach;
mod refusal;
mod request;
pub(crate) mod route;
pub(crate) mod upgrade;

pub(crate) use gateway::Gateway;
pub(crate) use locate::Locator;
pub(crate) use reach::Reach;
