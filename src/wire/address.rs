//! Validated node names and addresses.

use std::borrow::Borrow;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use x509_parser::prelude::GeneralName;

/// A Node's name: a DNS subdomain in lower case, and so safe in any URL, header or log line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeName(Arc<str>);

impl NodeName {
    /// Returns the name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for NodeName {
    type Err = InvalidName;

    /// Edges announce their name as configured; only the Node's is lowercased.
    fn from_str(text: &str) -> Result<Self, InvalidName> {
        match is_dns_name(text) {
            true => Ok(Self(text.to_ascii_lowercase().into())),
            false => Err(InvalidName(text.chars().take(MAX_NAME).collect())),
        }
    }
}

impl TryFrom<String> for NodeName {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        text.parse()
    }
}

impl Borrow<str> for NodeName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Something a caller can dial, and so a subject alternative name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Address {
    Ip(IpAddr),
    Dns(NodeName),
}

impl Address {
    /// Reads a subject alternative name, if it is an IP address or a plain DNS name.
    pub(crate) fn in_certificate(name: &GeneralName<'_>) -> Option<Self> {
        match name {
            GeneralName::DNSName(name) => name.parse().ok().map(Self::Dns),
            GeneralName::IPAddress(bytes) => (<[u8; 4]>::try_from(*bytes).map(IpAddr::from))
                .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
                .ok()
                .map(Self::from),
            _ => None,
        }
    }

    /// Returns the IP address, unless this is a DNS name.
    pub fn ip(&self) -> Option<IpAddr> {
        if let Self::Ip(ip) = self { Some(*ip) } else { None }
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        Self::Ip(ip.to_canonical())
    }
}

impl FromStr for Address {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let unbracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        match unbracketed.unwrap_or(text).parse::<IpAddr>() {
            Ok(ip) => Ok(ip.into()),
            Err(_) => text.strip_suffix('.').unwrap_or(text).parse().map(Self::Dns),
        }
    }
}

impl TryFrom<String> for Address {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

/// The error for text that is no valid name or address.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a valid name: use letters, digits, '-' and '.', 253 at most")]
pub struct InvalidName(String);

const MAX_NAME: usize = 253;

fn is_dns_name(text: &str) -> bool {
    text.len() <= MAX_NAME
        && text.split('.').all(|label| {
            !label.is_empty()
                && !label.starts_with('-')
                && !label.ends_with('-')
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_address_are_equal() {
        for (spelling, plain) in [
            ("Edge-A.Example.", "edge-a.example"),
            ("::ffff:192.168.1.100", "192.168.1.100"),
            ("[FD00:0::1]", "fd00::1"),
        ] {
            assert_eq!(spelling.parse::<Address>().unwrap().to_string(), plain);
        }
    }

    #[test]
    fn anything_but_a_dns_name_is_refused() {
        let long = "a".repeat(254);
        for text in ["", "*.example", "a b", "a\nb", "a..b", "-a", "a/b", "é", "edgegate:fleet", &long] {
            assert!(text.parse::<Address>().is_err(), "{text:?}");
        }
    }
}
