//! The checks and the plans, on clusters written down as objects.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::checks::objections;
use super::edges::Edge;
use super::facts::Facts;
use super::record::{BEFORE_ANNOTATION, Before};
use super::{Check, Wanted, plan};
use crate::config::Config;
use crate::doctor::workloads::Workloads;
use crate::doctor::{Attempt, Symptom};

const ON: bool = true;
const OFF: bool = false;

fn object<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn node(name: &str, address: &str, spec: &Value) -> k8s_openapi::api::core::v1::Node {
    object(json!({
        "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name } }, "spec": spec,
        "status": { "addresses": [{ "type": "InternalIP", "address": address }] },
    }))
}

fn set_cloudcore(facts: &mut Facts, template: &Value) {
    facts.workloads.cloudcore = object(json!({ "spec": { "selector": {}, "template": { "spec": template } } }));
}

fn add_sidecar(facts: &mut Facts) {
    set_cloudcore(
        facts,
        &json!({ "hostNetwork": true, "containers": [{ "name": "cloudcore" }, { "name": "edgegate" }] }),
    );
}

fn attempt(symptom: Symptom) -> Attempt {
    Attempt { symptom: Some(symptom), answer: "the answer".into() }
}

/// cloudcore on the only untainted node, with cloudStream as given in its ConfigMap and in its process.
fn cluster(configured: bool, running: bool, recorded: Option<bool>) -> Facts {
    let file =
        format!("modules: {{cloudHub: {{advertiseAddress: [10.0.0.3]}}, cloudStream: {{enable: {configured}}}}}");
    let record = recorded.map(|on| json!({ BEFORE_ANNOTATION: Before::new(on).encode() }));
    let status = json!({ "name": "cloudcore", "state": { "running": {} } });
    let mut facts = Facts {
        workloads: Workloads {
            kubernetes: "v1.34.3".into(),
            cloud_nodes: vec![
                node("cp", "10.0.0.2", &json!({ "taints": [{ "key": "control-plane", "effect": "NoSchedule" }] })),
                node("cloud", "10.0.0.3", &json!({})),
            ],
            cloudcore_config: object(
                json!({ "metadata": { "annotations": record }, "data": { "cloudcore.yaml": file } }),
            ),
            cloudcore_pods: object(json!([{
                "metadata": { "name": "cloudcore-1" }, "spec": { "nodeName": "cloud" }, "status": { "containerStatuses": [status] },
            }])),
            ..Workloads::default()
        },
        edges: vec![edge("v1.32.10-kubeedge-v1.23.1")],
        has_client_ca: true,
        streaming: [("cloudcore-1".into(), Some(running))].into(),
        ..Facts::default()
    };
    set_cloudcore(&mut facts, &json!({ "hostNetwork": true, "containers": [{ "name": "cloudcore" }] }));
    facts
}

fn edge(version: &str) -> Edge {
    Edge::of(&object(
        json!({ "metadata": { "name": "edge-a" }, "status": { "nodeInfo": { "kubeletVersion": version } } }),
    ))
}

fn wanted(settings: &str) -> Wanted {
    let config = Config::parse(settings.as_bytes()).unwrap();
    Wanted { config, settings: settings.into(), is_behind_service: false, copies_ca: false, skipped: Vec::new() }
}

fn refusals(settings: &str, alter: impl FnOnce(&mut Facts)) -> Vec<Check> {
    let mut facts = cluster(ON, ON, None);
    alter(&mut facts);
    objections(&facts, &wanted(settings)).iter().map(|objection| objection.check).collect()
}

