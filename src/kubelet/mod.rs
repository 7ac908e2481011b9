//! The kubelet API, which the API server and scrapers call: it parses the route, finds the node,
//! authorizes the caller and forwards the request.

mod copy;
mod follow;
mod forward;
mod gateway;
mod inflate;
mod locate;
mod request;
pub(crate) mod route;
mod rules;
mod tar;

pub(crate) use forward::Edged;
pub(crate) use gateway::Gateway;
pub(crate) use locate::Locator;
pub(crate) use rules::AccessRules;
