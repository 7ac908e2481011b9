"""Node ports and pod ports from the cloud, with the settings and scrape configurations of the manual.

The scenario with node-exporter needs real KubeEdge and NODE_EXPORTER_BIN.
"""

import json
import re

import pytest

from harness import LAB, REAL, REPO, fails_with, lacks, logged, needs, prints, real, sh

DIRECT = "on cloud curl -sS --max-time 8 -w ' status %{http_code}'"
PROXIED = "k get --raw /api/v1"
CAPTURED = "on cloud nft list set inet edgegate edges4"
ONLY_THE_KUBELET = r"elements = .(\s+192.168.1.100 . 10[23]50,?){2} }"
UPGRADE = "chart upgrade -f $LAB/reach.yaml --set settings.limits.drain=4s"
LABELS = {"edgegate/reach": "true"}


def from_the_manual(pattern):
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (REPO / "docs/monitoring.md").read_text())
    return "".join(block for block in blocks if re.search(pattern, block))


def report_address(pod, address):
    status = {"podIP": address, "podIPs": [{"ip": address}], "conditions": [{"type": "Ready", "status": "True"}]}
    sh(f"k patch pod {pod} --subresource status --type merge -p '{json.dumps({'status': status})}'")


def labelled_pod(name, address, edit="."):
    """Starts a pod on edge-a, and returns its address, which is `address` where no runtime gives one."""
    ports = "[{containerPort: 8080}, {containerPort: 8081}]"
    labels = json.dumps({"app": name, **LABELS})
    sh(f"POD_EDIT='.metadata.labels = {labels} | .spec.containers[0].ports = {ports} | {edit}' pod {name} edge-a")
    if not REAL:
        report_address(name, address)
    return sh(f"k get pod {name} -o 'jsonpath={{.status.podIP}}' | grep .")


@pytest.fixture(autouse=True)
def settings():
    (LAB / "reach.yaml").write_text(from_the_manual("^settings:"))


@pytest.fixture
def app(settings, undo):
    """Turns reach on, and returns the address of a pod with a page on 8080 and an echo on 8081."""
    sh(f"{UPGRADE}; await 60 reachable")
    address = labelled_pod(
        "app", "10.79.0.50", '.spec.containers[0].command[2] |= sub("; cat$"; "; nc -ll -p 8081 -e cat")'
    )
    prints("page from edge-a.* status 200", f"{DIRECT} http://{address}:8080/", wait=20)
    return address


def test_nothing_is_captured_by_default_or_without_ranges(installed):
    prints(ONLY_THE_KUBELET, CAPTURED, wait=5)
    fails_with("not listed in reach.nodePorts", f"{PROXIED}/nodes/edge-a/proxy/reach/ports/9100/metrics")
    prints("relay.reachRanges", f"{UPGRADE} --set-json 'relay.reachRanges=[]'")
    prints(ONLY_THE_KUBELET, CAPTURED)


def test_every_way_to_a_node_port_and_to_a_pods_port(app):
    if REAL:
        sh("""echo node_exporter_build_info 1 | tee $LAB/edge-a/{metrics,index.html}
          start edge-a exporter busybox httpd -f -p 9100 -h $LAB/edge-a""")
    sh("k expose pod app --port 80 --target-port 8080")
    prints("node_exporter_build_info.* status 200", f"{DIRECT} http://192.168.1.100:9100/metrics", wait=10)
    for path in ("nodes/edge-a:9100/proxy", "nodes/edge-a/proxy/reach/ports/9100"):
        prints("node_exporter_build_info", f"{PROXIED}/{path}/metrics")
    for path in (
        "namespaces/default/pods/app:8080/proxy",
        "namespaces/default/services/app:80/proxy",
        "nodes/edge-a/proxy/reach/pods/default/app/8080",
    ):
        prints("page from edge-a", f"{PROXIED}/{path}/", wait=20)
    prints("only GET and HEAD.* status 405", f"{DIRECT} -d x http://192.168.1.100:9100/")
    prints("reach +port 9100 answers.*reach +port 8080 of pod default/app answers", "doctor")
    prints("reach +port 8080 of pod default/app answers", "h test edgegate --logs")
    prints(
        '"claimedSource":"10.77.0.3:[^}]*edgegate-host-relay[^}]*"pod":"app"[^}]*"port":8080',
        "cloud logs deployment/edgegate -c edgegate",
    )
    prints(
        "may not create nodes/proxy.* status 403",
        """account edgegate-host-relay; anonymous cloud 'https://192.168.1.100:10350/exec/default/web/main?command=id' \
          -H "Authorization: Bearer $(cat $LAB/edgegate-host-relay.token)" """,
    )
    sh("k label pod app edgegate/reach-")
    lacks(f"{app} . 8080", CAPTURED, wait=5)