fn words(steps: anyhow::Result<Vec<plan::Step>>) -> String {
    steps.unwrap().iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

#[test]
fn each_fault_stops_the_install_and_a_sound_cluster_does_not() {
    type Fault = fn(&mut Facts);
    assert_eq!(refusals("{}", |_| {}), []);
    let faults: [(Check, Fault); 9] = [
        (Check::Kubernetes, |facts| facts.workloads.kubernetes = "v1.21.14+k3s1".into()),
        (Check::Cloudcore, |facts| facts.workloads.cloudcore = None),
        (Check::HostNetwork, |facts| set_cloudcore(facts, &json!({ "containers": [] }))),
        (Check::OldEdges, |facts| facts.edges.push(edge("v1.26.10-kubeedge-v1.15.4"))),
        (Check::EgressProxy, |facts| facts.attempt = Some(attempt(Symptom::EgressProxy))),
        (Check::NodeNames, |facts| facts.attempt = Some(attempt(Symptom::Unresolved))),
        (Check::Signer, |facts| facts.signer_fault = Some("nothing signs".into())),
        (Check::ClientCa, |facts| facts.has_client_ca = false),
        (Check::Restart, |facts| facts.restart_fault = Some("no exec".into())),
    ];
    for (check, fault) in faults {
        assert_eq!(refusals("{}", fault), [check]);
    }
    assert_eq!(refusals("listen: {tunnel: 10014}", |_| {}), [Check::TunnelPort]);
    let old = |facts: &mut Facts| facts.edges.push(edge("v1.22.6-kubeedge-v1.11.1"));
    assert_eq!(refusals("tunnel: {allowSharedIdentity: true}", old), []);
}

#[test]
fn k3s_is_stopped_only_while_its_egress_proxy_is_on() {
    for (version, arguments, symptom, is_stopped) in [
        ("v1.30.2+k3s1", json!(["server"]), Symptom::NoConnection, true),
        ("v1.22.10+k3s1", json!(["server", "--egress-selector-mode", "pod"]), Symptom::NoConnection, true),
        ("v1.22.4+k3s1", json!(["server"]), Symptom::NoConnection, false),
        ("v1.30.2+k3s1", json!(["server", "--egress-selector-mode", "disabled"]), Symptom::NoConnection, false),
        ("v1.30.2+k3s1", json!(["server", "--egress-selector-mode=disabled"]), Symptom::NoConnection, false),
        ("v1.30.2+k3s1", json!(["agent"]), Symptom::NoConnection, false),
        // The API server's own attempt is the better witness.
        ("v1.30.2+k3s1", json!(["server"]), Symptom::WrongName, false),
    ] {
        let found = refusals("{}", |facts| {
            (facts.workloads.kubernetes, facts.attempt) = (version.into(), Some(attempt(symptom)));
            facts.workloads.cloud_nodes[0].metadata.annotations =
                object(json!({ "k3s.io/node-args": arguments.to_string() }));
        });
        assert_eq!(found == [Check::EgressProxy], is_stopped, "{version} {arguments}");
    }
    let behind_konnectivity = |facts: &mut Facts| {
        (facts.attempt, facts.workloads.konnectivity_pods) = (Some(attempt(Symptom::EgressProxy)), object(json!([{}])));
    };
    assert_eq!(refusals("{}", behind_konnectivity), []);
}

#[test]
fn a_takeover_loses_no_setting_and_cannot_move_cloudcore() {
    let with_settings = |facts: &mut Facts| {
        add_sidecar(facts);
        facts.workloads.sidecar_settings = Some("log:\ncertificates: {addressRanges: [10.0.0.0/8]}".into());
    };
    assert_eq!(refusals("certificates: {fleet: false}", with_settings), [Check::SidecarSettings]);
    assert_eq!(refusals("certificates: {addressRanges: [10.0.0.0/8]}", with_settings), []);
    assert_eq!(refusals("certificates: {addressRanges: [0.0.0.0/0]}", with_settings), [Check::SidecarSettings]);
    let behind_nat = |facts: &mut Facts| {
        add_sidecar(facts);
        facts.workloads.cloud_nodes =
            vec![node("cloud", "172.16.0.3", &json!({})), node("other", "172.16.0.4", &json!({}))];
    };
    assert_eq!(refusals("{}", behind_nat), [Check::Placement]);

    let pinned = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [
        { "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "In", "values": ["cloud"] }] },
    ]}}});
    for (other, (key, value), may_move) in [
        (json!({}), ("nodeSelector", json!({})), true),
        (json!({ "unschedulable": true }), ("nodeSelector", json!({})), false),
        (json!({}), ("nodeSelector", json!({ "kubernetes.io/hostname": "cloud" })), false),
        (json!({}), ("affinity", pinned), false),
        (json!({ "unschedulable": true }), ("tolerations", json!([{ "operator": "Exists" }])), true),
    ] {
        let found = refusals("{}", |facts| {
            set_cloudcore(facts, &json!({ "hostNetwork": true, "containers": [{ "name": "edgegate" }], key: value }));
            facts.workloads.cloud_nodes.push(node("other", "10.0.0.4", &other));
        });
        assert_eq!(found == [Check::Placement], may_move, "{other} {key} {value}");
    }
}

