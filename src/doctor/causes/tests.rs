//! Each row spoils the facts of a healthy install in one way, and says what `doctor` must then find.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{of_path, of_workloads};
use crate::config::{Config, EDGED_PORT};
use crate::doctor::api_server::ApiServerProcess;
use crate::doctor::cloud_stream::OpenCloudStream;
use crate::doctor::facts::{ClusterFacts, PendingRequest};
use crate::doctor::finding::Status;
use crate::doctor::gateways::GatewayReports;
use crate::doctor::local::Rules;
use crate::doctor::node_facts::NodeFacts;
use crate::doctor::pod_health::{Health, PodHealth};
use crate::doctor::probe::Probe;
use crate::doctor::symptom::Symptom;
use crate::doctor::workloads::Workloads;
use crate::nodes::Node;
use crate::status::Signing;
use crate::tls::Summary;
use crate::watches::takeover::Record;
use crate::wire::diagnosis::{Code, Diagnosis};

const EDGE: &str = "192.168.1.100";
const HOUR: Duration = Duration::from_hours(1);

/// The findings that are faults, each as `hop: cause` and with a `!` if it is broken, and how to bring them about.
type Row = (&'static str, fn(&mut ClusterFacts, &mut NodeFacts));

#[rustfmt::skip]
const ROWS: &[Row] = &[
    ("", |_, _| {}),
    ("", |c, _| *c = ClusterFacts { unreadable: Some("forbidden".into()), ..ClusterFacts::default() }),

    ("kubernetes: old-kubernetes!", |c, _| c.workloads.kubernetes = "v1.21.14".into()),
    ("", |c, _| c.workloads.kubernetes = "v1.22.4+k3s1".into()),
    ("", |c, _| cilium(c, &json!({ "kube-proxy-replacement": "false", "enable-bpf-masquerade": "true" }))),
    ("network: cilium-kube-proxy-replacement", |c, _| cilium(c, &json!({ "kube-proxy-replacement": "true" }))),
    ("", |c, _| { cilium(c, &json!({ "kube-proxy-replacement": "true" })); on_host_network(c); }),
    ("network: cilium-host-routing", |c, _| cilium(c, &json!({ "kube-proxy-replacement": "strict", "enable-bpf-masquerade": "true" }))),
    ("", |c, _| {
        cilium(c, &json!({ "enable-node-port": "true", "enable-bpf-masquerade": "true", "enable-host-legacy-routing": "true" }));
        on_host_network(c);
    }),
    ("egress: egress-proxy", |c, _| k3s(c, "v1.30.1+k3s1", r#"["server"]"#)),
    ("", |c, _| k3s(c, "v1.30.1+k3s1", r#"["server","--egress-selector-mode","disabled"]"#)),
    ("", |c, _| k3s(c, "v1.30.1+k3s1", r#"["agent"]"#)),
    ("", |c, _| k3s(c, "v1.22.4+k3s1", r#"["server"]"#)),
    ("edges: old-edges", |c, _| edge_of(c, "v1.22.6-kubeedge-v1.11.1")),
    ("", |c, _| { edge_of(c, "v1.22.6-kubeedge-v1.11.1"); c.settings.tunnel.allow_shared_identity = true; }),
    ("", |c, _| edge_of(c, "v1.27.7-kubeedge-v1.16.0")),
    ("labels: unlabelled-edge", |c, _| c.workloads.unlabelled_edges.push(object(json!({})))),

    ("cloudcore: no-cloudcore!", |c, _| c.workloads.cloudcore = None),
    ("cloudcore: cloudcore-down!", |c, _| c.cloudcores = vec![on("hub", down())]),
    ("cloudcore: cloudcore-down", |c, _| c.cloudcores.push(on("hub", down()))),
    ("cloudcore: cloudcore-restarts", |c, _| c.cloudcores = vec![on("hub", recovered())]),
    ("cloudstream: cloudstream-open!", |c, _| {
        cloud_stream(c, "false");
        c.open_cloud_streams.push(OpenCloudStream { address: "10.0.0.3:10004".parse().unwrap(), holds: vec![] });
    }),
    ("cloudstream: cloudstream-on", |c, _| { cloud_stream(c, "true"); c.workloads.chart = None; }),
    ("settings: bad-settings!", |c, _| c.workloads.chart = Some(chart("lisen: {}"))),
    ("access: bad-rules!", |c, _| reports(c, &json!({ "rules": { "fault": "log is no kind", "coveringNoNode": [] } }))),
    ("access: rule-covers-no-node", |c, _| reports(c, &json!({ "rules": { "coveringNoNode": ["shops"] } }))),
    ("gateway-pods: gateway-not-ready!", |c, _| c.unready = Some(("pod".into(), Diagnosis::new(Code::NotReady, "no CA")))),
    ("gateway-pods: missing-rights!, rights: missing-rights", |c, _| {
        c.unready = Some(("pod".into(), Diagnosis::new(Code::NotReady, "no directory")));
        c.missing_rights = Some(vec!["watch nodes".into()]);
    }),
    ("gateway-pods: gateway-down!", |c, _| c.gateways = vec![on("hub", down())]),
    ("gateway-pods: gateway-restarts", |c, _| c.gateways = vec![on("hub", recovered())]),
    ("gateway-pods: gateway-down!, relay: relay-without-gateway!", |c, _| c.gateways.clear()),
    ("relay: relay-down!, steering: steering-missing!", |c, _| c.relays = vec![on("hub", Health::Unready(String::new()))]),
    ("gateway-pods: gateway-down", |c, _| drop(c.workloads.refusals.insert("gateway", "exceeded quota".into()))),
    ("cloudcore: cloudcore-elsewhere", |c, _| c.workloads.cloudcore_elsewhere = Some("edge".into())),
    ("", |c, _| c.workloads.takeover = Some(Record { taken_over: true, ..Record::default() })),
    ("takeover: takeover-down!", |c, _| c.workloads.takeover = Some(Record::default())),
    ("takeover: standing-by!", |c, _| {
        c.workloads.takeover = Some(Record { round: Some(1), ..Record::default() });
        c.takeovers.push(on("hub", Health::Unready(String::new())));
        c.open_cloud_streams.push(OpenCloudStream { address: "10.0.0.3:10004".parse().unwrap(), holds: vec![] });
    }),
    ("approver: approver-down!", |c, _| c.approvers.clear()),
    ("approver: approver-restarts", |c, _| c.approvers = vec![on("hub", recovered())]),
    ("", |c, _| c.signing.push(Signing::default())),
    ("signing: signing", |c, _| c.signing.push(Signing { waiting: 9000, store_fault: None })),
    ("signing: certificates-unstored", |c, _| c.signing.push(Signing { waiting: 1, store_fault: Some("full".into()) })),
    ("secrets: edges-read-secrets", |c, _| hub_authorization(c, "{enable: false}")),
    ("secrets: edges-read-secrets", |c, _| hub_authorization(c, "{enable: true}")),
    ("", |c, _| hub_authorization(c, "{enable: true, debug: false}")),
    ("relay: relay-restarts", |c, _| c.relays = vec![on("hub", recovered())]),
    ("steering: steering-missing!", |c, _| c.relays = vec![on("other", Health::Running)]),
    ("relay: no-relay", |c, _| { on_a_host(c); c.rules = None; }),
    ("rules: dnat-missing", |c, _| c.workloads.relay_pods.clear()),
    ("rules: dnat-missing!", |c, _| { c.workloads.relay_pods.clear(); c.cannot_connect = true; }),

    ("node: no-pod-to-try", |_, n| n.symptom = Symptom::NoPodToTry),
    ("request: doctor-lacks-rights", |_, n| n.symptom = Symptom::NotTried),
    ("node: node-not-ready", |_, n| n.is_ready = false),
    ("clocks: clock-skew!", |_, n| n.symptom = Symptom::NotValidYet),
    ("clocks: clock-skew", |c, _| c.clock_ahead = Some(-61)),
    ("clocks: clock-skew", |_, n| n.clock_ahead = Some(HOUR)),
    ("address: https-proxy!", |_, n| n.symptom = Symptom::HttpsProxy),
    ("address: https-proxy", |_, n| n.https_proxy = Some("proxy".into())),
    ("address: address-taken", |c, _| c.api_addresses.extend(EDGE.parse::<std::net::IpAddr>())),
    ("address: hostname-unresolved!", |_, n| n.symptom = Symptom::Unresolved),
    ("address: egress-proxy!", |_, n| n.symptom = Symptom::EgressProxy),
    ("address: no-address", |_, n| n.address = None),
    ("port: wrong-port, redirect: dnat-dead!", |_, n| { n.node.kubelet_port = Some(10351); n.symptom = Symptom::NoConnection; }),
    ("port: wrong-port!, redirect: dnat-dead!", |c, n| { on_a_host(c); n.node.kubelet_port = Some(1); n.symptom = Symptom::NoConnection; }),
    ("redirect: unknown!", |_, n| n.symptom = Symptom::Unknown),
    ("redirect: proxy-in-front!", |_, n| n.symptom = Symptom::ProxyInFront),
    ("redirect: dnat-missing!", |c, n| { c.rules = Some(Rules::default()); n.symptom = Symptom::NoConnection; }),
    ("redirect: dnat-missing!", |c, n| { c.rules = None; n.symptom = Symptom::NoConnection; }),
    ("relay: no-relay, redirect: dnat-dead!", |c, n| {
        on_a_host(c);
        c.rules = None;
        n.symptom = Symptom::NoConnection;
        n.gateway.as_mut().unwrap().1 = Probe::Closed;
    }),
    ("gateway: cloudstream-on!", |_, n| n.symptom = Symptom::NotEdgegate),
    ("gateway: cloudstream-on, certificate: certificate-lacks-address!", |_, n| {
        n.symptom = Symptom::WrongName;
        let certificate = certificate("10.0.0.3", SystemTime::now() + HOUR);
        n.gateway.as_mut().unwrap().1 = Probe::Answered { certificate, is_edgegate: false, wants_credentials: false };
    }),
    ("rights: missing-rights!", |_, n| n.symptom = Symptom::GatewayLacksRights),
    ("rights: missing-rights", |c, _| c.missing_rights = Some(vec!["watch nodes".into()])),
    ("rights: missing-rights!, certificate: no-certificate!", |c, n| { c.missing_rights = Some(vec!["watch nodes".into()]); n.symptom = Symptom::NoCertificate; }),
    ("certificate: pending-csr", |c, _| c.pending_request = Some(PendingRequest::Unapproved("a".into()))),
    ("certificate: pending-csr!", |c, n| { c.pending_request = Some(PendingRequest::Unsigned("a".into())); n.symptom = Symptom::NoCertificate; }),
    ("certificate: certificate-expired!", |_, n| n.symptom = Symptom::Expired),
    ("certificate: certificate-expired", |_, n| n.as_dialled = Some(edgegate(EDGE, SystemTime::now() - HOUR))),
    ("certificate: outsider!", |_, n| n.symptom = Symptom::TakenForOutsider),
    ("certificate: untrusted-issuer!", |_, n| n.symptom = Symptom::UnknownIssuer),
    ("certificate: certificate-lacks-address, verification: verification-off", |c, n| {
        c.api_server = None;
        n.as_dialled = Some(edgegate("10.0.0.3", SystemTime::now() + HOUR));
    }),
    ("verification: verification-off", |c, _| c.api_server = Some(ApiServerProcess::default())),
    ("client: client-rejected!", |_, n| n.symptom = Symptom::ClientRejected),
    ("client: missing-rights!", |_, n| n.symptom = Symptom::ClientForbidden),
    ("tunnel: limit-reached!", |_, n| n.symptom = Symptom::Full),
    ("tunnel: no-tunnel!", |_, n| no_tunnel(n, Code::NoTunnel)),
    ("node: node-not-ready, tunnel: offline", |_, n| { no_tunnel(n, Code::NoTunnel); n.is_ready = false; }),
    ("node: node-not-ready, tunnel: no-tunnel!", |c, n| { no_tunnel(n, Code::NoTunnel); n.is_ready = false; c.is_about_one_node = true; }),
    ("node: node-not-ready, tunnel: tunnel-refused!", |_, n| { no_tunnel(n, Code::TunnelRefused); n.is_ready = false; }),
    ("tunnel: proxy-in-front!", |_, n| no_tunnel(n, Code::EdgeBehindProxy)),
    ("tunnel: shared-identity!", |_, n| no_tunnel(n, Code::SharedIdentity)),
    ("tunnel: expired-identity!", |_, n| no_tunnel(n, Code::ExpiredIdentity)),
    ("tunnel: clock-skew!", |_, n| no_tunnel(n, Code::ClockSkew)),
    ("tunnel: tunnel-refused!", |_, n| no_tunnel(n, Code::TunnelRefused)),
    ("tunnel: two-machines!", |_, n| n.second_machine = Some("a tunnel from 192.0.2.1 was refused".into())),
    ("", |c, _| breaks(c, &[2000, 20, 10])),
    ("link: flapping", |c, _| breaks(c, &[55, 30, 10])),
    ("edged: edged-failed!", |_, n| n.symptom = Symptom::EdgedFailed),
];

#[test]
fn each_fault_is_found_at_its_hop_and_nothing_else_is() {
    for (row, (expected, spoil)) in ROWS.iter().enumerate() {
        let mut cluster = healthy_cluster();
        let mut node = healthy_node();
        spoil(&mut cluster, &mut node);
        let hops = of_workloads(&cluster).into_iter().chain(of_path(&cluster, &node));
        let faults = hops.filter_map(|hop| {
            let mark = if hop.finding.status == Status::Broken { "!" } else { "" };
            Some(format!("{}: {}{mark}", hop.hop, hop.finding.cause?))
        });
        assert_eq!(faults.collect::<Vec<_>>().join(", "), *expected, "row {row}");
    }
}

#[test]
fn the_manual_lists_the_causes_that_have_rows() {
    let manual = include_str!("../../../docs/doctor.md").split_once("| Cause | Meaning |").unwrap().1;
    let cells = manual.lines().filter_map(|line| line.split('|').nth(1));
    // `reach.rs` has the table for its causes.
    let listed: BTreeSet<_> =
        cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).filter(|it| !it.starts_with("reach-")).collect();
    let tested: BTreeSet<_> = (ROWS.iter().flat_map(|(expected, _)| expected.split(", ")))
        .filter_map(|fault| Some(fault.split_once(": ")?.1.trim_end_matches('!')))
        .collect();
    assert_eq!(listed, tested);
}

/// A cluster with the chart, where the node `hub` runs everything.
fn healthy_cluster() -> ClusterFacts {
    let hub = json!({ "metadata": { "name": "hub" }, "status": { "addresses": [{ "address": "10.0.0.2" }] } });
    let running = vec![on("hub", Health::Running)];
    ClusterFacts {
        workloads: Workloads {
            kubernetes: "v1.34.3".into(),
            cloud_nodes: vec![object(hub)],
            cloudcore: Some(object(json!({ "spec": { "template": { "spec": {} } } }))),
            chart: Some(chart("log: {}")),
            approver: Some(object(json!({}))),
            relay_pods: vec![object(json!({ "spec": { "nodeName": "hub" } }))],
            konnectivity_pods: Some(Vec::new()),
            ..Workloads::default()
        },
        settings: Config::default(),
        cloudcores: running.clone(),
        gateways: running.clone(),
        approvers: running.clone(),
        relays: running,
        record: Some([("10.0.0.3".parse().unwrap(), EDGED_PORT)].into()),
        api_addresses: ["10.0.0.2".parse().unwrap()].into(),
        clock_ahead: Some(0),
        api_server: Some(ApiServerProcess {
            arguments: vec!["--kubelet-certificate-authority=ca.crt".into()],
            environment: None,
        }),
        rules: Some(Rules { has_relay: true, listing: String::new() }),
        missing_rights: Some(Vec::new()),
        ..ClusterFacts::default()
    }
}

fn healthy_node() -> NodeFacts {
    let mut node = Node::new("edge-a".parse().unwrap(), [EDGE]);
    node.kubelet_port = Some(EDGED_PORT);
    NodeFacts {
        node,
        is_ready: true,
        is_tried: true,
        clock_ahead: None,
        heartbeat_age: None,
        address: EDGE.parse().ok(),
        https_proxy: None,
        second_machine: None,
        symptom: Symptom::Healthy,
        answer: String::new(),
        gateway: Some(("10.0.0.3:10003".parse().unwrap(), edgegate(EDGE, SystemTime::now() + HOUR))),
        as_dialled: Some(edgegate(EDGE, SystemTime::now() + HOUR)),
    }
}

fn object<K: DeserializeOwned>(value: Value) -> K {
    serde_json::from_value(value).unwrap()
}

fn chart<K: DeserializeOwned>(settings: &str) -> K {
    object(json!({ "spec": { "template": { "metadata": { "annotations": { "edgegate/settings": settings } } } } }))
}

fn on(node: &str, health: Health) -> PodHealth {
    PodHealth { pod: "pod".into(), node: Some(node.into()), health }
}

fn down() -> Health {
    Health::Down("is not running".into())
}

fn recovered() -> Health {
    Health::Recovered("exited with code 1".into())
}

fn certificate(address: &str, not_after: SystemTime) -> Box<Summary> {
    let der = rcgen::generate_simple_self_signed([address.to_owned()]).unwrap().cert;
    Box::new(Summary { not_after, ..Summary::of(der.der()).unwrap() })
}

fn edgegate(address: &str, not_after: SystemTime) -> Probe {
    Probe::Answered { certificate: certificate(address, not_after), is_edgegate: true, wants_credentials: true }
}

fn cilium(cluster: &mut ClusterFacts, data: &Value) {
    cluster.workloads.cilium_config = Some(object(json!({ "data": data })));
}

fn on_host_network(cluster: &mut ClusterFacts) {
    cluster.workloads.cloudcore = Some(object(json!({ "spec": { "template": { "spec": { "hostNetwork": true } } } })));
}

fn k3s(cluster: &mut ClusterFacts, version: &str, arguments: &str) {
    cluster.workloads.kubernetes = version.into();
    cluster.workloads.cloud_nodes[0].metadata.annotations =
        Some([("k3s.io/node-args".into(), arguments.into())].into());
}

fn edge_of(cluster: &mut ClusterFacts, version: &str) {
    let edge = json!({ "metadata": { "name": "edge-a" }, "status": { "nodeInfo": { "kubeletVersion": version } } });
    cluster.edges.push(object(edge));
}

fn cloud_stream(cluster: &mut ClusterFacts, enable: &str) {
    cluster.workloads.cloudcore_config = Some(object(json!({
        "data": { "cloudcore.yaml": format!("modules: {{cloudStream: {{enable: {enable}}}}}") },
    })));
}

fn hub_authorization(cluster: &mut ClusterFacts, authorization: &str) {
    cluster.settings.certificates.secrets = 1;
    let file = format!("modules: {{cloudHub: {{authorization: {authorization}}}}}");
    cluster.workloads.cloudcore_config = Some(object(json!({ "data": { "cloudcore.yaml": file } })));
}

/// cloudcore, the gateway and the relay are services on hosts, and so have no pods.
fn on_a_host(cluster: &mut ClusterFacts) {
    cluster.workloads = Workloads::default();
    cluster.relays.clear();
}

fn reports(cluster: &mut ClusterFacts, report: &Value) {
    cluster.reports = Ok(GatewayReports { rules: object(report["rules"].clone()), ..GatewayReports::default() });
}

fn breaks(cluster: &mut ClusterFacts, seconds_ago: &[u64]) {
    let at = |ago: &u64| humantime::format_rfc3339_micros(SystemTime::now() - Duration::from_secs(*ago)).to_string();
    let last: Value = seconds_ago.iter().map(|ago| json!({ "at": at(ago), "cause": "closed" })).collect();
    let tunnel = json!({ "state": "connected", "streams": 0, "sharedIdentity": false });
    let node = json!({ "name": "edge-a", "tunnel": tunnel, "lastBreaks": last, "addresses": [], "leftOut": [] });
    let nodes = [("edge-a".parse().unwrap(), object(node))].into();
    cluster.reports = Ok(GatewayReports { nodes, ..GatewayReports::default() });
}

fn no_tunnel(node: &mut NodeFacts, code: Code) {
    node.symptom = Symptom::NoTunnel;
    node.answer = Diagnosis::new(code, "edgegate: node edge-a has no tunnel").with_fix("Look at the edge").line();
}
