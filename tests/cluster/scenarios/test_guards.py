"""What an outsider, an edge or a stopping relay could make of the defaults."""

import pytest

from harness import LAB, REAL, fails_with, logged, prints, real, sh, works

REACHING = "relay --reach-port 9100 --reach-range 192.168.0.0/16 --reach-range 10.0.0.0/8"
CAPTURED = "on cp nft list set inet edgegate edges4"


def shown_to(host, flags=""):
    return f"on {host} timeout 10 openssl s_client -connect 10.77.0.3:10003 {flags} 2>/dev/null | openssl x509 -noout -ext subjectAltName"


@pytest.fixture
def reach():
    sh("k apply -f $REPO/deploy/reach.yaml; gateway cloud 'reach: {nodePorts: [9100]}'; await 30 reachable")


def test_only_the_cloud_is_shown_a_nodes_certificate():
    sh("host outsider 50")
    prints("DNS:edge-a", shown_to("cp", "-servername edge-a"))
    prints("DNS:outsider.edgegate.invalid, IP Address:0.0.0.0$", shown_to("outsider", "-servername edge-a"))
    prints("IP Address:0.0.0.0$", shown_to("outsider"))
    sh("! kubelet outsider https://10.77.0.3:10003/healthz -k --haproxy-protocol")
    logged("cloud/gateway", "Turn the PROXY protocol off")
    sh("""pod_manifest scraper cloud-1 | k create -f -; bare_node cloud-1 '{}' 10.77.0.60
      k patch pod scraper --subresource status --type merge -p '{"status": {"podIP": "10.77.0.50", "podIPs": [{"ip": "10.77.0.50"}]}}'""")
    prints("DNS:edge-a", shown_to("outsider", "-servername edge-a"), wait=10)


def test_port_forward_needs_the_relay_and_reach_needs_ranges():
    fails_with("edgegate relay", "k port-forward web 18080:8080")
    fails_with("need --reach-range", "on cp edgegate relay --kubeconfig $KUBECONFIG --reach-pods")


def test_an_exec_fails_with_the_reason_when_its_relay_stops():
    sh("relay --drain 1s")
    for each in ("websocket", "spdy"):
        sh(f"""protocol {each} start cp {each} bash -c 'kubectl exec web -- sleep 60; echo "status $?"'""")
    prints("^2$", "metric streams", wait=10)
    sh("stop cp relay")
    for each in ("websocket", "spdy"):
        logged(f"cp/{each}", "(?s)the relay that carries it is stopping.*status 1")
    logged("cloud/gateway", '"ending":"cut".*relay that carries it')


def test_a_draining_relay_ends_though_its_caller_rests_at_a_gateway_that_began_later():
    caller = "openssl s_client -quiet -connect 192.168.1.100:10351 -cert $PKI/kubelet-client.crt -key $PKI/kubelet-client.key"
    sh(f"""relay --drain 5m; signal cloud gateway STOP
      start cp caller sh -c "printf 'GET /healthz HTTP/1.1\\r\\nHost: edge-a\\r\\n\\r\\n' | {caller}" """)
    prints("ESTAB", "on cp ss -Htn dst 10.77.0.3:10003", wait=5)
    sh("signal cp relay TERM; sleep 0.5; stop cloud gateway KILL; gateway cloud")
    logged("cp/caller", "HTTP/1.1 ")
    works("not running cp relay", 10)


def test_names_that_kubernetes_takes_and_tls_does_not(reach):
    sh(f"{REACHING}; mkdir -p $LAB/exporter; echo node_exporter >$LAB/exporter/metrics")
    for number, name in ((21, "123"), (22, "a.svc.1")):
        sh(f"NODE_NAME={name} edge odd-{number} {number} 192.168.3.{number}")
        if REAL:
            sh(f"start odd-{number} exporter busybox httpd -f -p 9100 -h $LAB/exporter")
        works(f"k get --raw /api/v1/nodes/{name}/proxy/healthz --request-timeout 2s", 30)
        prints("node_exporter", f"on cp curl -sS --max-time 3 http://192.168.3.{number}:9100/metrics", wait=10)


def test_a_relay_that_cannot_read_the_hosts_routes_captures_only_kubelet_ports(reach):
    sh(REACHING)
    prints("192.168.1.100 . 9100", CAPTURED, wait=5)
    (LAB / "blind").write_text('#!/bin/sh\nmount -t proc -o subset=pid proc /proc && exec edgegate "$@"\n')
    sh(f"chmod +x $LAB/blind; PROGRAM=$LAB/blind {REACHING}")
    logged("cp/relay", "cannot read /proc/net/.*none is captured")
    prints("elements = . 192.168.1.100 . 10351 }", CAPTURED)


@real
def test_an_edge_that_erases_its_traces_is_no_cloud_node():
    # With the label, the annotations and the version gone, what is left is the API server's own record.
    sh("""second_site; stop edge-b edge KILL
      k label node edge-b node-role.kubernetes.io/{edge,agent}-; k annotate node edge-b cloudcore- edgegate/holder-
      k patch node edge-b --subresource status --type merge -p '{"status": {"nodeInfo": {"kubeletVersion": "v1.34.0"}}}'""")
    logged("cloud/gateway", "lacks the label.*node=edge-b")
    prints("warning +labels .*edge-b", "on cp edgegate doctor edge-a")
    sh("exec_works")
