//! What happened when the API server itself tried the node.
//!
//! A gateway's refusals carry a code. The API server's own errors are only text, so this one place matches on text.

use http::StatusCode;

use crate::tls::{OUTSIDER_NAMES, STAND_IN_NAMES};
use crate::wire::diagnosis::{Code, Diagnosis};

/// How far the API server's request got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Symptom {
    // In the order of the path, so that `>` reads as "got further than".
    NoPodToTry,
    RuleForbids,
    NotTried,
    Unknown,
    Unresolved,
    EgressProxy,
    HttpsProxy,
    NoConnection,
    ProxyInFront,
    NoCertificate,
    NotValidYet,
    Expired,
    TakenForOutsider,
    WrongName,
    UnknownIssuer,
    ClientRejected,
    NotEdgegate,
    GatewayLacksRights,
    ClientForbidden,
    NoTunnel,
    Full,
    EdgedFailed,
    Healthy,
}

const BY_TEXT: [(&str, Symptom); 25] = [
    // A refusal of the gateway's that has no code.
    ("edgegate:", Symptom::EdgedFailed),
    ("proxyconnect tcp", Symptom::HttpsProxy),
    ("does not look like a TLS handshake", Symptom::ProxyInFront),
    ("gave HTTP response to HTTPS client", Symptom::ProxyInFront),
    // The error pages of nginx, HAProxy and Apache, and Envoy's words.
    ("</html>", Symptom::ProxyInFront),
    ("upstream connect error", Symptom::ProxyInFront),
    ("no healthy upstream", Symptom::ProxyInFront),
    ("proxy error from", Symptom::EgressProxy),
    ("No agent available", Symptom::EgressProxy),
    ("no such host", Symptom::Unresolved),
    ("lookup ", Symptom::Unresolved),
    (" is before ", Symptom::NotValidYet),
    (" is after ", Symptom::Expired),
    ("signed by unknown authority", Symptom::UnknownIssuer),
    ("x509: ", Symptom::WrongName),
    ("remote error: tls: internal error", Symptom::NoCertificate),
    ("remote error: tls:", Symptom::ClientRejected),
    ("TLS handshake timeout", Symptom::NoCertificate),
    ("dial tcp", Symptom::NoConnection),
    ("connection reset", Symptom::NoCertificate),
    ("EOF", Symptom::NoCertificate),
    ("Unauthorized", Symptom::ClientRejected),
    ("provide credentials", Symptom::ClientRejected),
    ("cannot get resource", Symptom::NotTried),
    ("Page Not Found", Symptom::NotEdgegate),
];

impl Symptom {
    /// Says whether the request failed before a gateway looked for the node's tunnel.
    pub(crate) fn is_on_the_way(self) -> bool {
        (Self::Unknown..Self::NoTunnel).contains(&self)
    }

    /// Reads the symptom from the API server's answer.
    pub(crate) fn of(status: StatusCode, text: &str) -> Self {
        let quotes = |names: [&str; 2]| names.iter().any(|name| text.contains(&format!("valid for {name},")));
        match (status, BY_TEXT.iter().find(|(marker, _)| text.contains(marker))) {
            (StatusCode::OK, _) => Self::Healthy,
            _ if let Some(fault) = Diagnosis::read(text) => fault.code.into(),
            _ if quotes(OUTSIDER_NAMES) => Self::TakenForOutsider,
            _ if quotes(STAND_IN_NAMES) => Self::NoCertificate,
            (_, Some((_, symptom))) => *symptom,
            (StatusCode::NOT_FOUND, None) if text.contains("404 page not found") => Self::NotEdgegate,
            // edged's own health check lists what failed.
            (StatusCode::INTERNAL_SERVER_ERROR, None) if text.contains("check failed") => Self::EdgedFailed,
            (_, None) => Self::Unknown,
        }
    }
}

impl From<Code> for Symptom {
    fn from(code: Code) -> Self {
        match code {
            Code::NotReady => Self::NoConnection,
            Code::CallerBehindProxy => Self::ProxyInFront,
            Code::Unauthenticated => Self::ClientRejected,
            Code::MissingRights => Self::GatewayLacksRights,
            Code::Forbidden => Self::ClientForbidden,
            Code::RuleForbids => Self::RuleForbids,
            Code::LimitReached => Self::Full,
            Code::NoTunnel
            | Code::EdgeBehindProxy
            | Code::SharedIdentity
            | Code::ExpiredIdentity
            | Code::ClockSkew
            | Code::TwoMachines
            | Code::TunnelRefused => Self::NoTunnel,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_named_by_its_words_and_nothing_else_is_guessed() {
        for (status, text, symptom) in [
            (
                503,
                "error trying to reach service: proxyconnect tcp: dial tcp 10.0.0.9:3128: refused",
                Symptom::HttpsProxy,
            ),
            (502, "<html><body><h1>502 Bad Gateway</h1><center>nginx</center></body></html>", Symptom::ProxyInFront),
            (503, "tls: first record does not look like a TLS handshake", Symptom::ProxyInFront),
            (503, "x509: certificate is valid for 0.0.0.0, not 192.168.1.100", Symptom::TakenForOutsider),
            (503, "x509: certificate is valid for 0.0.0.1, not 192.168.1.100", Symptom::NoCertificate),
            (503, "x509: certificate is valid for 10.0.0.0, not 192.168.1.100", Symptom::WrongName),
            (503, "error trying to reach service: Forbidden", Symptom::Unknown),
            (502, "edgegate: node a: it said `dial tcp` [tunnel-refused]\n", Symptom::NoTunnel),
            (404, "no route", Symptom::Unknown),
            (500, "oops", Symptom::Unknown),
        ] {
            assert_eq!(Symptom::of(status.try_into().unwrap(), text), symptom, "{text}");
        }
    }
}
