//! Prometheus metrics. Every label value is a literal in this crate, so series stay bounded.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::logging::DROPPED_LINES;

type Label = (&'static str, &'static str);
type Counters<const LABELS: usize> = Family<[Label; LABELS], Counter>;

pub struct Metrics {
    registry: Registry,
    pub requests: Counters<2>,
    pub first_byte_seconds: Histogram,
    pub stream_bytes: Counters<1>,
    pub streams: Gauge,
    pub spool_bytes: Gauge,
    pub connections: Gauge,
    pub reach_connections: Gauge,
    pub handshakes: Counters<1>,
    pub nodes: Gauge,
    pub tunnels: Gauge,
    pub tunnel_events: Counters<1>,
    pub issuances: Counters<1>,
    pub certificate_expiry: Gauge,
    pub reloads: Counters<1>,
    pub node_writes: Counters<1>,
    pub audit_dropped: Counter,
    pub ready: Gauge,
    pub cloud_stream_on: Gauge,
    pub cloud_stream_open: Gauge,
    pub kubelet_port: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("edgegate");
        let r = &mut registry;
        let first_byte_seconds = Histogram::new(exponential_buckets(0.002, 2.5, 11));
        r.register("first_byte_seconds", "Time from opening a stream to the edge's answer", first_byte_seconds.clone());
        r.register("log_dropped", "Log lines lost because their output was too slow or failed", DROPPED_LINES.clone());
        Self {
            first_byte_seconds,
            requests: add(r, "requests", "Finished requests, by route and by how they ended"),
            stream_bytes: counters(
                r,
                "stream_bytes",
                "Bytes carried by finished requests",
                "direction",
                &["to_edge", "to_caller"],
            ),
            streams: add(r, "streams", "Open streams"),
            spool_bytes: add(r, "spool_bytes", "Bytes on disk that wait for slow callers"),
            connections: add(r, "connections", "Authenticated callers' connections"),
            reach_connections: add(r, "reach_connections", "Connections that relays carry to nodes' and pods' ports"),
            handshakes: counters(r, "handshakes", "Callers' TLS handshakes", "result", &["ok", "failed"]),
            nodes: add(r, "nodes", "Edge nodes in the directory"),
            tunnels: add(r, "tunnels", "Tunnels held by this gateway"),
            tunnel_events: counters(
                r,
                "tunnel_events",
                "Tunnels connected, lost and refused",
                "event",
                &["connected", "lost", "refused", "untrusted"],
            ),
            issuances: counters(r, "issuances", "Attempts to get a serving certificate", "result", &["ok", "failed"]),
            certificate_expiry: add(
                r,
                "certificate_expiry_timestamp_seconds",
                "When the first cached certificate expires; 0 with none",
            ),
            reloads: counters(r, "reloads", "Loads of a changed CA, certificate or key", "result", &["ok", "failed"]),
            node_writes: counters(r, "node_writes", "Writes of a Node's kubelet port", "result", &["ok", "failed"]),
            audit_dropped: add(r, "audit_dropped", "Audit lines lost because their output was too slow or failed"),
            ready: add(r, "ready", "1 when /readyz passes"),
            cloud_stream_on: add(r, "cloudstream_on", "1 while the gateway leaves its ports free for cloudStream"),
            cloud_stream_open: add(r, "cloudstream_open", "cloudcores whose cloudStream answers despite the steering"),
            kubelet_port: add(r, "kubelet_port", "The port on Nodes that leads to this gateway; 0 with none"),
            registry,
        }
    }
}

impl Metrics {
    pub fn render(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).ok();
        text
    }

    pub fn count_result(counters: &Counters<1>, ok: bool) {
        counters.get_or_create(&[("result", if ok { "ok" } else { "failed" })]).inc();
    }
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Each series starts at zero, so that `increase()` sees its first event.
fn counters(
    registry: &mut Registry,
    name: &str,
    help: &str,
    label: &'static str,
    values: &[&'static str],
) -> Counters<1> {
    let family: Counters<1> = add(registry, name, help);
    for value in values {
        family.get_or_create(&[(label, value)]).inc_by(0);
    }
    family
}

/// Counts in a gauge until dropped, so that a cancelled task still settles.
pub(crate) struct Held(Gauge);

impl Held {
    pub(crate) fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.dec();
    }
}
