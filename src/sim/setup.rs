//! The files of a gateway without a cluster, in a temporary folder.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Caller, Dialler, Identity, TestCa};

const API_SERVER: &str = "system:apiserver";

/// The CAs and the settings of one throwaway gateway.
pub struct Setup {
    folder: TempDir,
    pub server_ca: TestCa,
    pub client_ca: TestCa,
    pub edge_ca: TestCa,
    pub api_server: Identity,
    pub settings: Value,
}

impl Setup {
    /// Makes the files for these nodes and addresses. Every listener gets a free port on loopback.
    pub fn new(nodes: &[(&str, &[&str])]) -> anyhow::Result<Self> {
        let client_ca = TestCa::new("client-ca")?;
        let any_port = "127.0.0.1:0";
        let setup = Self {
            folder: tempfile::Builder::new().prefix("edgegate-").tempdir()?,
            server_ca: TestCa::new("server-ca")?,
            edge_ca: TestCa::new("KubeEdge")?,
            api_server: client_ca.client(API_SERVER)?,
            client_ca,
            settings: json!({
                "nodes": nodes.iter().map(|(name, addresses)| json!({ "name": name, "addresses": addresses })).collect::<Value>(),
                "issuer": { "kind": "ca", "certFile": "server-ca.crt", "keyFile": "server-ca.key" },
                "clients": { "caFile": "client-ca.crt", "allowedSubjects": [API_SERVER] },
                "tunnel": { "caFile": "edge-ca.crt" },
                "stateDir": "state",
                "audit": { "file": "audit.log" },
                "listen": { "kubelet": any_port, "tunnel": any_port, "admin": any_port, "health": any_port },
            }),
        };
        for (name, identity) in [
            ("server-ca", &setup.server_ca.identity),
            ("client-ca", &setup.client_ca.identity),
            ("edge-ca", &setup.edge_ca.identity),
            ("apiserver", &setup.api_server),
        ] {
            setup.write_identity(name, identity)?;
        }
        Ok(setup)
    }

    /// Returns the path of a file in the folder.
    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    /// Writes `NAME.crt` and `NAME.key`.
    pub fn write_identity(&self, name: &str, identity: &Identity) -> std::io::Result<()> {
        std::fs::write(self.path(&format!("{name}.crt")), &identity.certificate)?;
        std::fs::write(self.path(&format!("{name}.key")), &identity.key)
    }

    /// Writes the settings file, and returns its path.
    pub fn write_settings(&self) -> std::io::Result<PathBuf> {
        let path = self.path("edgegate.yaml");
        std::fs::write(&path, format!("{:#}", self.settings)).map(|()| path)
    }

    /// Returns a caller that trusts this gateway.
    pub fn caller(&self, gateway: SocketAddr, identity: Option<&Identity>) -> anyhow::Result<Caller> {
        Caller::new(gateway, &self.server_ca.identity.certificate, identity)
    }

    /// Returns a dialler for an edge with a certificate in its own name.
    pub fn dialler(&self, gateway: SocketAddr, name: &str) -> anyhow::Result<Dialler> {
        Dialler::new(gateway, name, &self.edge_ca.client(&format!("system:node:{name}"))?)
    }
}
