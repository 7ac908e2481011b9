//! What a serving certificate says.

use derive_more::Display;
use rcgen::{CertificateParams, DistinguishedName, DnType, SanType};

use crate::nodes::Directory;
use crate::wire::{Address, NodeName};

pub(super) const ORGANIZATION: &str = "system:nodes";
const NODE_PREFIX: &str = "system:node:";
// A Node's name has no colon, so none of these can be mistaken for a node.
const FLEET: &str = "edgegate:fleet";
const SHARED_PREFIX: &str = "edgegate:shared:";

/// Whom a serving certificate is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
pub enum Subject {
    #[display("the certificate of {_0}")]
    Node(NodeName),
    /// An address that several nodes report.
    #[display("the shared certificate of {_0}")]
    Shared(Address),
    #[display("the fleet certificate")]
    Fleet,
}

impl Subject {
    /// Returns the subject's common name in a certificate.
    pub fn common_name(&self) -> String {
        match self {
            Self::Node(name) => format!("{NODE_PREFIX}{name}"),
            Self::Shared(address) => format!("{NODE_PREFIX}{SHARED_PREFIX}{address}"),
            Self::Fleet => format!("{NODE_PREFIX}{FLEET}"),
        }
    }

    /// Returns the subject with this common name.
    pub fn from_common_name(common_name: &str) -> Option<Self> {
        let name = common_name.strip_prefix(NODE_PREFIX)?;
        let subject = match name.strip_prefix(SHARED_PREFIX) {
            Some(address) => Self::Shared(address.parse().ok()?),
            None if name == FLEET => Self::Fleet,
            None => Self::Node(name.parse().ok()?),
        };
        Some(subject).filter(|subject| subject.common_name() == common_name)
    }
}

/// The subject and the names of one certificate.
#[derive(Debug, PartialEq, Eq)]
pub struct Spec {
    pub subject: Subject,
    /// Sorted.
    pub addresses: Vec<Address>,
}

impl Spec {
    /// Returns a spec with every name that the directory allows `subject`, or `None` if there is none.
    pub fn allowed(subject: &Subject, directory: &Directory) -> Option<Self> {
        let addresses = match subject {
            Subject::Node(name) => directory.listing(name.as_str())?.addresses,
            Subject::Shared(address) if directory.names_at(address)?.len() > 1 => vec![address.clone()],
            Subject::Shared(_) => return None,
            Subject::Fleet => return Self::of_fleet(directory, usize::MAX),
        };
        (!addresses.is_empty()).then(|| Self { subject: subject.clone(), addresses })
    }

    /// Returns the fleet certificate's spec, with the lowest addresses if there are more than `most`.
    pub fn of_fleet(directory: &Directory, most: usize) -> Option<Self> {
        let addresses: Vec<_> = directory.fleet_addresses(most).into_iter().map(Address::Ip).collect();
        (!addresses.is_empty()).then_some(Self { subject: Subject::Fleet, addresses })
    }

    /// Returns the spec in the form that rcgen signs.
    pub fn params(&self) -> Result<CertificateParams, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, ORGANIZATION);
        params.distinguished_name.push(DnType::CommonName, self.subject.common_name());
        for address in &self.addresses {
            params.subject_alt_names.push(match address {
                Address::Ip(ip) => SanType::IpAddress(*ip),
                Address::Dns(name) => SanType::DnsName(name.as_str().try_into()?),
            });
        }
        Ok(params)
    }
}