def test_a_closed_port_and_a_stopping_relay_fail_visibly(app):
    closed = labelled_pod("closed", "10.79.0.51", '.spec.containers[0].command[2] = "cat"')
    prints("the port is closed.* status 502", f"{DIRECT} http://{closed}:8080/", wait=10)
    prints("reset by peer", f"{DIRECT} https://{closed}:8080/", status=35)
    sh(f"start cloud caller bash -c 'exec 3<>/dev/tcp/{app}/8081; cat <&3'")
    prints("^1$", "metric streams", wait=10)
    sh("cloud rollout restart daemonset/edgegate-host-relay; settled")
    logged("cloud/caller", "reset by peer")


def test_a_pod_on_the_hosts_network_gives_no_way_to_edged(app):
    labelled_pod(
        "on-host", "192.168.1.100", ".spec.hostNetwork = true | .spec.containers[0].ports += [{containerPort: 10350}]"
    )
    prints("page from edge-a", f"{DIRECT} http://192.168.1.100:8080/", wait=30)
    fails_with("edged's own", f"{PROXIED}/nodes/edge-a/proxy/reach/pods/default/on-host/10350/pods")


@real
def test_a_closed_node_port_fails_soon(app):
    prints("port 9100: it is closed.* status 502", f"{DIRECT} http://192.168.1.100:9100/metrics")
    prints("warning +reach +port 9100 is refused.*it is closed", "doctor edge-a")


@real
def test_100_mb_pass_each_way_with_a_half_close_beside_an_exec(app):
    sh(f"""head -c 100000000 /dev/urandom >$LAB/bulk
      start cloud bulk sh -c "socat -t 60 - TCP:{app}:8081 <$LAB/bulk | sha256sum"
      sleep 2; PATIENCE=2 exec_works; running cloud bulk""")
    prints(sh("sha256sum <$LAB/bulk"), "cat $LAB/cloud/bulk.log", wait=180)


def test_an_edge_cannot_draw_the_clouds_addresses_to_itself(app):
    sh(f"""{UPGRADE} --set 'relay.reachRanges={{10.0.0.0/8,192.168.0.0/16}}'; start_visitor
      k create service clusterip outside --tcp 8080 --dry-run=client -o json | jq '.spec.externalIPs = ["10.200.0.7"]' | k create -f -""")
    in_cloud = sh("k get pod visitor -o 'jsonpath={.status.podIP}'")
    edit = f".metadata.labels = {json.dumps(LABELS)} | .spec.containers[0].ports = [{{containerPort: 8080}}]"
    sh(f"bare_edge liar {in_cloud} 192.168.7.7; POD_EDIT='{edit}' pod_manifest lie liar | k create -f -")
    for address in (in_cloud, "10.77.0.2", "10.77.0.99", "10.96.0.1", "10.200.0.7", "172.16.0.9"):
        report_address("lie", "10.79.9.9")
        prints("10.79.9.9 . 8080", CAPTURED, wait=10)
        report_address("lie", address)
        lacks("10.79.9.9 . 8080", CAPTURED, wait=10)
        lacks(f"{address} . (8080|9100)", CAPTURED)
    report_address("lie", app)
    prints(r"\(edge-a, liar\).* status 502", f"{DIRECT} http://{app}:8080/", wait=10)


