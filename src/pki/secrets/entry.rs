//! One certificate and its key, as an item of a Secret.
//!
//! The item's name is `v1.DIGEST`, where the digest is that of its value. So a damaged value shows, and no replica
//! ever overwrites another's item. The value is a row of fields, each behind its length as four big-endian bytes: the
//! time of issue in Unix milliseconds, the epoch, the key, and each certificate of the chain. The last two are DER.
//!
//! The digest is the first 128 bits of the SHA-256, and the time has eight bytes. Items whose names have another prefix
//! are left alone.

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use bytes::{Buf, BufMut};
use rustls::pki_types::PrivateKeyDer;

use crate::pki::{Epoch, Issued, Serving};
use crate::wire::short_digest;

const VERSION_PREFIX: &str = "v1.";

/// Returns the item's name and its value.
pub(super) fn encode(serving: &Serving) -> (String, Vec<u8>) {
    let millis = serving.issued_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
    let issued_at = u64::try_from(millis).unwrap_or(u64::MAX).to_be_bytes();
    let epoch = serving.epoch.as_ref().map_or("", |epoch| &epoch.0);
    let chain = serving.key.cert.iter().map(AsRef::as_ref);
    let mut value = Vec::new();
    for field in [&issued_at, epoch.as_bytes(), &serving.key_der].into_iter().chain(chain) {
        value.put_u32(field.len().try_into().unwrap_or(u32::MAX));
        value.put_slice(field);
    }
    (format!("{VERSION_PREFIX}{}", short_digest(&value)), value)
}

/// Says whether the item is in this release's format. Any other is left alone, for the sake of a later release.
pub(super) fn is_known(name: &str) -> bool {
    name.starts_with(VERSION_PREFIX)
}

pub(super) fn is_whole(name: &str, value: &[u8]) -> bool {
    name.strip_prefix(VERSION_PREFIX) == Some(&short_digest(value))
}

pub(super) fn decode(name: &str, mut value: &[u8]) -> anyhow::Result<Serving> {
    ensure!(is_whole(name, value), "its value does not match the digest in its name");
    let mut fields = Vec::new();
    while !value.is_empty() {
        let length = value.try_get_u32()?.try_into()?;
        fields.push(value.split_off(..length).context("a field is cut short")?);
    }
    let [issued_at, epoch, key, ref chain @ ..] = fields[..] else { bail!("it has too few fields") };
    let issued = Issued {
        chain: chain.iter().map(|certificate| certificate.to_vec().into()).collect(),
        key: PrivateKeyDer::try_from(key).map_err(anyhow::Error::msg)?.clone_key(),
        epoch: Some(str::from_utf8(epoch)?).filter(|epoch| !epoch.is_empty()).map(|epoch| Epoch(epoch.into())),
    };
    let since_1970 = Duration::from_millis(u64::from_be_bytes(issued_at.try_into()?));
    Serving::new(issued, SystemTime::UNIX_EPOCH.checked_add(since_1970).context("its time of issue is no time")?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sim::TestCa;

    /// Spelled out, so that a change to the format cannot pass unnoticed.
    fn version_1() -> Vec<u8> {
        let identity = TestCa::new("ca").unwrap().server("system:node:edge-a", &["192.168.1.100"]).unwrap();
        let (chain, key) = identity.parse().unwrap();
        let mut value = b"\0\0\0\x08\0\0\x01\x8b\xcf\xe5\x68\x7b\0\0\0\x0400ff".to_vec();
        for field in [key.secret_der(), &chain[0]] {
            value.extend(u32::try_from(field.len()).unwrap().to_be_bytes());
            value.extend(field);
        }
        value
    }

    #[test]
    fn format_version_1_opens_and_is_written_back_the_same() {
        let value = version_1();
        let name = format!("v1.{}", short_digest(&value));
        let serving = decode(&name, &value).unwrap();
        assert_eq!(serving.spec.addresses, ["192.168.1.100".parse().unwrap()]);
        assert_eq!(serving.issued_at, SystemTime::UNIX_EPOCH + Duration::from_millis(1_700_000_000_123));
        assert_eq!(serving.epoch, Some(Epoch("00ff".into())));
        assert_eq!(encode(&serving), (name, value));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_changed_or_shortened_value_is_refused(at in any::<prop::sample::Index>(), flip in 1..=255u8) {
            let mut value = version_1();
            let name = format!("v1.{}", short_digest(&value));
            let at = at.index(value.len());
            let short = &value[..at];
            let matching = format!("v1.{}", short_digest(short));
            prop_assert!(decode(&matching, short).is_err());
            value[at] ^= flip;
            prop_assert!(decode(&name, &value).is_err());
        }
    }
}
