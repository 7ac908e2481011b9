//! Values as people write them. Each is read as text, so quotes around it make no difference.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use ipnet::IpNet;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub(super) fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    humantime::parse_duration(&text)
        .map_err(|_| D::Error::custom(format!("{text:?} is no duration; give a number and a unit, as in 30s or 24h")))
}

pub(super) fn optional_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    duration(deserializer).map(Some)
}

pub(super) fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.to_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Ok(true),
        "false" | "no" | "n" | "off" => Ok(false),
        _ => Err(D::Error::custom(format!("{text:?} is neither true nor false"))),
    }
}

pub(super) fn optional_switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<bool>, D::Error> {
    switch(deserializer).map(Some)
}

/// One of an enum's words, in any case.
pub(super) fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(deserializer: D) -> Result<T, D::Error> {
    let text = String::deserialize(deserializer)?;
    T::from_str(&text, true).map_err(|_| {
        let words = T::value_variants().iter().filter_map(T::to_possible_value);
        let words: Vec<_> = words.map(|word| word.get_name().to_owned()).collect();
        D::Error::custom(format!("{text:?} is not one of {}", words.join(", ")))
    })
}

pub(super) fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let text = String::deserialize(deserializer)?;
    // Helm writes a million as 1e+06.
    (text.parse::<f64>().ok().and_then(|number| number.to_string().parse().ok()))
        .ok_or_else(|| D::Error::custom(format!("{text:?} is not a whole number")))
}

/// One CIDR range or a list of them. An address alone is a range of one.
pub(super) fn ranges<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a list of CIDR ranges, as in [192.168.0.0/16]")]
    enum Ranges {
        One(String),
        Many(Option<Vec<String>>),
    }
    let texts = match Ranges::deserialize(deserializer)? {
        Ranges::One(text) => vec![text],
        Ranges::Many(texts) => texts.unwrap_or_default(),
    };
    texts.iter().map(|text| address_range(text).map_err(D::Error::custom)).collect()
}

/// One port or a list of them.
pub(super) fn ports<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u16>, D::Error> {
    let values = match Value::deserialize(deserializer)? {
        Value::Null => Vec::new(),
        Value::Array(values) => values,
        one => vec![one],
    };
    let texts = values.iter().map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
    texts.map(|text| Port::try_from(text).map(Port::get).map_err(D::Error::custom)).collect()
}

/// Reads a range of addresses, such as `10.0.0.0/8`.
pub(crate) fn address_range(text: &str) -> Result<IpNet, String> {
    (text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)))
        .ok_or_else(|| format!("{text:?} is not a CIDR range, such as 192.168.0.0/16"))
}

/// A port alone listens on every address.
pub(super) fn public_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    listen_address(&String::deserialize(deserializer)?, Ipv6Addr::UNSPECIFIED.into()).map_err(D::Error::custom)
}

/// A port alone stays on loopback.
pub(super) fn private_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    listen_address(&String::deserialize(deserializer)?, Ipv4Addr::LOCALHOST.into()).map_err(D::Error::custom)
}

fn listen_address(text: &str, default: IpAddr) -> Result<SocketAddr, String> {
    let at = |ip: IpAddr, port: &str| port.parse().ok().map(|port| SocketAddr::new(ip, port));
    let address = match text.rsplit_once(':') {
        None => at(default, text),
        Some(("" | "*", port)) => at(Ipv6Addr::UNSPECIFIED.into(), port),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => at(Ipv4Addr::LOCALHOST.into(), port),
        Some(_) => text.parse().ok(),
    };
    address.ok_or_else(|| {
        format!("cannot listen on {text:?}; give a port, or an IP address and a port, as in 10.0.0.3:10003")
    })
}

/// A TCP port other than 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Port(NonZeroU16);

impl Port {
    /// Returns the port's number.
    pub fn get(self) -> u16 {
        self.0.get()
    }
}

impl TryFrom<String> for Port {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("{text:?} is not a port; give a number from 1 to 65535"))
    }
}

/// A number of bytes, written as `256KiB`, `1Gi`, `4G` or `4096`. As in Kubernetes, `G` is 10⁹.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(u64);

impl Size {
    /// Makes a size from kibibytes.
    pub const fn kib(count: u64) -> Self {
        Self(count << 10)
    }

    /// Returns the size in bytes.
    pub fn bytes(self) -> u64 {
        self.0
    }

    /// Returns the size in bytes, as the length of a buffer.
    pub fn in_memory(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let number = lower.trim_end_matches(char::is_alphabetic);
        let unit = lower.strip_prefix(number).unwrap_or_default().trim_end_matches('b');
        let (base, prefix) = unit.strip_suffix('i').map_or((1000.0, unit), |prefix| (1024.0, prefix));
        let power = (0..).zip(["", "k", "m", "g", "t"]).find(|(_, known)| *known == prefix);
        (number.trim().parse::<f64>().ok().zip(power))
            .and_then(|(number, (power, _))| (number * f64::powi(base, power)).round().to_string().parse().ok())
            .map(Self)
            .ok_or_else(|| format!("{text:?} is no size; give a number of bytes, KiB, MiB or GiB"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(&str, u32); 3] = [("Gi", 30), ("Mi", 20), ("Ki", 10)];
        let (unit, shift) = UNITS.iter().find(|(_, shift)| self.0.trailing_zeros() >= *shift).unwrap_or(&("", 0));
        write!(f, "{}{unit}B", self.0 >> shift)
    }
}

/// A range of ports that is never empty, written as `10400-10499`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct PortRange(pub RangeInclusive<u16>);

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err(format!("{text:?} is no port range; write FIRST-LAST, as in 10400-10499")),
        }
    }
}

impl TryFrom<String> for PortRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