#[test]
fn an_install_restarts_cloudcore_only_to_stop_cloud_stream() {
    const RECORD_ON: &str = "set cloudStream off in cloudcore's ConfigMap, and record that it was on at first";
    const RESTART: &str = "restart cloudcore inside its pod cloudcore-1";
    let upgrade = |mut facts: Facts| {
        facts.workloads.chart = object(json!({}));
        facts
    };
    let cases = vec![
        (cluster(ON, ON, None), format!("{RECORD_ON}; {RESTART}")),
        (
            cluster(OFF, OFF, None),
            "set cloudStream off in cloudcore's ConfigMap, and record that it was off at first".into(),
        ),
        // An earlier run was cut off between its two steps.
        (cluster(OFF, ON, Some(ON)), RESTART.into()),
        (upgrade(cluster(OFF, OFF, Some(ON))), String::new()),
        (
            upgrade(cluster(ON, OFF, Some(OFF))),
            format!("{RECORD_ON}; refresh the settings file in cloudcore-1, with no restart"),
        ),
    ];
    for (facts, expected) in cases {
        assert_eq!(words(plan::for_install(&facts, &wanted("{}"))), expected);
    }
    let mut takeover = cluster(OFF, OFF, None);
    add_sidecar(&mut takeover);
    let steps = words(plan::for_install(&takeover, &wanted("{}")));
    assert!(steps.starts_with(RECORD_ON) && steps.ends_with("replaces cloudcore's pod"), "{steps}");
}

#[test]
fn an_uninstall_restores_only_what_an_install_recorded() {
    let changes = |facts: &Facts| words(plan::for_uninstall(facts)).rsplit_once("; ").unwrap_or_default().0.to_owned();
    assert_eq!(
        changes(&cluster(OFF, OFF, Some(ON))),
        "set cloudStream on in cloudcore's ConfigMap, and record that it was on at first; \
         restart cloudcore inside its pod cloudcore-1; remove the install's record"
    );
    assert_eq!(
        changes(&cluster(OFF, OFF, Some(OFF))),
        "set cloudStream off in cloudcore's ConfigMap, and record that it was off at first; remove the install's record"
    );
    assert_eq!(changes(&cluster(ON, ON, None)), "");
    let mut never_taken_over = cluster(OFF, OFF, Some(ON));
    add_sidecar(&mut never_taken_over);
    never_taken_over.edges[0].has_holder = true;
    assert_eq!(changes(&never_taken_over), "");
}

#[test]
fn the_records_format_version_1_opens() {
    let text = r#"{"cloudStream":false,"version":1}"#;
    let of = |text: &str| Before::of(&object(json!({ "metadata": { "annotations": { BEFORE_ANNOTATION: text } } })));
    assert_eq!((of(text).unwrap(), Before::new(false).encode()), (Some(Before::new(false)), text.into()));
    assert!(of(&text.replace('1', "2")).is_err());
}

#[test]
fn the_charts_schema_lists_exactly_the_checks_and_the_settings() {
    use clap::ValueEnum;
    // These say where the gateway runs, which the chart decides.
    const CHARTS_OWN: [&str; 8] = [
        "kubeconfig",
        "nodes",
        "stateDir",
        "namespace",
        "advertiseAddress",
        "gatewayService",
        "cloudcoreConfigFile",
        "allowedSubjects",
    ];
    let schema = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart/values.schema.json")).unwrap();
    let schema = &serde_json::from_slice::<Value>(&schema).unwrap()["properties"];
    let checks: Vec<_> =
        Check::value_variants().iter().map(|it| it.to_possible_value().unwrap().get_name().to_owned()).collect();
    assert_eq!(schema["hooks"]["properties"]["skipChecks"]["items"]["enum"], json!(checks));

    let compare = |wrong: String, listed: &Value| {
        let error = Config::parse(wrong.as_bytes()).unwrap_err().to_string();
        let keys = error.split_once("The keys here are ").unwrap().1.split(", ");
        let mut keys: Vec<_> = keys.filter(|key| !CHARTS_OWN.contains(key)).collect();
        let mut listed: Vec<_> = listed.as_object().unwrap().keys().collect();
        keys.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, keys);
    };
    let sections = &schema["settings"]["properties"];
    compare("x: 1".into(), sections);
    for (name, section) in sections.as_object().unwrap().iter().filter(|(_, it)| it["properties"].is_object()) {
        compare(format!("{name}: {{x: 1}}"), &section["properties"]);
    }
}
