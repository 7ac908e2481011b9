//! What happened when the API server itself tried the node.
//!
//! Its errors reach a client only as text, so this is the one place that matches on text.

use http::StatusCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Symptom {
    // In the order of the path, so that `>` reads as "got further than".
    NoPodToTry,
    NotTried,
    Unresolved,
    EgressProxy,
    NoConnection,
    NoCertificate,
    NotValidYet,
    Expired,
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
    ("has no tunnel", Symptom::NoTunnel),
    ("limits.streamsPerNode", Symptom::Full),
    ("limits.connections", Symptom::Full),
    ("deploy/rbac.yaml", Symptom::GatewayLacksRights),
    ("edgegate: user", Symptom::ClientForbidden),
    ("edgegate: give a valid", Symptom::ClientRejected),
    ("edgegate:", Symptom::EdgedFailed),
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
    pub(crate) fn of(status: StatusCode, text: &str) -> Self {
        match (status, BY_TEXT.iter().find(|(marker, _)| text.contains(marker))) {
            (StatusCode::OK, _) => Self::Healthy,
            (_, Some((_, symptom))) => *symptom,
            (StatusCode::NOT_FOUND, None) => Self::NotEdgegate,
            (StatusCode::INTERNAL_SERVER_ERROR, None) => Self::EdgedFailed,
            (_, None) => Self::NoConnection,
        }
    }
}
