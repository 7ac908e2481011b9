//! `check`, `demo`, and start-up failures.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use edgegate::internals::{Config, Setup, TestCa};
use serde_json::json;

use crate::fixture::{assert_contains, setup};
use crate::support::BINARY;

/// Whether it succeeded, and everything it printed.
pub(crate) fn run(arguments: &[&str]) -> (bool, String) {
    let output = Command::new(BINARY).args(arguments).env_remove("KUBERNETES_SERVICE_HOST").output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub(crate) fn run_on(command: &str, setup: &Setup) -> (bool, String) {
    run(&[command, "--config", setup.write_settings().unwrap().to_str().unwrap()])
}

#[track_caller]
pub(crate) fn assert_rejected(setup: &Setup, parts: &[&str]) {
    for command in ["check", "serve"] {
        let (succeeded, printed) = run_on(command, setup);
        assert!(!succeeded && !printed.contains("PRIVATE KEY-----"), "{printed}");
        assert_contains(&printed, parts);
    }
}

#[test]
fn check_describes_a_valid_file_without_binding_its_ports() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (succeeded, printed) =
        run_on("check", &setup(&json!({ "listen": { "kubelet": taken.local_addr().unwrap() } })));
    assert!(succeeded, "{printed}");
    assert_contains(&printed, &["issuer: [subject CN=server-ca", "node edge-a: 192.168.1.100", "valid"]);
}

#[test]
fn bad_settings_name_the_file_or_key_and_the_fix() {
    for (changes, parts) in [
        (
            json!({ "issuer": { "keyFile": "client-ca.key" } }),
            &["issuer.keyFile", "client-ca.key", "give the key of this CA"][..],
        ),
        (json!({ "issuer": { "certFile": "nowhere.crt" } }), &["cannot read", "nowhere.crt", "issuer.certFile"]),
        (json!({ "issuer": { "certFile": "apiserver.crt", "keyFile": "apiserver.key" } }), &["is not a CA"]),
        (json!({ "clients": { "caFile": "client-ca.key" } }), &["clients.caFile", "BEGIN CERTIFICATE"]),
        (json!({ "clients": { "caFile": "edge-ca.crt" } }), &["share a CA"]),
        (
            json!({ "tunnel": { "certFile": "apiserver.crt", "keyFile": "edge-ca.key" } }),
            &["tunnel.keyFile", "matching pair"],
        ),
        (json!({ "statedir": "x" }), &["edgegate.yaml", "unknown key \"statedir\"", "did you mean \"stateDir\""]),
    ] {
        assert_rejected(&setup(&changes), parts);
    }
}

#[test]
fn an_expired_ca_is_rejected() {
    let expired =
        TestCa::with("old", |params| params.not_after = (SystemTime::now() - Duration::from_mins(1)).into()).unwrap();
    for name in ["server-ca", "client-ca", "edge-ca"] {
        let setup = setup(&json!({}));
        setup.write_identity(name, &expired.identity).unwrap();
        assert_rejected(&setup, &[&format!("{name}.crt"), "expired", "give the current one"]);
    }
}

#[test]
fn a_key_given_as_settings_or_kubeconfig_is_not_echoed() {
    let mut setup = setup(&json!({}));
    let key = setup.path("server-ca.key").display().to_string();
    setup.settings = json!({ "kubeconfig": key });
    for (succeeded, printed) in [run(&["check", "--config", &key]), run_on("check", &setup)] {
        assert!(!succeeded && setup.server_ca.identity.key.lines().all(|line| !printed.contains(line)), "{printed}");
    }
}

#[test]
fn a_taken_kubelet_port_points_at_cloud_stream() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (succeeded, printed) =
        run_on("serve", &setup(&json!({ "listen": { "kubelet": taken.local_addr().unwrap() } })));
    assert!(!succeeded);
    assert_contains(&printed, &["in use", "turn cloudStream off", "listen.kubelet"]);
}

#[test]
fn outside_a_pod_serve_asks_for_a_kubeconfig() {
    assert_contains(&run(&["serve"]).1, &["kubeconfig", "--config"]);
}

#[test]
fn the_demo_shows_the_fault_and_the_fix_and_ends() {
    let (succeeded, printed) = run(&["demo"]);
    assert!(succeeded, "{printed}");
    assert_contains(
        &printed,
        &["x509:", "10.77.0.3", "SANs 192.168.2.100, edge-b", "hello from edge-a", "websocket: edge-b"],
    );
}

#[test]
fn version_help_and_completions_print() {
    let head = std::process::Command::new("git").args(["rev-parse", "--short=12", "HEAD"]).output().unwrap();
    let commit = String::from_utf8(head.stdout).unwrap();
    assert_contains(&run(&["--version"]).1, &[env!("CARGO_PKG_VERSION"), commit.trim()]);
    assert_contains(&run(&["serve", "--help"]).1, &["Examples:"]);
    assert_contains(&run(&["completions", "bash"]).1, &["--kubeconfig"]);
}

#[test]
fn every_example_loads_and_the_reference_shows_the_defaults() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("config");
    let loaded = std::fs::read_dir(&folder).unwrap().map(|entry| Config::load(Some(&entry.unwrap().path())).unwrap());
    assert!(loaded.count() >= 3);
    let reference = Config::load(Some(&folder.join("defaults.yaml"))).unwrap();
    assert_eq!(format!("{reference:?}"), format!("{:?}", Config::default()));
}

#[test]
fn every_key_is_in_the_reference_the_manual_and_the_chart() {
    // The error for an unknown key lists the known ones.
    let keys = |yaml: &str| {
        let error = format!("{:#}", Config::parse(yaml.as_bytes()).unwrap_err());
        let listed = error.split_once("The keys here are ").map_or("", |(_, listed)| listed);
        listed.split(", ").filter(|key| !key.is_empty()).map(String::from).collect::<Vec<_>>()
    };
    let sections = keys("unknown: 1");
    let inner: Vec<_> = sections.iter().flat_map(|section| keys(&format!("{section}: {{unknown: 1}}"))).collect();
    assert!(inner.contains(&"streamsPerNode".into()), "{inner:?}");
    // The chart's template names the keys that it refuses.
    let chart = [
        include_str!("../../deploy/chart/values.schema.json"),
        include_str!("../../deploy/chart/templates/_settings.tpl"),
    ]
    .concat();
    // allowedSubjects needs `nodes`, which the chart refuses.
    for key in sections.iter().chain(&inner).filter(|key| *key != "allowedSubjects") {
        let manual = include_str!("../../docs/settings.md");
        assert!(
            include_str!("../../config/defaults.yaml").contains(&format!("{key}:")),
            "config/defaults.yaml lacks {key}"
        );
        assert!(
            manual.contains(&format!("{key}`")) || manual.contains(&format!("`{key}.")),
            "docs/settings.md lacks {key}"
        );
        assert!(chart.contains(&format!("\"{key}\"")), "deploy/chart/values.schema.json lacks {key}");
    }
}
