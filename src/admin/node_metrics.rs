//! The metrics that have a `node` label. They have a page of their own, so that a large fleet can do without them.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Admin;
use crate::telemetry::register;

type ByNode<Metric> = Family<[(&'static str, String); 1], Metric>;

impl Admin {
    /// Every gateway lists every node, so that a counter is seen at zero before its first event.
    pub(super) fn node_metrics(&self) -> String {
        let mut registry = Registry::with_prefix("edgegate_node");
        let r = &mut registry;
        let up: ByNode<Gauge> = register(r, "tunnel_up", "1 while this gateway holds the node's tunnel");
        let ready: ByNode<Gauge> = register(r, "ready", "0 while Kubernetes does not have the node as Ready");
        let breaks: ByNode<Counter> =
            register(r, "tunnel_breaks", "Tunnels that ended, however soon the edge was back");
        let round_trip: ByNode<Gauge<f64, AtomicU64>> =
            register(r, "round_trip_seconds", "How long the edge took to answer the last ping");
        let bytes: Family<[(&str, String); 2], Counter> =
            register(r, "link_bytes", "Bytes that tunnels have put on the link, with TLS, TCP and IP");
        for node in self.directory.nodes() {
            let label = [("node", node.name.to_string())];
            let session = self.tunnels.session(&node.name).ok();
            let totals = self.tunnels.totals(&node.name);
            up.get_or_create(&label).set(session.is_some().into());
            ready.get_or_create(&label).set((node.is_ready != Some(false)).into());
            breaks.get_or_create(&label).inc_by(totals.breaks);
            if let Some(time) = session.and_then(|session| session.round_trip()) {
                round_trip.get_or_create(&label).set(time.as_secs_f64());
            }
            for (direction, count) in
                [("to_edge", totals.link_bytes_to_edge), ("from_edge", totals.link_bytes_from_edge)]
            {
                bytes.get_or_create(&[("node", node.name.to_string()), ("direction", direction.into())]).inc_by(count);
            }
        }
        let mut text = String::new();
        encode(&mut text, &registry).ok();
        text
    }
}
