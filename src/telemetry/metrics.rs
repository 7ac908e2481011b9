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

/// Every metric of the gateway.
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
    pub nodes_ready: Gauge,
    pub nodes_unreachable: Gauge,
    pub api_servers_without_relay: Gauge,
    pub tunnels: Gauge,
    pub tunnel_events: Counters<1>,
    pub issuances: Counters<1>,
    pub certificate_expiry: Gauge,
    pub certificates_signed: Gauge,
    pub certificates_waiting: Gauge,
    pub certificates_unstored: Gauge,
    pub certificate_store_bytes: Gauge,
    pub certificate_store_writes: Counters<1>,
    pub certificate_store_written_bytes: Counter,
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
        let stream_bytes = register(r, "stream_bytes", "Bytes carried by finished requests");
        let tunnel_events = register(r, "tunnel_events", "Tunnels connected, lost, refused and untrusted");
        Self {
            first_byte_seconds,
            requests: register(r, "requests", "Finished requests, by route and by how they ended"),
            stream_bytes: zeroed(stream_bytes, "direction", &["to_edge", "to_caller"]),
            streams: register(r, "streams", "Open streams"),
            spool_bytes: register(r, "spool_bytes", "Bytes on disk that wait for slow callers"),
            connections: register(r, "connections", "Connections with an authorized request"),
            reach_connections: register(
                r,
                "reach_connections",
                "Connections that relays carry to nodes' and pods' ports",
            ),
            handshakes: results(r, "handshakes", "Callers' TLS handshakes"),
            nodes: register(r, "nodes", "Edge nodes in the directory"),
            nodes_ready: register(r, "nodes_ready", "Edge nodes that are Ready"),
            nodes_unreachable: register(
                r,
                "nodes_unreachable",
                "Edge nodes that are Ready, and have no tunnel to any gateway",
            ),
            api_servers_without_relay: register(
                r,
                "api_servers_without_relay",
                "Nodes with an API server and no ready relay",
            ),
            tunnels: register(r, "tunnels", "Tunnels held by this gateway"),
            tunnel_events: zeroed(tunnel_events, "event", &["connected", "lost", "refused", "untrusted"]),
            issuances: results(r, "issuances", "Attempts to get a serving certificate"),
            certificate_expiry: register(
                r,
                "certificate_expiry_timestamp_seconds",
                "When the first cached certificate expires; 0 with none",
            ),
            certificates_signed: register(r, "certificates_signed", "Current certificates in hand"),
            certificates_waiting: register(
                r,
                "certificates_waiting",
                "Certificates that are needed, and not signed yet",
            ),
            certificates_unstored: register(r, "certificates_unstored", "Signed certificates that no Secret holds yet"),
            certificate_store_bytes: register(r, "certificate_store_bytes", "The size of the values in the Secrets"),
            certificate_store_writes: results(r, "certificate_store_writes", "Writes of a Secret"),
            certificate_store_written_bytes: register(
                r,
                "certificate_store_written_bytes",
                "The sum of those Secrets' sizes",
            ),
            reloads: results(r, "reloads", "Loads of a changed CA, certificate or key"),
            node_writes: results(r, "node_writes", "Writes of a Node's kubelet port or condition"),
            audit_dropped: register(r, "audit_dropped", "Audit lines lost because their output was too slow or failed"),
            ready: register(r, "ready", "1 when /readyz passes"),
            cloud_stream_on: register(r, "cloudstream_on", "1 while the gateway leaves its ports free for cloudStream"),
            cloud_stream_open: register(
                r,
                "cloudstream_open",
                "cloudcores whose cloudStream answers despite the steering",
            ),
            kubelet_port: register(r, "kubelet_port", "The port on Nodes that leads to this gateway; 0 with none"),
            registry,
        }
    }
}

impl Metrics {
    /// Returns the metrics in Prometheus's text format.
    pub fn render(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).ok();
        text
    }

    /// Counts one success or one failure.
    pub fn count_result<T, E>(counters: &Counters<1>, result: &Result<T, E>) {
        counters.get_or_create(&[("result", if result.is_ok() { "ok" } else { "failed" })]).inc();
    }
}

/// Adds a metric to `registry`, and returns it.
pub(crate) fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn results(registry: &mut Registry, name: &str, help: &str) -> Counters<1> {
    zeroed(register(registry, name, help), "result", &["ok", "failed"])
}

/// Starts each series at zero, so that `increase()` sees its first event.
fn zeroed(family: Counters<1>, label: &'static str, values: &[&'static str]) -> Counters<1> {
    for value in values {
        family.get_or_create(&[(label, value)]).inc_by(0);
    }
    family
}

/// Counts in a gauge until dropped, so that a cancelled task still settles.
pub(crate) struct Held(Gauge);

impl Held {
    /// Adds one to `gauge`.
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
