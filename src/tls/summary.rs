//! What a certificate says, for decisions and for people.

use std::fmt;
use std::time::{Duration, SystemTime};

use x509_parser::prelude::{ASN1Time, AttributeTypeAndValue, X509Name};

use crate::telemetry::{printable, timestamp};
use crate::wire::Address;

/// The fields of one certificate.
#[derive(Clone, Debug)]
pub struct Summary {
    pub subject: String,
    pub common_name: Option<String>,
    pub organizations: Vec<String>,
    pub addresses: Vec<Address>,
    pub issuer: String,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    pub key_digest: [u8; 32],
}

impl Summary {
    /// Reads a DER certificate.
    pub fn of(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let names = certificate.subject_alternative_name().ok().flatten();
        let (common_names, organizations) = common_names_and_organizations(certificate.subject());
        Some(Self {
            subject: printable(&certificate.subject().to_string()),
            // Go, and so Kubernetes, takes the last.
            common_name: common_names.into_iter().next_back(),
            organizations,
            addresses: names
                .iter()
                .flat_map(|names| &names.value.general_names)
                .filter_map(Address::in_certificate)
                .collect(),
            issuer: printable(&certificate.issuer().to_string()),
            not_before: system_time(certificate.validity().not_before),
            not_after: system_time(certificate.validity().not_after),
            key_digest: crate::wire::sha256(certificate.public_key().raw),
        })
    }

    /// Describes a DER certificate, or says that it cannot be read.
    pub fn describe(der: &[u8]) -> String {
        Self::of(der).map_or_else(|| "a certificate that cannot be parsed".into(), |summary| summary.to_string())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        write!(f, "[subject {}; ", self.subject)?;
        if !self.addresses.is_empty() {
            let shown: Vec<_> = self.addresses.iter().take(SHOWN).map(Address::to_string).collect();
            write!(f, "SANs {}", shown.join(", "))?;
            match self.addresses.len().saturating_sub(SHOWN) {
                0 => f.write_str("; ")?,
                more => write!(f, " and {more} more; ")?,
            }
        }
        write!(f, "issuer {}; expires {}]", self.issuer, timestamp(self.not_after))
    }
}

/// Returns the CN and the O attributes of a name.
pub(crate) fn common_names_and_organizations(name: &X509Name<'_>) -> (Vec<String>, Vec<String>) {
    let text = |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().unwrap_or_default().to_owned();
    (name.iter_common_name().map(text).collect(), name.iter_organization().map(text).collect())
}

fn system_time(time: ASN1Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}
