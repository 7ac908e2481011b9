//! Recognising a proxy or a load balancer by the first bytes of a connection that should start with TLS.

use ppp::v2::PROTOCOL_PREFIX;

/// Enough for the longest opening below.
pub(crate) const FIRST_BYTES: usize = 12;

/// The kind of proxy that stands in front of a port. The words are ours, so they are safe to show to anyone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}. {}", self.sign(), self.fix())]
pub(crate) enum Intermediary {
    ProxyProtocol,
    Connect,
    PlainHttp,
    EndsTls,
    /// edgecore does not start without a certificate, and a proxy need not add a header.
    EncryptsAgain,
}

impl Intermediary {
    /// Says what gave the proxy away.
    pub(crate) fn sign(self) -> &'static str {
        match self {
            Self::ProxyProtocol => "a load balancer in front sends a PROXY header",
            Self::Connect => "a client uses this port as its HTTPS_PROXY",
            Self::PlainHttp => "a proxy in front sends plain HTTP, or a health check does",
            Self::EndsTls => "a proxy in front ends TLS, which loses the client's certificate",
            Self::EncryptsAgain => {
                "an edge's request came with no certificate, most likely because a proxy in front ends TLS and \
                 encrypts again"
            }
        }
    }

    /// Says what to do about it.
    pub(crate) fn fix(self) -> &'static str {
        match self {
            Self::ProxyProtocol => "Turn the PROXY protocol off there",
            Self::Connect => "Correct that variable",
            Self::PlainHttp | Self::EndsTls | Self::EncryptsAgain => "Have it pass TCP through",
        }
    }

    /// Recognises a proxy by what it sent in place of TLS.
    pub(crate) fn by_first_bytes(bytes: &[u8]) -> Option<Self> {
        let is_method = |word: &[u8]| ["GET", "HEAD", "POST", "OPTIONS", "PRI"].iter().any(|it| it.as_bytes() == word);
        match bytes.split(|byte| *byte == b' ').next()? {
            _ if bytes.starts_with(PROTOCOL_PREFIX) => Some(Self::ProxyProtocol),
            b"PROXY" => Some(Self::ProxyProtocol),
            b"CONNECT" => Some(Self::Connect),
            word => is_method(word).then_some(Self::PlainHttp),
        }
    }

    /// Recognises a proxy by the headers of a request that came with no client certificate.
    pub(crate) fn by_headers<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<Self> {
        const ADDED: [&str; 5] = ["forwarded", "via", "x-forwarded-for", "x-real-ip", "x-envoy-external-address"];
        names.any(|name| ADDED.iter().any(|added| added.eq_ignore_ascii_case(name))).then_some(Self::EndsTls)
    }
}
