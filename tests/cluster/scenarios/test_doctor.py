"""That `doctor` gathers the right facts, reads a real API server's words, and gives remedies that work.

`src/doctor/causes/tests.rs` has the table from facts to causes.
"""

import json
import re

import pytest

from harness import LAB, REAL, fails_with, logged, prints, real, sh, works


def names(cause, pattern="", node="edge-a", host="cp"):
    __tracebackhide__ = True
    fails_with(
        rf"{pattern}.*First broken hop: [a-z-]+ \({cause}\).  Fix: ", f"on {host} edgegate doctor {node}", wait=40
    )


def is_mended_by(remedy, node="edge-a"):
    __tracebackhide__ = True
    sh(remedy)
    works(f"on cp edgegate doctor {node}", 60)


def printed_command(hop):
    """Returns the kubectl command that doctor gives as its fix for that hop."""
    report = json.loads(sh("on cp edgegate doctor edge-a -o json || true"))
    [fix] = [it["fix"] for it in report["workloads"] + report["nodes"][0]["hops"] if it["hop"] == hop]
    return "cd $REPO; on cp " + re.search(r"kubectl [^(]*", fix)[0]


@pytest.fixture
def refusing_network(undo):
    """The bridge refuses at once what a real network would let time out."""
    undo(
        "ip netns exec egt-net sh -c 'sysctl -qw net.ipv4.ip_forward=0; ip route del 192.168.0.0/16; iptables -F FORWARD'"
    )
    sh("""ip netns exec egt-net sh -ec 'iptables -A FORWARD -d 192.168.0.0/16 -j REJECT --reject-with tcp-reset -p tcp
      sysctl -qw net.ipv4.ip_forward=1; ip route add 192.168.0.0/16 dev br0'""")


def test_a_healthy_node():
    prints(
        "warning +relay .*port-forward is refused.*ok +edged.*0 of 1 edge nodes have a fault", "on cp edgegate doctor"
    )
    report = json.loads(sh("on cp edgegate doctor -o json"))
    assert (report["ok"], report["nodes"][0]["cause"], len(report["nodes"][0]["hops"])) == (True, None, 13)
    prints("unseen +verification", "on cloud edgegate doctor edge-a")
    fails_with("there is no node nowhere", "on cp edgegate doctor nowhere")
    prints("edge-a +\\S+ +connected .*ms +0 +\\d+ +all +10351 +in (29|30)d", "on cloud edgegate nodes -o wide", wait=10)


@pytest.mark.parametrize(
    ("addresses", "cause"),
    [("IP:10.77.0.3", "certificate-lacks-address"), ("IP:10.77.0.3,IP:192.168.1.100", "cloudstream-on")],
)
def test_cloud_stream_in_the_gateways_place(addresses, cause):
    sh(f"stop cloud gateway; leaf before server-ca /CN=cloudcore-stream serverAuth {addresses}")
    if REAL:
        sh("STREAM_CERTIFICATE=before cloudcore cloud true")
    else:
        (LAB / "cloud/healthz").write_bytes(b"HTTP/1.0 404 Not Found\r\n\r\n404: Page Not Found")
        sh(
            "start cloud stand-in env -C $LAB/cloud openssl s_server -quiet -HTTP -port 10003 -cert $PKI/before.crt -key $PKI/before.key"
        )
    names(cause, "serves anonymous callers.*CN=cloudcore-stream; SANs 10.77.0.3")
    is_mended_by("abort cloud stand-in; cloudcore cloud false; gateway cloud")


