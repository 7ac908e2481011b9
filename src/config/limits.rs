//! Every bound that an operator can move. `docs/settings.md` gives the reason for each.

use std::time::Duration;

use anyhow::ensure;
use serde::Deserialize;

use super::units::{Size, count, duration};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    #[serde(deserialize_with = "duration")]
    pub handshake: Duration,
    #[serde(deserialize_with = "duration")]
    pub request_head: Duration,
    #[serde(deserialize_with = "duration")]
    pub idle: Duration,
    pub request_head_size: Size,
    #[serde(deserialize_with = "duration")]
    pub first_byte: Duration,
    #[serde(deserialize_with = "duration")]
    pub tunnel_silence: Duration,
    #[serde(deserialize_with = "duration")]
    pub caller_silence: Duration,
    pub tunnel_message: Size,
    #[serde(deserialize_with = "count")]
    pub streams_per_node: usize,
    #[serde(deserialize_with = "count")]
    pub reach_streams_per_node: usize,
    pub stream_buffer: Size,
    pub spool_per_stream: Size,
    pub spool_total: Size,
    #[serde(deserialize_with = "count")]
    pub fleet_addresses: usize,
    #[serde(deserialize_with = "count")]
    pub unauthenticated_connections: usize,
    #[serde(deserialize_with = "count")]
    pub connections: usize,
    #[serde(deserialize_with = "count")]
    pub reach_connections: usize,
    #[serde(deserialize_with = "duration")]
    pub drain: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            handshake: Duration::from_secs(10),
            request_head: Duration::from_secs(10),
            idle: Duration::from_secs(90),
            request_head_size: Size::kib(512),
            first_byte: Duration::from_secs(30),
            tunnel_silence: Duration::from_secs(25),
            caller_silence: Duration::from_mins(10),
            tunnel_message: Size::kib(1 << 10),
            streams_per_node: 256,
            reach_streams_per_node: 256,
            stream_buffer: Size::kib(256),
            spool_per_stream: Size::kib(1 << 20),
            spool_total: Size::kib(4 << 20),
            fleet_addresses: 8000,
            unauthenticated_connections: 1024,
            connections: 16_384,
            reach_connections: 16_384,
            drain: Duration::from_secs(25),
        }
    }
}

impl Limits {
    /// This also covers reading the next head, so it is never shorter than `requestHead`.
    pub fn between_requests(&self) -> Duration {
        self.idle.max(self.request_head)
    }

    pub(super) fn validate(&self) -> anyhow::Result<()> {
        for (key, wait) in [
            ("handshake", self.handshake),
            ("requestHead", self.request_head),
            ("idle", self.idle),
            ("firstByte", self.first_byte),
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
