//! Which certificate a connection is shown.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::Subject;
use crate::nodes::{Candidates, Claim, Directory};
use crate::wire::Address;

/// The certificate to show, and what the connection says of its node.
#[derive(Debug, PartialEq, Eq)]
pub struct Choice {
    pub subject: Subject,
    pub because: &'static str,
    /// What the connection says about its node, for the requests on it.
    pub claims: Vec<Claim>,
}

/// Chooses by the name that the caller gave, or else by the address that it dialled.
pub fn choose(
    server_name: Option<&str>,
    destination: Option<SocketAddr>,
    directory: &Directory,
    shared_ports: Option<&RangeInclusive<u16>>,
) -> Choice {
    let dialled = [
        (server_name.and_then(|name| name.parse::<Address>().ok()), None, "its SNI names an edge node"),
        (
            destination.map(|to| to.ip().into()),
            destination.map(|to| to.port()),
            "its original destination is an edge node's",
        ),
    ];
    let mut choice = Choice {
        subject: Subject::Fleet,
        because: "neither SNI nor an original destination names an edge node",
        claims: Vec::new(),
    };
    for (address, port, because) in dialled {
        let Some(address) = address else { continue };
        let claim = Claim::Dialled(address.clone(), port);
        if choice.subject == Subject::Fleet
            && let Ok(Candidates::Among(names)) = Candidates::Any.narrow(&claim, directory, shared_ports)
        {
            choice.because = because;
            choice.subject = match &names[..] {
                [name] => Subject::Node(name.clone()),
                _ => Subject::Shared(address),
            };
        }
        choice.claims.push(claim);
    }
    choice
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sni_comes_first_then_the_destination_then_the_fleet() {
        let directory = Directory::of(&[("a", &["10.0.0.1", "fd00::1"]), ("b", &["10.0.0.2"]), ("c", &["10.0.0.2"])]);
        for (server_name, destination, common_name) in [
            (Some("B"), Some("10.0.0.1:10351"), "system:node:b"),
            (Some("elsewhere"), Some("10.0.0.1:10351"), "system:node:a"),
            (None, Some("[fd00::1]:10351"), "system:node:a"),
            (None, Some("10.0.0.2:10351"), "system:node:edgegate:shared:10.0.0.2"),
            (Some("elsewhere"), Some("10.9.9.9:10351"), "system:node:edgegate:fleet"),
            (None, None, "system:node:edgegate:fleet"),
        ] {
            let subject = choose(server_name, destination.map(|to| to.parse().unwrap()), &directory, None).subject;
            assert_eq!(subject.common_name(), common_name);
            assert_eq!(Subject::from_common_name(common_name), Some(subject));
        }
    }
}
