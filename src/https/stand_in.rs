//! The certificate for a node whose own is not signed yet, and how long a handshake waits before it gets that.
//!
//! A caller that verifies nothing is served as well by the stand-in, and one that verifies needs the real one. A
//! ClientHello does not say which kind it is, so this goes by what the caller's address did with the stand-in before.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::sign::CertifiedKey;

use crate::net::Recent;
use crate::tls::{STAND_IN_NAMES, self_signed};

/// Only callers inside the cloud are shown the stand-in, which bounds the addresses that are remembered.
const MEMORY: Duration = Duration::from_hours(1);

/// The stand-in certificate, and what callers have made of it.
pub(crate) struct StandIn {
    pub key: Arc<CertifiedKey>,
    accepted_by: Recent<IpAddr>,
    rejected_by: Recent<IpAddr>,
    /// `limits.handshake`.
    handshake: Duration,
}

impl StandIn {
    /// Makes the certificate, which is self-signed and names no node.
    pub(crate) fn new(handshake: Duration) -> anyhow::Result<Arc<Self>> {
        let key = Arc::new(self_signed(&STAND_IN_NAMES)?);
        Ok(Arc::new(Self { key, accepted_by: Recent::new(MEMORY), rejected_by: Recent::new(MEMORY), handshake }))
    }

    /// Returns how long `caller` waits for the signer.
    pub(crate) fn patience(&self, caller: IpAddr, is_api_server: impl FnOnce() -> bool) -> Duration {
        self.handshake.mul_f32(match (self.rejected_by.age(&caller), self.accepted_by.age(&caller)) {
            (Some(_), _) => 0.8,
            (None, None) => 0.4,
            // An API server that verifies can share its address with a scraper that does not.
            (None, Some(_)) if is_api_server() => 0.2,
            (None, Some(_)) => 0.0,
        })
    }

    /// Notes how a handshake with the stand-in has ended.
    pub(super) fn note(&self, caller: IpAddr, failure: Option<&io::Error>) {
        match failure.map(|error| error.get_ref().and_then(|cause| cause.downcast_ref())) {
            None => self.accepted_by.note(caller),
            Some(Some(rustls::Error::AlertReceived(_))) => self.rejected_by.note(caller),
            Some(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_that_took_the_stand_in_waits_no_more_and_one_that_rejected_it_waits_longest() {
        let stand_in = StandIn::new(Duration::from_secs(10)).unwrap();
        let caller = IpAddr::from([10, 0, 0, 1]);
        let seconds =
            || [false, true].map(|is_api| stand_in.patience(caller, || is_api).as_secs_f32().round().to_string());
        stand_in.note(caller, Some(&io::ErrorKind::ConnectionReset.into()));
        assert_eq!(seconds(), ["4", "4"]);
        stand_in.note(caller, None);
        assert_eq!(seconds(), ["0", "2"]);
        stand_in
            .note(caller, Some(&io::Error::other(rustls::Error::AlertReceived(rustls::AlertDescription::UnknownCA))));
        assert_eq!(seconds(), ["8", "8"]);
    }
}
