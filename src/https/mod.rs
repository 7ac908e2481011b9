//! An HTTPS server: it accepts connections, does the TLS handshake, speaks HTTP/1.1 and HTTP/2, and
//! finds out who is calling. A `Handler` chooses the certificate and answers the requests.

mod audit;
mod caller;
mod context;
mod credentials;
pub(crate) mod first_head;
mod handler;
mod http1;
mod http2;
mod origin;
mod refusal;
mod server;
mod socket;
mod stand_in;
mod streams;

pub(crate) use audit::RequestAudit;
pub(crate) use caller::{Caller, Switch};
pub(crate) use context::Context;
pub(crate) use first_head::LongQuery;
pub(crate) use handler::{Handler, Hello, NoCertificate, ServingCertificate};
pub(crate) use refusal::{Body, Cause, Denial, Form, Refusal, failure_status, reply, whole};
pub(crate) use server::HttpsServer;
pub(crate) use stand_in::StandIn;
pub(crate) use streams::OpenStreams;
