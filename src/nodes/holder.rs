//! The Node annotation that names the gateway with the tunnel, and the port that goes with it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub(crate) const HOLDER_ANNOTATION: &str = "edgegate/holder";
const FORMAT_VERSION: u32 = 1;

/// The gateway that holds a node's tunnel. An edge can write its own Node, so readers must check this value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// Kept here as well as in the status, which some edges reset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_port: Option<u16>,
    /// It grows with each write. Release 0.2.0 ignores this field and the next, and writes neither.
    #[serde(default)]
    pub generation: u64,
    /// Another gateway that has a tunnel for the node, and waits for the holder's answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub challenger: Option<IpAddr>,
}

impl Holder {
    /// Makes a value in the current format.
    pub fn new(address: Option<IpAddr>, shared_port: Option<u16>) -> Self {
        Self { version: FORMAT_VERSION, address, shared_port, generation: 0, challenger: None }
    }

    /// Reads the annotation's text, if its format is known.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str::<Self>(text).ok().filter(|holder| holder.version == FORMAT_VERSION)
    }

    /// Returns the annotation's text.
    pub fn encode(self) -> String {
        serde_json::json!(self).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_version_1_opens() {
        let text = r#"{"address":"10.0.0.3","sharedPort":10400,"version":1}"#;
        let holder = Holder::new("10.0.0.3".parse().ok(), Some(10400));
        assert_eq!(Holder::parse(text), Some(holder));

        let text = r#"{"address":"10.0.0.3","challenger":"10.0.0.4","generation":7,"sharedPort":10400,"version":1}"#;
        let holder = Holder { generation: 7, challenger: "10.0.0.4".parse().ok(), ..holder };
        assert_eq!((Holder::parse(text), holder.encode().as_str()), (Some(holder), text));
    }
}