@pytest.mark.parametrize(
    ("cause", "start", "remedy"),
    [
        ("untrusted-issuer", 'gateway cloud "$(ca_issuer stranger-ca)"', 'gateway cloud "$(ca_issuer server-ca)"'),
        (
            "client-rejected",
            'gateway cloud "clients: {caFile: $PKI/stranger-ca.crt}"',
            'gateway cloud "clients: {caFile: $PKI/client-ca.crt}"',
        ),
        ("no-certificate", "gateway cloud 'certificates: {fleet: false}'", "relay --drain 1s"),
        pytest.param(
            "edged-failed",
            "gateway cloud 'edge: {port: 10359}'",
            "gateway cloud 'edge: {port: 10350}'",
            marks=pytest.mark.extra,
        ),
        (
            "clock-skew",
            'LD_PRELOAD=$(faketime -f +1h printenv LD_PRELOAD) FAKETIME=+1h DONT_FAKE_MONOTONIC=1 gateway cloud "$(ca_issuer)"',
            'gateway cloud "$(ca_issuer)"',
        ),
        pytest.param(
            "pending-csr",
            "forget_certificates; gateway cloud 'issuer: {approve: external}'",
            "start_approver",
            marks=real,
        ),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_a_gateway_that_is_set_up_wrongly(cause, start, remedy, undo):
    undo("stop cloud gateway; k delete csr -l app.kubernetes.io/managed-by=edgegate")
    sh(f"ca stranger-ca; {start}")
    names(cause)
    is_mended_by(remedy)


def test_missing_rights(undo):
    undo("k apply -f $REPO/deploy/rbac.yaml")
    sh('gateway cloud "$(ca_issuer)"; k delete clusterrolebinding edgegate')
    names("missing-rights", "subjectaccessreviews")
    is_mended_by(printed_command("rights"))


@pytest.mark.extra
def test_an_api_server_whose_user_has_no_rights():
    sh("""leaf humble client-ca /CN=humble clientAuth
      apiserver --kubelet-client-certificate $PKI/humble.crt --kubelet-client-key $PKI/humble.key""")
    names("missing-rights", "user .humble")
    is_mended_by(printed_command("client").replace("THAT_USER", "humble"))


@pytest.mark.extra
def test_a_node_with_no_stream_left():
    sh("gateway cloud 'limits: {streamsPerNode: 1}'; await 30 reachable; follow_logs")
    names("limit-reached")
    is_mended_by("abort cp follower")


@pytest.mark.extra
def test_an_edge_that_has_lost_its_label():
    sh("second_site; k label node edge-b node-role.kubernetes.io/edge-")
    prints("warning +labels .*edge-b", "on cp edgegate doctor edge-a", wait=20)
    is_mended_by(printed_command("labels"), "edge-b")


@real
@pytest.mark.extra
def test_an_edge_with_a_cloud_nodes_address():
    sh("edge edge-b 12 192.168.2.100; bare_node twin '{}' 192.168.2.100; gateway cloud")
    names("address-taken", "192.168.2.100 is also", "edge-b")
    remedy = "on edge-b ip address add 192.168.7.1/32 dev lo; echo 192.168.7.1 >$LAB/edge-b/node-ip; start_edge edge-b"
    is_mended_by(remedy, "edge-b")


def test_a_proxy_that_ends_tls_and_encrypts_again():
    proxy = "OPENSSL-LISTEN:10004,fork,reuseaddr,verify=0,cert=$PKI/apiserver.crt,key=$PKI/apiserver.key"
    sh(f"host proxy 50; start proxy proxy socat {proxy} OPENSSL:10.77.0.3:10004,verify=0; start_edge edge-a proxy")
    logged("cloud/gateway", "most likely because a proxy in front ends TLS and encrypts again")
    names("proxy-in-front", "encrypts again")
    is_mended_by("abort proxy proxy; start proxy proxy socat TCP-LISTEN:10004,fork,reuseaddr TCP:10.77.0.3:10004")


def test_rules_that_are_missing_or_lead_astray(refusing_network, undo):
    undo("undnat cp; dnat cp")
    sh("bare_edge misdirected 192.168.5.5; set_port misdirected 12345")
    names("wrong-port", "says 12345", "misdirected")
    sh("start cloud front busybox httpd -f -p 8003 -h /tmp")
    for target, cause in (("10.77.0.3:8003", "proxy-in-front"), ("10.77.0.3:8004", "dnat-dead")):
        sh(f"on cp iptables -t nat -I TUNNEL-PORT -p tcp --dport 10351 -j DNAT --to {target}")
        names(cause)
    sh("undnat cp")
    names("dnat-missing")
    is_mended_by("relay --drain 1s")


def test_an_api_server_that_dials_from_an_unlisted_address(undo):
    undo("on cp sh -ec 'iptables -t nat -F POSTROUTING; ip address del 10.77.0.9/24 dev eth0'")
    sh("""on cp ip address add 10.77.0.9/24 dev eth0
      on cp iptables -t nat -A POSTROUTING -p tcp --dport 10003 -j SNAT --to 10.77.0.9; gateway cloud""")
    names("outsider")
    sh("gateway cloud 'clients: {addressRanges: [10.77.0.9]}'")
    works("reachable", 40)


@pytest.mark.extra
def test_an_edge_that_has_no_tunnel():
    sh("k delete events --all; DAYS=0 edge_certificate expired /O=system:nodes/CN=system:node:edge-a")
    sh("gateway cloud; await 30 reachable; EDGE_STREAM=false start_edge edge-a")
    names("no-tunnel", "last seen")
    is_mended_by("start_edge edge-a")
    sh("EDGE_STREAM=false start_edge edge-a")
    sh("on edge-a curl -s --max-time 2 -k --haproxy-protocol https://10.77.0.3:10004/ || true")
    names("proxy-in-front")
    sh("edge_certificate shared /O=kubeEdge/CN=kubeedge.io; start_edge edge-a cloud shared")
    names("shared-identity")
    prints("TunnelRefused", "k describe node edge-a", wait=10)
    prints("edge-a +\\S+ +refused.*shared identity", "on cloud edgegate nodes")
    is_mended_by("gateway cloud 'tunnel: {allowSharedIdentity: true}'")
    sh("start_edge edge-a cloud expired")
    names("expired-identity")
    is_mended_by("start_edge edge-a")


@pytest.mark.extra
def test_a_hostname_that_is_not_resolved_and_verification_that_is_off():
    sh("ADDRESS_TYPES=Hostname,InternalIP apiserver --kubelet-certificate-authority=")
    names("hostname-unresolved", "warning +verification")
    is_mended_by("ADDRESS_TYPES=InternalIP,ExternalIP,Hostname apiserver")
    prints("ok +verification", "on cp edgegate doctor")


@pytest.mark.extra
def test_an_egress_proxy():
    # k3s's proxy answers so for a node that has no k3s agent.
    (LAB / "502").write_bytes(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
    (LAB / "egress.yaml").write_text("""
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection: {proxyProtocol: HTTPConnect, transport: {uds: {udsName: /run/egress}}}
""")
    sh("""start cp egress socat UNIX-LISTEN:/run/egress,fork,unlink-early "SYSTEM:head -n 1 >/dev/null; cat $LAB/502; sleep 1"
      apiserver --egress-selector-config-file $LAB/egress.yaml""")
    names("egress-proxy")


@pytest.mark.extra
def test_the_api_servers_https_proxy():
    (LAB / "403").write_bytes(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
    sh("""start cp proxy socat TCP-LISTEN:3128,bind=127.0.0.1,fork,reuseaddr "SYSTEM:head -n 1 >/dev/null; cat $LAB/403; sleep 1"
      HTTPS_PROXY=http://user:s3cret@127.0.0.1:3128 NO_PROXY=10.77.0.0/24 apiserver""")
    names("https-proxy", "through 127.0.0.1:")
    names("unknown", host="cloud")
    is_mended_by("HTTPS_PROXY=http://127.0.0.1:3128 NO_PROXY=10.77.0.0/24,192.168.0.0/16 apiserver")


def test_another_host_gets_metrics_only_with_rights():
    outside = "on cp curl -sS --max-time 5 -k -w ' status %{http_code}'"
    prints("ok.* status 200", f"{outside} http://10.77.0.3:10006/healthz")
    prints("status 404", f"{outside} http://10.77.0.3:10006/metrics")
    prints("status 000", f"{outside} http://10.77.0.3:10005/metrics", status=7)
    prints("status 401", f"{outside} https://10.77.0.3:10003/metrics")
    sh(f"! {outside} https://10.77.0.3:10004/metrics")
    logged("cloud/gateway", "is not edgecore.s WebSocket upgrade")
    sh("""gateway cloud 'listen: {admin: "[::]:10005"}'""")
    prints("status 401", f"{outside} https://10.77.0.3:10005/nodes", wait=10)
    admin = "--cert $PKI/admin.crt --key $PKI/admin.key"
    prints("edgegate_tunnels.*status 200", f"{outside} https://10.77.0.3:10005/metrics {admin}")
