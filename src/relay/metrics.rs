//! The relay's metrics. Anyone who reaches the host can read them, so they name no node and give no fleet's size.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, StatusCode};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use super::port::share_port;
use super::routes::Routes;
use crate::admin::{OPEN_METRICS, PlainServer};
use crate::https::{Denial, Form, Refusal, reply};
use crate::telemetry::register;

const DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct RelayMetrics {
    registry: Registry,
    ready: Gauge,
    gateways: Gauge,
    pub open: Gauge,
    pub accepted: Counter,
    pub failed: Counter,
}

impl RelayMetrics {
    pub(super) fn new() -> Arc<Self> {
        let mut registry = Registry::with_prefix("edgegate_relay");
        let r = &mut registry;
        Arc::new(Self {
            ready: register(r, "ready", "1 while the packet rules are written and current"),
            gateways: register(r, "gateways", "Addresses of gateways that the relay knows"),
            open: register(r, "open_connections", "Captured connections that are open"),
            accepted: register(r, "connections", "Captured connections"),
            failed: register(r, "failures", "Captured connections that no gateway took"),
            registry,
        })
    }

    /// Serves `/metrics` for ever. `fault` says why the relay is not ready.
    pub(super) async fn serve(self: Arc<Self>, port: u16, routes: Arc<Routes>, fault: watch::Receiver<Option<String>>) {
        let listener =
            share_port((Ipv6Addr::UNSPECIFIED, port).into(), "--metrics-port", "Stop the program that holds it").await;
        let render = move |request: Request<()>| {
            if request.uri().path() != "/metrics" {
                return Refusal::from(Denial::NoSuchRoute).into_response(Form::Text);
            }
            self.ready.set(fault.borrow().is_none().into());
            self.gateways.set(routes.directory.replicas().borrow().all().count().try_into().unwrap_or(i64::MAX));
            let mut text = String::new();
            encode(&mut text, &self.registry).ok();
            reply(StatusCode::OK, OPEN_METRICS, text)
        };
        let server = PlainServer::new(DEADLINE, move |request| std::future::ready(render(request)));
        loop {
            let (socket, peer) = listener.accept().await;
            server.spawn(socket, peer).await;
        }
    }
}