@needs("KUBEEDGE_BIN", "NODE_EXPORTER_BIN")
def test_prometheus_scrapes_node_exporter_as_the_manual_shows(app):
    flags = ["--collector.disable-defaults", "--collector.uname", "--collector.loadavg"]
    image = "lab.invalid/node-exporter:1"
    sh(f"""image exporter {image} '["node_exporter"]' none $NODE_EXPORTER_BIN
      for name in edge-a cloud; do import $name exporter; start $name exporter $NODE_EXPORTER_BIN {" ".join(flags)}; done
      leaf secure server-ca /CN=secure serverAuth DNS:secure
      echo 'tls_server_config: {{cert_file: secure.crt, key_file: secure.key}}' >$PKI/web.yaml""")
    container = {
        "name": "main",
        "image": image,
        "args": [*flags, "--web.listen-address=:9101"],
        "ports": [{"name": "metrics", "containerPort": 9101}],
    }
    template = {
        "metadata": {"labels": {"app": "exporter", **LABELS}},
        "spec": {"hostNetwork": True, "automountServiceAccountToken": False, "containers": [container]},
    }
    spec = {"selector": {"matchLabels": {"app": "exporter"}}, "template": template}
    daemons = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "node-exporter"}, "spec": spec}
    sh(f"k create -f - <<<'{json.dumps(daemons)}'")
    command = ["node_exporter", "--web.config.file=/pki/web.yaml", "--web.listen-address=:8080", flags[0]]
    secure = json.dumps({"image": image, "command": command, "volumeMounts": [{"name": "pki", "mountPath": "/pki"}]})
    labelled_pod(
        "secure",
        "",
        f'.spec.volumes = [{{name: "pki", hostPath: {{path: "{LAB}/pki"}}}}] | .spec.containers[0] += {secure}',
    )

    (LAB / "rights.yaml").write_text(
        from_the_manual("kind: ClusterRole").replace("namespace: monitoring", "namespace: kubeedge")
    )
    (LAB / "prometheus.yaml").write_text(f"""
global: {{scrape_interval: 1s}}
scrape_configs:
{from_the_manual("job_name").replace("scrape_configs:", "")}
  - {{job_name: secure, scheme: https, tls_config: {{ca_file: {LAB}/pki/server-ca.crt, server_name: secure}},
     kubernetes_sd_configs: [{{role: pod, selectors: [{{role: pod, label: app=secure}}]}}]}}
""")
    sh("""bind prometheus get,list,watch nodes,pods; account prometheus; k apply -f $LAB/rights.yaml
      PROGRAM=$CLIENTS/prometheus/bin/prometheus as_pod cloud prometheus prometheus \
        --config.file $LAB/prometheus.yaml --storage.tsdb.path $LAB/tsdb-reach --web.listen-address 127.0.0.1:9090""")
    targets = ['job="secure"', 'job="edge-node-exporter", instance="edge-a"']
    for node in ("edge-a", "cloud"):
        targets += [f'job="node-exporter", instance="{node}"', f'job="pods", node="{node}"']
    for target in targets:
        prints("^1$", f"prometheus_value 'count(node_exporter_build_info{{{target}}})'", wait=60)


def test_a_connection_waits_for_an_edge_whose_gateway_has_been_replaced(app, undo):
    block = "OUTPUT -p tcp --dport 10004 -j REJECT --reject-with tcp-reset"
    undo(f"on edge-a iptables -D {block} || true")
    sh(f"""{UPGRADE} --set replicas=2; await 60 reachable; on edge-a iptables -A {block}
      holder=$(k get node edge-a -o 'jsonpath={{.metadata.annotations.edgegate/holder}}' | jq -r .address)
      cloud delete pods --field-selector status.podIP=$holder
      start edge-a mend sh -c 'sleep 3; iptables -D {block}'""")
    prints("page from edge-a.* status 200", f"{DIRECT} --max-time 15 http://{app}:8080/")
