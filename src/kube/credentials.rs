//! Showing our cluster credentials to a server that checks them as a kubelet does.

use std::future::ready;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body_util::Empty;
use kube::Config;
use kube::client::ConfigExt;
use kube::client::middleware::AuthLayer;
use tokio_rustls::TlsConnector;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use super::Cluster;
use crate::wire::pem::certificates;

/// Our credentials for the cluster, ready to be shown to a gateway.
pub(crate) struct Credentials {
    /// It shows our client certificate, if we have one, and always verifies the server.
    pub tls: TlsConnector,
    token: Option<AuthLayer>,
}

impl Credentials {
    /// Servers are verified with the CA in `ca_file`, or else with the one that signs the API server.
    pub(crate) fn of(cluster: &Cluster, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let mut config = Config::clone(&cluster.config);
        if let Some(path) = ca_file {
            let read = std::fs::read(path).map_err(anyhow::Error::from).and_then(|bytes| certificates(&bytes));
            let roots = read.with_context(|| format!("cannot read the CA in {}", path.display()))?;
            config.root_cert = Some(roots.iter().map(|root| root.to_vec()).collect());
            config.root_cert_file = None;
        }
        ensure!(
            config.root_cert.is_some(),
            "the kubeconfig names no CA, so give the one that signs kubelets with --reach-ca"
        );
        config.accept_invalid_certs = false;
        Ok(Self { tls: Arc::new(config.rustls_client_config()?).into(), token: config.auth_layer()? })
    }

    /// Adds our current token, if we have one.
    pub(crate) fn sign(
        &self,
        request: Request<Empty<Bytes>>,
    ) -> BoxFuture<'static, anyhow::Result<Request<Empty<Bytes>>>> {
        let Some(token) = &self.token else { return Box::pin(ready(Ok(request))) };
        // kube offers its token only as a layer around a service, so this service hands the request back.
        let hand_back = service_fn(|request| ready(Ok::<_, BoxError>(Response::new(request))));
        let signed = token.layer(hand_back).oneshot(request);
        Box::pin(
            signed
                .map(|signed| signed.map(Response::into_body).map_err(|error| anyhow!("cannot get a token: {error}"))),
        )
    }
}
