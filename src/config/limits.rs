//! Every bound that an operator can move, with the reason for its default and what happens past it.

use std::time::Duration;

use anyhow::ensure;
use serde::Deserialize;
use smart_default::SmartDefault;

use super::units::{Size, count, duration};

/// How long a gateway or a relay that is stopping waits for open streams, by default.
pub(crate) const DRAIN: Duration = Duration::from_secs(25);

/// The section `limits` of the settings.
#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    /// The API server's own limit for a TLS handshake. Past it, the connection is closed.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(10))]
    pub handshake: Duration,
    /// A caller that takes longer to send its request is disconnected, and so is one that has no request authorized in
    /// this time. It is also how long an HTTP/2 caller may go on asking after it was told to close.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(10))]
    pub request_head: Duration,
    /// The wait for the next request, once one was authorized. It is as on a kubelet, so that a scraper keeps its
    /// connection between scrapes.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(90))]
    pub idle: Duration,
    /// A request's line and headers, as encoded for the edge, which truncates a message at 1 MiB. A caller without a
    /// client certificate gets at most 96 KiB. A longer request gets the status 431.
    #[default(Size::kib(512))]
    pub request_head_size: Size,
    /// The edge sends no error when it cannot reach edged, so after this time the gateway gives up with 504, or 502 for
    /// logs. It also bounds the wait for the runtime to start a command.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(30))]
    pub first_byte: Duration,
    /// How long after a tunnel's end, or the gateway's start, requests wait for the edge. Later ones fail at once. It
    /// is under the 10 s that the API server allows a handshake, and Prometheus a scrape.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(8))]
    pub redial_wait: Duration,
    /// The longest drop of a link that a followed log outlives. It waits twice as long and `redialWait` more, because an
    /// edge can take as long again to notice a silent drop. It then ends as cut.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_mins(1))]
    pub log_resume: Duration,
    /// A tunnel and its streams end when the edge sends nothing for this long, or answers nothing that the gateway has
    /// sent. The gateway pings only an edge that owes an answer or has been quiet for 30% of this time. edgecore pings
    /// every 5 s, so below 17 s an idle tunnel costs more bytes.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(25))]
    pub tunnel_silence: Duration,
    /// A caller that takes no byte and answers no TCP probe for this long is dropped. It leaves time to read in a
    /// pager. It also ends a command that neither reads its waiting stdin nor writes, where the gateway cannot see
    /// whether kubectl is still there.
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_mins(10))]
    pub caller_silence: Duration,
    /// KubeEdge's own limit for one message. A longer one ends the tunnel.
    #[default(Size::kib(1 << 10))]
    pub tunnel_message: Size,
    /// Each stream costs the edge a connection. `src/tunnel/quota.rs` shares them out, and a request past its share
    /// gets the status 429, or 502 for logs.
    #[serde(deserialize_with = "count")]
    #[default(256)]
    pub streams_per_node: usize,
    /// The same for reach, which has these streams to itself because its callers may be anonymous.
    #[serde(deserialize_with = "count")]
    #[default(256)]
    pub reach_streams_per_node: usize,
    /// The memory for one stream's unread output, which is allocated as needed. The rest goes to the spool. It also
    /// bounds what the kernel holds for each caller's connection.
    #[default(Size::kib(256))]
    pub stream_buffer: Size,
    /// The disk space for one stream's unread output. Past it, the stream is cut. If the stream is alone on its tunnel,
    /// the gateway stops reading from the edge instead.
    #[default(Size::kib(1 << 20))]
    pub spool_per_stream: Size,
    /// The same for all streams together. The last eighth is kept for short backlogs, and reach may use half.
    #[default(Size::kib(4 << 20))]
    pub spool_total: Size,
    /// The addresses in the fleet certificate. Go before 1.23 accepts no larger one. The rest are left out, and the log
    /// points to the relay.
    #[serde(deserialize_with = "count")]
    #[default(8000)]
    pub fleet_addresses: usize,
    /// Connections with no authorized request yet, for each of the kubelet and tunnel ports, and at most an eighth of
    /// the open-file limit. To make room, one from the address with the most is closed: after 250 ms without a
    /// `ClientHello`, or else after 1 s for a caller and 5 s for an edge. Behind a relay, the address is its caller's.
    /// A flood from very many addresses still delays honest peers.
    #[serde(deserialize_with = "count")]
    #[default(1024)]
    pub unauthenticated_connections: usize,
    /// Connections with an authorized request. One user gets three quarters of what the others have left, and then the
    /// status 503.
    #[serde(deserialize_with = "count")]
    #[default(16_384)]
    pub connections: usize,
    /// Connections that relays carry to node ports and pod ports, which do not count as `connections`. One address gets
    /// three quarters of what the others have left.
    #[serde(deserialize_with = "count")]
    #[default(16_384)]
    pub reach_connections: usize,
    /// How long a gateway that is stopping keeps its tunnels. It fits in the 30 s that Kubernetes and the systemd unit
    /// allow, and the chart raises its grace period to match. Streams that are still open are cut 3 s before its end,
    /// or halfway through a short one, which leaves time to tell their callers.
    #[serde(deserialize_with = "duration")]
    #[default(DRAIN)]
    pub drain: Duration,
}

impl Limits {
    /// Returns how long a connection may wait for its next request. This also covers reading the next head, so it is
    /// never shorter than `requestHead`.
    pub fn between_requests(&self) -> Duration {
        self.idle.max(self.request_head)
    }

    pub(super) fn validate(&self) -> anyhow::Result<()> {
        for (key, wait) in [
            ("handshake", self.handshake),
            ("requestHead", self.request_head),
            ("idle", self.idle),
            ("firstByte", self.first_byte),
            ("redialWait", self.redial_wait),
            ("logResume", self.log_resume),
            ("tunnelSilence", self.tunnel_silence),
            ("callerSilence", self.caller_silence),
            ("drain", self.drain),
        ] {
            let sensible = Duration::from_millis(100)..=Duration::from_hours(24);
            ensure!(sensible.contains(&wait), "limits.{key} must be between 100ms and 24h");
        }
        for (key, count) in [
            ("streamsPerNode", self.streams_per_node),
            ("reachStreamsPerNode", self.reach_streams_per_node),
            ("fleetAddresses", self.fleet_addresses),
            ("unauthenticatedConnections", self.unauthenticated_connections),
            ("connections", self.connections),
            ("reachConnections", self.reach_connections),
        ] {
            ensure!((1..=1 << 24).contains(&count), "limits.{key} must be between 1 and 16777216");
        }
        for (key, size, most) in [
            // The edge silently truncates a message over 1 MiB.
            ("requestHeadSize", self.request_head_size, Size::kib(1 << 10)),
            ("tunnelMessage", self.tunnel_message, Size::kib(64 << 10)),
            ("streamBuffer", self.stream_buffer, Size::kib(1 << 20)),
        ] {
            ensure!((Size::kib(8)..=most).contains(&size), "limits.{key} must be between 8KiB and {most}");
        }
        Ok(())
    }
}
