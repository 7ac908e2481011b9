//! Reading a kubeconfig by kubectl's rules.
//!
//! kube's own loader is stricter than kubectl about empty values, missing files and `NO_PROXY`.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use ipnet::IpNet;
use kube::Config;
use kube::config::{Cluster, Kubeconfig, KubeconfigError};
use serde_json::Value;

use crate::wire::pem::certificates;

/// Those of `KUBECONFIG`, or else `~/.kube/config`, that exist.
pub(super) fn default_files() -> Vec<PathBuf> {
    let mut files: Vec<_> = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    files.retain(|file| file.exists());
    files
}

pub(super) fn load(files: &[PathBuf], context: Option<&str>) -> anyhow::Result<Config> {
    let names: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
    let merged = files.iter().try_fold(Kubeconfig::default(), |merged, file| anyhow::Ok(merged.merge(read(file)?)?));
    merged
        .and_then(|file| choose(file, context))
        .with_context(|| format!("cannot use the kubeconfig {}", names.join(", ")))
}

fn read(file: &PathBuf) -> anyhow::Result<Kubeconfig> {
    // The parser's message would quote the file, keys and tokens included.
    const INVALID: &str = "it is not valid; check it with `kubectl config view`";
    let parsed = Kubeconfig::read_from(file).map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => cause.into(),
        _ => anyhow!(INVALID),
    })?;
    let mut tree = serde_json::to_value(parsed)?;
    tidy(&mut tree, &file.with_file_name("").to_string_lossy());
    serde_json::from_value(tree).ok().context(INVALID)
}

/// Go takes an empty string for an absent value, and skips line breaks in base64. By now an empty
/// path has been resolved to the file's `folder`.
fn tidy(tree: &mut Value, folder: &str) {
    match tree {
        Value::Array(items) => items.iter_mut().for_each(|item| tidy(item, folder)),
        Value::Object(fields) => fields.retain(|key, value| {
            match value {
                Value::String(text) if key.ends_with("-data") => text.retain(|character| !character.is_whitespace()),
                _ => tidy(value, folder),
            }
            ["name", "value"].contains(&key.as_str())
                || !value.as_str().is_some_and(|text| ["", folder].contains(&text))
        }),
        _ => {}
    }
}

fn choose(file: Kubeconfig, context: Option<&str>) -> anyhow::Result<Config> {
    let which = if context.is_some() { "context" } else { "current context" };
    let name = (context.map(String::from).or(file.current_context))
        .context("it has no current context; set one with `kubectl config use-context`")?;
    let context = (file.contexts.into_iter().find(|context| context.name == name).and_then(|named| named.context))
        .with_context(|| format!("its {which} {name:?} does not exist; see `kubectl config get-contexts`"))?;
    let cluster = (file.clusters.into_iter().find(|named| named.name == context.cluster))
        .and_then(|named| named.cluster)
        .with_context(|| {
            format!("it has no cluster {:?}; add it with `kubectl config set-cluster`", context.cluster)
        })?;
    let user = file.auth_infos.into_iter().find(|user| Some(&user.name) == context.user.as_ref());
    let mut user = user.and_then(|user| user.auth_info).unwrap_or_default();
    if let Some(plugin) = user.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some((&cluster).try_into()?);
    }

    let server = cluster.server.as_deref().context("its cluster has no server")?;
    let mut config = Config::new(url(server, "https").context("its server is not a URL")?);
    config.proxy_url = match &cluster.proxy_url {
        Some(proxy) => Some(proxy.parse().context("its proxy-url is not a URL")?),
        None => proxy_for(&config.cluster_url, |name| std::env::var(name).ok())?,
    };
    config.root_cert = authorities(&cluster).context("its certificate-authority is unusable")?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.tls_server_name = cluster.tls_server_name;
    config.auth_info = user;
    Ok(config)
}

fn authorities(cluster: &Cluster) -> anyhow::Result<Option<Vec<Vec<u8>>>> {
    let pem = match (&cluster.certificate_authority_data, &cluster.certificate_authority) {
        (Some(data), _) => BASE64_STANDARD.decode(data)?,
        (None, Some(file)) => std::fs::read(file).with_context(|| format!("cannot read {file}"))?,
        (None, None) => return Ok(None),
    };
    Ok(Some(certificates(&pem)?.iter().map(|der| der.to_vec()).collect()))
}

fn url(text: &str, default_scheme: &str) -> Result<Uri, http::uri::InvalidUri> {
    if text.contains("://") { text.parse() } else { format!("{default_scheme}://{text}").parse() }
}

/// Returns the proxy that Go's HTTP client would take from the environment.
pub(crate) fn proxy_for(server: &Uri, environment: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<Uri>> {
    let variable = |name: &str| {
        [name.to_owned(), name.to_lowercase()].iter().find_map(|name| environment(name).filter(|text| !text.is_empty()))
    };
    let (name, default_port) =
        if server.scheme_str() == Some("http") { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port = server.port_u16().unwrap_or(default_port);
    let is_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    let exempt = variable("NO_PROXY").unwrap_or_default().to_lowercase();
    if is_loopback || exempt.split(',').any(|entry| exempts(entry.trim(), &host, port)) {
        return Ok(None);
    }
    variable(name).map(|proxy| url(&proxy, "http").with_context(|| format!("{name} is not a URL"))).transpose()
}

/// hyper-util's matcher gets 5 of the 14 cases in the test below wrong, among them every entry with a port.
fn exempts(entry: &str, host: &str, port: u16) -> bool {
    let name = entry.strip_suffix(&format!(":{port}")).unwrap_or(entry).trim_matches(['[', ']']);
    let matches = match host.parse::<IpAddr>() {
        Ok(ip) => {
            [entry, name].iter().any(|text| text.parse() == Ok(ip))
                || entry.parse().is_ok_and(|range: IpNet| range.contains(&ip))
        }
        Err(_) => name == host || host.ends_with(&format!(".{}", name.trim_start_matches(['*', '.']))),
    };
    entry == "*" || matches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_used_exactly_when_kubectl_would_use_it() {
        for (server, no_proxy, proxied) in [
            ("https://10.0.0.2:6443", "", true),
            ("https://10.0.0.2:6443", "localhost, 10.0.0.2,", false),
            ("https://10.0.0.2:6443", "10.0.0.0/8", false),
            ("https://10.0.0.2:6443", "10.0.0.2:6443", false),
            ("https://10.0.0.2:6443", "10.0.0.2:443,10.0.0.20,<local>", true),
            ("https://[fd00::2]:6443", "[fd00::2]:6443", false),
            ("https://[fd00::2]:6443", "fd00::/8", false),
            ("https://api.example.com", "Example.com", false),
            ("https://api.example.com", "*.example.com:443", false),
            ("https://api.example.com", "ample.com,", true),
            ("https://example.com", ".example.com", true),
            ("https://example.com", "a,*", false),
            ("https://127.0.0.1:6443", "", false),
            ("http://10.0.0.2:8080", "", false),
        ] {
            let environment = |name: &str| match name {
                "https_proxy" => Some("127.0.0.1:3128".to_owned()),
                "NO_PROXY" => Some(no_proxy.to_owned()),
                _ => None,
            };
            let proxy = proxy_for(&server.parse().unwrap(), environment).unwrap().map(|proxy| proxy.to_string());
            assert_eq!(proxy.as_deref(), proxied.then_some("http://127.0.0.1:3128/"), "{server} {no_proxy}");
        }
    }
}
