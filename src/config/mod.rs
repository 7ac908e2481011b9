//! The settings file, and the rules that hold between its keys.

mod access;
mod limits;
mod schema;
mod units;

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) use access::{AccessKind, AccessRule};
use anyhow::{Context, anyhow, bail, ensure};
pub(crate) use limits::{DRAIN, Limits};
pub use schema::*;
pub(crate) use units::{Port, PortRange, Size, address_range};

/// The API server refuses to sign for less.
const MIN_CSR_LIFETIME: Duration = Duration::from_mins(10);
/// Each takes a connection to the API server.
const MAX_SECRETS: usize = 256;
const MAX_LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);

impl Config {
    /// Reads the settings file. With no file, every setting has its default.
    pub fn load(path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let bytes = std::fs::read(path)
            .with_context(|| format!("cannot read {}; check the path given to --config", path.display()))?;
        let mut config = Self::parse(&bytes).with_context(|| path.display().to_string())?;
        config.resolve_paths(path.parent().unwrap_or(Path::new("")));
        Ok(config)
    }

    /// Reads settings from YAML, and checks the rules between them.
    pub fn parse(yaml: &[u8]) -> anyhow::Result<Self> {
        ensure!(!yaml.is_empty(), "the file is empty; for the defaults, leave out --config");
        let config = read(yaml).map_err(|error| {
            // Blame tabs and other odd spaces only if the text parses differently with plain spaces.
            let with_spaces = str::from_utf8(yaml).map(|text| read(text.replace(['\t', '\u{a0}'], " ").as_bytes()));
            match with_spaces.is_ok_and(|read| read.err().is_none_or(|other| other != error)) {
                true => anyhow!("{error}. There is a tab or a non-breaking space in place of a space"),
                false => anyhow!(error),
            }
        })?;
        config.validate()?;
        Ok(config)
    }

