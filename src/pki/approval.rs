//! Whether to approve a certificate signing request.

use std::time::Duration;

use rustls::pki_types::CertificateSigningRequestDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, ParsedExtension, X509CertificationRequest};

use super::spec::ORGANIZATION;
use super::{Spec, Subject};
use crate::nodes::{Directory, Owner};
use crate::tls::common_names_and_organizations;
use crate::wire::Address;

/// Before Kubernetes 1.25, the signer fails a request without key encipherment, whatever the key.
pub(crate) const USAGES: [&str; 3] = ["digital signature", "key encipherment", "server auth"];

/// Whose requests may be approved, and for which signer.
pub(crate) struct ApprovalPolicy {
    /// The gateway's user name.
    pub requester: String,
    pub signer: String,
    pub max_lifetime: Duration,
}

/// What the policy looks at in a certificate signing request.
#[derive(Clone)]
pub(crate) struct SigningRequest<'a> {
    pub requester: &'a str,
    pub signer: &'a str,
    pub usages: &'a [String],
    pub lifetime: Option<Duration>,
    pub pem: &'a [u8],
}

/// What to do with a certificate signing request.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Approve,
    Deny(String),
    /// The request is not the gateway's, so it is left alone.
    Foreign,
    /// For a node or address that the directory may yet learn of.
    Undecided(String),
}

impl ApprovalPolicy {
    /// Decides one request.
    pub(crate) fn judge(&self, request: &SigningRequest<'_>, directory: &Directory) -> Verdict {
        if request.requester != self.requester || request.signer != self.signer {
            return Verdict::Foreign;
        }
        match self.check_terms(request).and_then(|()| parse(request.pem)) {
            Ok(asked) => judge_names(&asked, directory),
            Err(reason) => Verdict::Deny(reason),
        }
    }

    fn check_terms(&self, request: &SigningRequest<'_>) -> Result<(), String> {
        let mut usages: Vec<_> = request.usages.iter().filter(|usage| *usage != "key encipherment").collect();
        usages.sort();
        if usages != ["digital signature", "server auth"] {
            return Err(
                "the usages must be digital signature and server auth, and at most key encipherment besides".into()
            );
        }
        match request.lifetime.is_some_and(|lifetime| lifetime <= self.max_lifetime) {
            true => Ok(()),
            false => Err(format!(
                "expirationSeconds must be set, which needs Kubernetes 1.22 or later, and at most {}",
                self.max_lifetime.as_secs()
            )),
        }
    }
}

fn parse(pem: &[u8]) -> Result<Spec, String> {
    const MALFORMED: &str = "the request is no well-formed, self-signed PKCS#10 request";
    // With two blocks, the signer might read the one that we did not.
    if !pem.starts_with(b"-----BEGIN CERTIFICATE REQUEST-----")
        || String::from_utf8_lossy(pem).matches("BEGIN ").count() != 1
    {
        return Err(MALFORMED.into());
    }
    let der = CertificateSigningRequestDer::from_pem_slice(pem).map_err(|_| MALFORMED)?;
    let (_, request) = X509CertificationRequest::from_der(&der).map_err(|_| MALFORMED)?;
    request.verify_signature().map_err(|_| MALFORMED)?;
    let info = &request.certification_request_info;
    if info.attributes().len() != 1 {
        return Err("the request must have one attribute, which asks for its SANs".into());
    }
    let (common_names, organizations) = common_names_and_organizations(&info.subject);
    let subject = match &common_names[..] {
        [name] if organizations == [ORGANIZATION] && info.subject.iter_attributes().count() == 2 => {
            Subject::from_common_name(name)
        }
        _ => None,
    };
    let subject = subject.ok_or("the subject must be exactly O=system:nodes, CN=system:node:NAME")?;
    let extensions: Vec<_> = request.requested_extensions().into_iter().flatten().collect();
    let [ParsedExtension::SubjectAlternativeName(names)] = extensions[..] else {
        return Err("the request must ask for SANs, and for no other extension".into());
    };
    let addresses: Option<Vec<Address>> = names.general_names.iter().map(Address::in_certificate).collect();
    let addresses = addresses.filter(|addresses| !addresses.is_empty());
    Ok(Spec { subject, addresses: addresses.ok_or("every SAN must be an IP address or a plain DNS name")? })
}

