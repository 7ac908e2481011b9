//! The tunnel's TLS: where `tunnel` meets `pki`.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;

use crate::pki::{Distrust, Live, Trust};
use crate::tls::{HTTP_1, Summary, self_signed, server_config};
use crate::tunnel::{Rejection, TunnelTls, VerifiedEdge};
use crate::wire::diagnosis::{Code, Diagnosis};

pub(super) struct EdgeTls {
    ca: Arc<Live<Trust>>,
    certificate: Arc<Live<CertifiedKey>>,
    /// Edges verify no server certificate, so any will do until there is a real one.
    stand_in: Arc<CertifiedKey>,
    /// Shared by every tunnel, each of which keeps it alive.
    config: parking_lot::Mutex<Option<(u64, Arc<ServerConfig>)>>,
}

impl EdgeTls {
    pub(super) fn new(ca: Arc<Live<Trust>>, certificate: Arc<Live<CertifiedKey>>) -> anyhow::Result<Self> {
        Ok(Self {
            ca,
            certificate,
            stand_in: Arc::new(self_signed(&["edgegate"])?),
            config: parking_lot::Mutex::default(),
        })
    }

    pub(super) fn certificate(&self) -> Arc<CertifiedKey> {
        self.certificate.get().unwrap_or_else(|| self.stand_in.clone())
    }
}

impl TunnelTls for EdgeTls {
    fn server_config(&self) -> Result<Arc<ServerConfig>, rustls::Error> {
        let generation = self.certificate.generation();
        let mut cached = self.config.lock();
        match &*cached {
            Some((built_for, config)) if *built_for == generation => Ok(config.clone()),
            _ => Ok(cached.insert((generation, server_config(self.certificate(), &[HTTP_1])?)).1.clone()),
        }
    }

    fn trusts(&self, ca_digest: &[u8; 32]) -> bool {
        self.ca.get().is_some_and(|trust| trust.has_ca(ca_digest))
    }

    fn generation(&self) -> u64 {
        self.ca.generation()
    }

    fn verify(&self, chain: &[CertificateDer<'_>]) -> Result<VerifiedEdge, Rejection> {
        let stranger = |reason: &str| Rejection::OfStranger(reason.into());
        let (leaf, intermediates) = chain.split_first().ok_or_else(|| stranger("it showed no certificate"))?;
        let summary = Summary::of(leaf).ok_or_else(|| stranger("its certificate cannot be parsed"))?;
        let verified = self.ca.get().ok_or(Distrust::NoCaYet).and_then(|ca| ca.verify_client(leaf, intermediates));
        let distrust = match verified {
            Ok(ca_digest) => {
                let description = summary.to_string();
                let common_name = summary.common_name.unwrap_or_default();
                return Ok(VerifiedEdge { common_name, key_digest: summary.key_digest, ca_digest, description });
            }
            Err(distrust) => distrust,
        };
        let detail = format!("its certificate {summary} is rejected: {distrust}");
        let of_edge = |code, fix| Rejection::OfEdge(Diagnosis::new(code, &detail).with_fix(fix));
        let reason = |fix: &str| format!("{detail}. {fix}");
        Err(match distrust {
            Distrust::Expired => {
                of_edge(Code::ExpiredIdentity, "Restart edgecore, which loads its tunnel certificate only at start")
            }
            Distrust::NotValidYet => of_edge(
                Code::ClockSkew,
                "Synchronize the clocks of cloudcore and the gateway, or wait until it is valid",
            ),
            Distrust::NoCaYet => Rejection::OfStranger(reason("Start cloudcore, or set tunnel.caFile")),
            _ => Rejection::OfStranger(reason(
                "If this is your edge and KubeEdge's CA was replaced, delete /etc/kubeedge/ca and /etc/kubeedge/certs \
                 on it and join it again. If it is a proxy that ends TLS, have it pass TCP through",
            )),
        })
    }
}