    /// Returns the folder that holds certificates across restarts.
    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| "/var/lib/edgegate".into())
    }

    /// Returns the folder for what slow callers have not read yet.
    pub fn spool_dir(&self) -> PathBuf {
        self.spool_dir.clone().or_else(|| self.state_dir.clone()).unwrap_or_else(std::env::temp_dir)
    }

    /// Says whether there is a fleet certificate. Where relays steer, they also tell which node was dialled.
    pub fn has_fleet_certificate(&self) -> bool {
        self.certificates.fleet.unwrap_or(!self.cluster.steered)
    }

    /// Returns the kubelet ports for nodes that share an address. Only a relay leads them to a gateway.
    pub fn shared_address_ports(&self) -> Option<RangeInclusive<u16>> {
        let given = self.shared_address_ports.clone().map(|range| range.0);
        given.or(self.cluster.steered.then_some(10400..=19999))
    }

    fn validate(&self) -> anyhow::Result<()> {
        match &self.nodes {
            Some(nodes) => self.validate_static(nodes)?,
            None => ensure!(
                self.clients.allowed_subjects.is_empty(),
                "clients.allowedSubjects applies only beside `nodes:`; in a cluster, grant access with RBAC"
            ),
        }
        self.issuer.validate()?;
        self.access.iter().try_for_each(AccessRule::validate)?;
        ensure!(
            self.cluster.access_config_map.is_none() || (self.access.is_empty() && self.nodes.is_none()),
            "cluster.accessConfigMap needs a cluster, and takes the place of `access`; remove one"
        );
        ensure!(self.certificates.secrets <= MAX_SECRETS, "certificates.secrets must be at most {MAX_SECRETS}");
        ensure!(
            !self.cluster.steered || self.cluster.gateway_service.is_some(),
            "cluster.steered needs cluster.gatewayService, where relays find the gateways"
        );
        ensure!(
            self.tunnel.cert_file.is_some() == self.tunnel.key_file.is_some(),
            "set both tunnel.certFile and tunnel.keyFile, or neither"
        );
        ensure!(
            !(self.tunnel.self_signed && self.tunnel.cert_file.is_some()),
            "tunnel.selfSigned and tunnel.certFile exclude each other; remove one"
        );
        let edged_ports = self.edge.port_by_node.values().chain(&self.edge.port).map(|port| port.get());
        if let Some(port) = edged_ports.chain([EDGED_PORT]).find(|port| self.reach.node_ports.contains(port)) {
            bail!("reach.nodePorts lists {port}, where edged answers anyone; remove it");
        }
        self.limits.validate()
    }

    fn validate_static(&self, nodes: &[StaticNode]) -> anyhow::Result<()> {
        ensure!(self.kubeconfig.is_none(), "`kubeconfig` and `nodes` exclude each other; remove one");
        for (present, fix) in [
            (self.issuer.kind == IssuerKind::Ca, "set issuer to {kind: ca, certFile: FILE, keyFile: FILE}"),
            (self.clients.ca_file.is_some(), "set clients.caFile to the CA that signs callers"),
            (!self.clients.allowed_subjects.is_empty(), "list the callers' common names in clients.allowedSubjects"),
            (self.tunnel.ca_file.is_some(), "set tunnel.caFile to KubeEdge's CA"),
            (self.shared_address_ports.is_none(), "remove sharedAddressPorts"),
            (!self.reach.pods, "remove reach.pods"),
            (self.access.iter().all(|rule| rule.labels.is_empty()), "give access rules `nodes` in place of `labels`"),
        ] {
            ensure!(present, "with `nodes:` there is no cluster to ask, so {fix}");
        }
        let mut seen = HashSet::new();
        match nodes.iter().find(|node| !seen.insert(&node.name)) {
            Some(node) => bail!("`nodes` lists {} twice; merge the entries", node.name),
            None => Ok(()),
        }
    }

    /// Paths are relative to the settings file, so that it works from any directory.
    fn resolve_paths(&mut self, base: &Path) {
        let paths = [
            &mut self.kubeconfig,
            &mut self.cluster.cloudcore_config_file,
            &mut self.state_dir,
            &mut self.spool_dir,
            &mut self.issuer.cert_file,
            &mut self.issuer.key_file,
            &mut self.clients.ca_file,
            &mut self.tunnel.ca_file,
            &mut self.tunnel.cert_file,
            &mut self.tunnel.key_file,
            &mut self.audit.file,
        ];
        for path in paths.into_iter().flatten() {
            *path = base.join(&*path);
        }
    }
}

impl Issuer {
    /// Returns how long a new certificate is valid.
    pub fn lifetime(&self) -> Duration {
        self.lifetime.unwrap_or(match self.kind {
            IssuerKind::Ca => Duration::from_hours(24),
            IssuerKind::Csr => Duration::from_hours(30 * 24),
        })
    }

    /// Returns the certificate and key of a `ca` issuer.
    pub fn ca_files(&self) -> Option<(&Path, &Path)> {
        Some((self.cert_file.as_deref()?, self.key_file.as_deref()?))
    }

    fn validate(&self) -> anyhow::Result<()> {
        let shortest = match self.kind {
            IssuerKind::Ca => {
                ensure!(self.ca_files().is_some(), "issuer.kind `ca` needs issuer.certFile and issuer.keyFile");
                Duration::from_secs(3)
            }
            IssuerKind::Csr => {
                ensure!(
                    self.cert_file.is_none() && self.key_file.is_none(),
                    "issuer.certFile and issuer.keyFile need `kind: ca`; add that, or remove them"
                );
                MIN_CSR_LIFETIME
            }
        };
        ensure!(
            (shortest..=MAX_LIFETIME).contains(&self.lifetime()),
            "issuer.lifetime must be between {} and 10 years",
            humantime::format_duration(shortest)
        );
        Ok(())
    }
}

fn read(yaml: &[u8]) -> Result<Config, String> {
    // The parser's own budget ends at about 40,000 entries in `nodes`.
    let budget = serde_saphyr::budget! { max_nodes: 2_000_000, max_events: 4_000_000 };
    // A snippet would quote the file, which may be a key given by mistake.
    let options = serde_saphyr::options! { with_snippet: false, budget: budget };
    serde_saphyr::from_reader_with_options(yaml, options)
        .map(Option::unwrap_or_default)
        .map_err(|error| explain(&error))
}

