//! Every bound that an operator can move. `docs/settings.md` gives the reason for each.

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
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(10))]
    pub handshake: Duration,
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(10))]
    pub request_head: Duration,
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(90))]
    pub idle: Duration,
    #[default(Size::kib(512))]
    pub request_head_size: Size,
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(30))]
    pub first_byte: Duration,
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(8))]
    pub redial_wait: Duration,
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_mins(1))]
    pub log_resume: Duration,
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_secs(25))]
    pub tunnel_silence: Duration,
    #[serde(deserialize_with = "duration")]
    #[default(Duration::from_mins(10))]
    pub caller_silence: Duration,
    #[default(Size::kib(1 << 10))]
    pub tunnel_message: Size,
    #[serde(deserialize_with = "count")]
    #[default(256)]
    pub streams_per_node: usize,
    #[serde(deserialize_with = "count")]
    #[default(256)]
    pub reach_streams_per_node: usize,
    #[default(Size::kib(256))]
    pub stream_buffer: Size,
    #[default(Size::kib(1 << 20))]
    pub spool_per_stream: Size,
    #[default(Size::kib(4 << 20))]
    pub spool_total: Size,
    #[serde(deserialize_with = "count")]
    #[default(8000)]
    pub fleet_addresses: usize,
    #[serde(deserialize_with = "count")]
    #[default(1024)]
    pub unauthenticated_connections: usize,
    #[serde(deserialize_with = "count")]
    #[default(16_384)]
    pub connections: usize,
    #[serde(deserialize_with = "count")]
    #[default(16_384)]
    pub reach_connections: usize,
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