fn judge_names(asked: &Spec, directory: &Directory) -> Verdict {
    if !directory.is_complete() {
        return Verdict::Undecided("the node directory is still loading".into());
    }
    if let Subject::Node(name) = &asked.subject
        && let owner = Owner::RecordedCloudNode(name.to_string())
        && directory.knows(&owner)
    {
        return Verdict::Deny(format!("the subject is {owner}"));
    }
    for address in &asked.addresses {
        if let Some(objection) = directory.objection(address) {
            return Verdict::Deny(format!("{address} is no edge node's: {objection}"));
        }
        let fits = match &asked.subject {
            Subject::Node(name) => match directory.listing(name.as_str()) {
                Some(listing) => listing.addresses.contains(address),
                None => return Verdict::Undecided(format!("{name} is not a known edge node")),
            },
            Subject::Shared(shared) => shared == address,
            Subject::Fleet => matches!(address, Address::Ip(_)),
        };
        if !fits {
            return Verdict::Deny(format!("{address} does not belong in {}", asked.subject));
        }
    }
    match asked.addresses.iter().find(|address| directory.names_at(address).is_none()) {
        Some(address) => Verdict::Undecided(format!("{address} belongs to no known edge node")),
        None => Verdict::Approve,
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair, SanType};

    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn pem(name: &str, addresses: &[&str], alter: impl Fn(&mut CertificateParams)) -> String {
        let subject = Subject::from_common_name(&format!("system:node:{name}")).unwrap();
        let mut params =
            Spec { subject, addresses: addresses.iter().map(|text| text.parse().unwrap()).collect() }.params().unwrap();
        alter(&mut params);
        params.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap()
    }

    fn judge(pem: &str, alter: impl Fn(&mut SigningRequest<'_>)) -> Verdict {
        let directory =
            Directory::of(&[("a", &["10.0.0.1", "10.0.0.9"]), ("b", &["10.0.0.2"]), ("hub", &["10.0.0.5"])]);
        directory.reserve(&Owner::RecordedCloudNode("hub".into()), &["hub".parse().unwrap()]);
        directory.reserve(&Owner::ApiServer(String::new()), &["10.0.0.9".parse().unwrap()]);
        let usages = USAGES.map(String::from);
        let mut request = SigningRequest {
            requester: "gateway",
            signer: "signer",
            usages: &usages,
            lifetime: Some(DAY),
            pem: pem.as_bytes(),
        };
        alter(&mut request);
        ApprovalPolicy { requester: "gateway".into(), signer: "signer".into(), max_lifetime: DAY }
            .judge(&request, &directory)
    }

    #[test]
    fn the_directory_decides_on_names() {
        for (name, addresses, expected) in [
            ("a", &["10.0.0.1", "a"][..], "Approve"),
            ("edgegate:fleet", &["10.0.0.1", "10.0.0.2"], "Approve"),
            ("edgegate:shared:10.0.0.1", &["10.0.0.1"], "Approve"),
            ("a", &["10.0.0.1", "10.0.0.2"], "Deny"),
            ("a", &["10.0.0.9"], "Deny"),
            ("a", &[], "Deny"),
            ("hub", &["10.0.0.5"], "Deny"),
            ("new", &["kubernetes.default"], "Deny"),
            ("edgegate:fleet", &["10.0.0.7", "10.0.0.9"], "Deny"),
            ("edgegate:fleet", &["a"], "Deny"),
            ("edgegate:shared:10.0.0.1", &["10.0.0.2"], "Deny"),
            ("new", &["10.0.0.1"], "Undecided"),
            ("edgegate:fleet", &["10.0.0.1", "10.0.0.7"], "Undecided"),
        ] {
            let verdict = format!("{:?}", judge(&pem(name, addresses, |_| {}), |_| {}));
            assert!(verdict.starts_with(expected), "{name} {addresses:?}: {verdict}");
        }
    }

    #[test]
    fn any_other_shape_is_denied() {
        let shapes: [fn(&mut CertificateParams); 6] = [
            |params| params.distinguished_name.push(DnType::OrganizationName, "system:masters"),
            |params| params.distinguished_name.push(DnType::CommonName, "system:node:A"),
            |params| params.distinguished_name.push(DnType::OrganizationalUnitName, "x"),
            |params| params.subject_alt_names.push(SanType::URI("spiffe://x".try_into().unwrap())),
            |params| params.subject_alt_names.push(SanType::DnsName("*.a".try_into().unwrap())),
            |params| params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained),
        ];
        for (row, shape) in shapes.into_iter().enumerate() {
            assert!(matches!(judge(&pem("a", &["a"], shape), |_| {}), Verdict::Deny(_)), "row {row}");
        }
        let good = pem("a", &["a"], |_| {});
        let terms: [fn(&mut SigningRequest<'_>); 4] = [
            |request| request.lifetime = None,
            |request| request.lifetime = Some(DAY * 2),
            |request| request.usages = &[],
            |request| request.pem = b"garbage",
        ];
        for (row, term) in terms.into_iter().enumerate() {
            assert!(matches!(judge(&good, term), Verdict::Deny(_)), "row {row}");
        }
        assert!(matches!(judge(&good.repeat(2), |_| {}), Verdict::Deny(_)));
    }

    #[test]
    fn someone_elses_request_is_never_decided() {
        for addresses in [["10.0.0.1"], ["10.0.0.9"]] {
            assert_eq!(
                judge(&pem("a", &addresses, |_| {}), |request| request.requester = "gateway2"),
                Verdict::Foreign
            );
        }
    }
}