fn explain(error: &serde_saphyr::Error) -> String {
    let serde_saphyr::Error::SerdeUnknownField { field, expected, location } = error.original_error() else {
        return error.to_string();
    };
    let likeness = |key: &str| strsim::jaro_winkler(&key.to_lowercase(), &field.to_lowercase());
    let nearest = expected.iter().filter(|key| likeness(key) > 0.75).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = nearest.map_or(".".into(), |key| format!("; did you mean {key:?}?"));
    format!("line {}: unknown key {field:?}{hint} The keys here are {}", location.line(), expected.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(yaml: &str) -> String {
        format!("{:#}", Config::parse(yaml.as_bytes()).unwrap_err())
    }

    #[test]
    fn an_unknown_key_suggests_one_that_is_near() {
        assert!(
            error("stateDir: x\nissuer:\n  certfile: x")
                .contains(r#"line 3: unknown key "certfile"; did you mean "certFile"?"#)
        );
        assert!(error("foo: x").contains(r#"unknown key "foo". The keys here are "#));
    }

    #[test]
    fn a_list_of_a_hundred_thousand_nodes_is_read() {
        let nodes = "- {name: a, addresses: [10.0.0.1]}\n".repeat(100_000);
        assert_eq!(read(format!("nodes:\n{nodes}").as_bytes()).unwrap().nodes.unwrap().len(), 100_000);
    }

    #[test]
    fn contradictions_name_their_fix() {
        for (yaml, fix) in [
            ("", "--config"),
            ("issuer: {kind: ca}", "issuer.certFile"),
            ("issuer: {certFile: a, keyFile: b}", "kind: ca"),
            ("issuer: {lifetime: 1m}", "10m"),
            ("nodes: []\nkubeconfig: a", "remove one"),
            ("nodes: []", "kind: ca"),
            ("clients: {allowedSubjects: [a]}", "RBAC"),
            ("cluster: {steered: true}", "cluster.gatewayService"),
            ("tunnel: {certFile: a}", "tunnel.keyFile"),
            ("sharedAddressPorts: 10499-10400", "FIRST-LAST"),
            ("limits: {streamsPerNode: 0}", "limits.streamsPerNode"),
            ("limits: {firstByte: 30}", "unit"),
            ("limits: {spoolTotal: lots}", "KiB"),
            ("limits: {spoolTotal: -1G}", "KiB"),
            ("limits: {connections: 1.5}", "whole number"),
            ("edge: {port: 70000}", "65535"),
            ("reach: {nodePorts: [9100, 10350]}", "where edged answers"),
            ("reach: {nodePorts: [10250]}\nedge: {portByNode: {a: 10250}}", "where edged answers"),
            ("reach: {nodePorts: [9100-9200]}", "is not a port"),
            ("access: [{name: a, allow: [logs]}]", "covers no node"),
            ("access: [{name: a, nodes: ['*-plant'], allow: []}]", "the start of one"),
            ("access: [{name: a, nodes: ['a, b'], allow: []}]", "a node's name"),
            ("access: [{name: a, labels: {site=plant: ''}, allow: []}]", "site: plant"),
            ("access: [{name: a, nodes: [a], allow: [shell]}]", "logs, exec, attach, portForward"),
            ("log: {level: loud}", "error, warn, info, debug"),
            ("listen: {admin: example.com:1}", "IP address"),
        ] {
            assert!(error(yaml).contains(fix), "{yaml}: {}", error(yaml));
        }
    }

    #[test]
    fn a_value_as_people_type_it_means_the_same_as_the_plain_one() {
        for (typed, plain) in [
            (r#"listen: {kubelet: ":10013"}"#, r#"listen: {kubelet: "[::]:10013"}"#),
            ("listen: {kubelet: 10013}", r#"listen: {kubelet: "[::]:10013"}"#),
            (r#"listen: {tunnel: "*:10014"}"#, r#"listen: {tunnel: "[::]:10014"}"#),
            // A port alone must not expose the admin listener.
            ("listen: {admin: 10015}", "listen: {admin: 127.0.0.1:10015}"),
            ("listen: {admin: localhost:10015}", "listen: {admin: 127.0.0.1:10015}"),
            ("log: {level: DEBUG, format: JSON}", "log: {level: debug, format: json}"),
            (
                "access: [{name: a, labels: {tier: 1, metered: true}, allow: [PortForward]}]",
                "access: [{name: a, labels: {tier: '1', metered: 'true'}, allow: [portForward]}]",
            ),
            ("log: {level: Warning}", "log: {level: warn}"),
            ("issuer: {kind: CSR, approve: External}", "issuer: {approve: external}"),
            ("limits: {spoolTotal: 4G}", "limits: {spoolTotal: 4000000000}"),
            ("limits: {spoolTotal: 4 gb}", "limits: {spoolTotal: 4000000000}"),
            ("limits: {spoolTotal: 1.5GiB}", "limits: {spoolTotal: 1536Mi}"),
            // Helm writes large numbers so.
            ("limits: {spoolTotal: 4e+09, connections: 1e+06}", "limits: {spoolTotal: 4G, connections: 1000000}"),
            (r#"cluster: {kubeletPort: "10350"}"#, "cluster: {kubeletPort: 10350}"),
            (r#"edge: {port: "10250", portByNode: {a: "1"}}"#, "edge: {port: 10250, portByNode: {a: 1}}"),
            (r#"limits: {streamsPerNode: "9"}"#, "limits: {streamsPerNode: 9}"),
            (r#"certificates: {fleet: "False"}"#, "certificates: {fleet: false}"),
            (r#"reach: {nodePorts: "9100", pods: "yes"}"#, "reach: {nodePorts: [9100], pods: true}"),
            ("certificates: {addressRanges: 10.0.0.0/8}", "certificates: {addressRanges: [10.0.0.0/8]}"),
            ("certificates: {addressRanges: [10.0.0.1]}", "certificates: {addressRanges: [10.0.0.1/32]}"),
        ] {
            let read = |yaml: &str| format!("{:?}", Config::parse(yaml.as_bytes()).expect(yaml));
            assert_eq!(read(typed), read(plain), "{typed}");
        }
    }

    #[test]
    fn the_hint_about_tabs_appears_only_where_one_is_the_cause() {
        for yaml in ["log:\n\tlevel: info", "log:\n\u{a0}\u{a0}level: info", "log:\n  level:\u{a0}info"] {
            assert!(error(yaml).contains("non-breaking space"), "{yaml}: {}", error(yaml));
        }
        for yaml in ["log: {level: loud}", "# a\tcomment\nlimits: {firstByte: 30}", "log: [", "listen: {admin: x:1}"] {
            assert!(!error(yaml).contains("non-breaking space"), "{yaml}: {}", error(yaml));
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "# state\nstateDir: /state\nlimits:\n  streamBuffer: 1MiB\n";
        let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [format!("\u{feff}{clean}").into_bytes(), clean.replace('\n', "\r\n").into_bytes(), utf16] {
            let config = Config::parse(&saved).unwrap();
            assert_eq!((config.state_dir(), config.limits.stream_buffer.bytes()), ("/state".into(), 1 << 20));
        }
        assert!(Config::parse(b"# nothing but a comment\n").unwrap().has_fleet_certificate());
        assert!(Config::parse(b"certificates:\n  # fleet: false\n").unwrap().has_fleet_certificate());
    }

    #[test]
    fn steering_relays_turn_the_fleet_certificate_off_and_shared_ports_on() {
        let steered = "cluster: {gatewayService: edgegate, steered: true}";
        for (yaml, expected) in [
            ("log: {}".into(), (true, None)),
            (steered.into(), (false, Some(10400..=19999))),
            (
                format!("{steered}\ncertificates: {{fleet: true}}\nsharedAddressPorts: 10400-10499"),
                (true, Some(10400..=10499)),
            ),
        ] {
            let config = Config::parse(String::as_bytes(&yaml)).unwrap();
            assert_eq!((config.has_fleet_certificate(), config.shared_address_ports()), expected, "{yaml}");
        }
    }
}
