//! The client's connections to the API server. kube's own stack has no place for our certificate verifier.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use tokio::sync::watch;
use tower::util::MapResponse;
use tower::{BoxError, ServiceBuilder};

use super::call::CALL_TIMEOUT;
use super::error::explain;
use super::pinning::AcceptsPinned;
use crate::wire::Address;

/// Shorter than a watch waits, so that its next attempt does not get a connection that went silent with the last.
const POOL_IDLE: Duration = Duration::from_secs(25);

/// The names in the certificates that the API server has shown.
pub(super) type ServerNames = watch::Sender<BTreeSet<Address>>;

/// The part of a kubeconfig that cannot be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unusable {
    #[error("the kubeconfig's credentials are unusable: {0}")]
    Credentials(String),
    #[error("the kubeconfig's cluster is unusable: {0:#}")]
    Cluster(anyhow::Error),
}

impl From<kube::Error> for Unusable {
    fn from(error: kube::Error) -> Self {
        Self::Credentials(explain(error))
    }
}

impl From<anyhow::Error> for Unusable {
    fn from(error: anyhow::Error) -> Self {
        Self::Cluster(error)
    }
}

pub(super) fn client(config: &Config, names: ServerNames) -> Result<Client, Unusable> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CALL_TIMEOUT));
    let mut tls = config.rustls_client_config()?;
    // A pod's CA file is no pin, and kube reads that one again when it changes.
    if let (Some(roots), None, false) = (&config.root_cert, &config.root_cert_file, config.accept_invalid_certs) {
        tls.dangerous().set_certificate_verifier(Arc::new(AcceptsPinned::new(roots)?));
    }
    let name = config.tls_server_name.clone();
    let Some(proxy) = config.proxy_url.clone() else { return over(noting(with_tls(tcp, tls, name)?, names), config) };
    match proxy.scheme_str() {
        Some("socks5" | "socks5h") => over(noting(with_tls(SocksV5::new(proxy, tcp), tls, name)?, names), config),
        Some("http" | "https") => {
            over(noting(with_tls(tunnel(proxy, with_tls(tcp, tls.clone(), None)?)?, tls, name)?, names), config)
        }
        _ => Err(anyhow!("the proxy's URL must start with http, https or socks5").into()),
    }
}

fn tunnel<Inner>(proxy: Uri, inner: Inner) -> anyhow::Result<Tunnel<Inner>> {
    let login = proxy.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
    let login = login.map(|(login, _)| BASE64_STANDARD.encode(percent_decode_str(login).collect::<Vec<_>>()));
    let tunnel = Tunnel::new(proxy, inner);
    Ok(match login {
        Some(login) => tunnel.with_auth(format!("Basic {login}").try_into()?),
        None => tunnel,
    })
}

fn with_tls<Inner>(inner: Inner, tls: ClientConfig, name: Option<String>) -> anyhow::Result<HttpsConnector<Inner>> {
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = name {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    Ok(builder.enable_http1().wrap_connector(inner))
}

/// Several API servers can be behind one address, each with its own certificate, so their names add up.
fn noting<Inner, Io>(
    connector: Inner,
    names: ServerNames,
) -> MapResponse<Inner, impl FnOnce(MaybeHttpsStream<Io>) -> MaybeHttpsStream<Io> + Clone> {
    MapResponse::new(connector, move |stream| {
        if let MaybeHttpsStream::Https(tls) = &stream
            && let Some([leaf, ..]) = tls.inner().get_ref().1.peer_certificates()
            && let Ok((_, leaf)) = x509_parser::parse_x509_certificate(leaf)
            && let Ok(Some(shown)) = leaf.subject_alternative_name()
        {
            names.send_if_modified(|names| {
                let before = names.len();
                names.extend(shown.value.general_names.iter().filter_map(Address::in_certificate));
                names.len() > before
            });
        }
        stream
    })
}

fn over(connector: impl Connect + Clone + Send + Sync + 'static, config: &Config) -> Result<Client, Unusable> {
    let mut pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool.pool_timer(TokioTimer::new()).pool_idle_timeout(POOL_IDLE).build(connector));
    Ok(Client::new(service, &config.default_namespace))
}
