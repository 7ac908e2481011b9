"""Whatever keeps edgegate from serving, cloudStream keeps the edges, and the cause is named with a remedy that works.

The upgrade from the last release needs EARLIER_CHECKOUT and EARLIER_BIN.
"""

import itertools
import json
import os
import time
from contextlib import contextmanager

import pytest

from harness import LAB, REAL, command_in, fails_with, lacks, needs, prints, sh, unchanged, works

pytestmark = pytest.mark.skipif(os.environ.get("HUB", "cloud") != "cloud", reason="needs cloudcore on the worker")
INSTALL = 'h install edgegate $CHART "${IMAGE_VALUES[@]}"'
UPGRADE = "h upgrade edgegate $CHART --reuse-values"
ON_CP = r"--set 'nodeSelector.kubernetes\.io/hostname=cp'"
STATUS = "cloud describe pods -l app.kubernetes.io/component=takeover"
TRIALS = "cloud logs deployment/edgegate-takeover | grep -c 'for a trial'"


@pytest.fixture(autouse=True)
def cloud_stream_serves(not_installed, undo):
    undo("! h status edgegate || has_taken_over || uninstall")
    works("is_at_cloud_stream edge-a", 60)


def names(hop, cause, pattern):
    __tracebackhide__ = True
    fails_with(rf"(?=.*{pattern}).*First broken hop: {hop} \({cause}\)", "doctor edge-a", wait=90)


def takes_over(wait=90):
    __tracebackhide__ = True
    works("has_taken_over && exec_works", wait)


@contextmanager
def outages(undo, *edges):
    """Gives each edge's longest time away from cloudStream. With real KubeEdge, that is its time without logs."""
    longest = {}
    undo("without_stock_logs")
    sh("with_stock_logs")
    for edge in edges:
        pod = edge.replace("edge-a", "web").replace("edge", "web")
        check = f"PATIENCE=2 k logs {pod} --insecure-skip-tls-verify-backend | grep hello"
        check = check if REAL else f"is_at_cloud_stream {edge}"
        works(check, 60)
        sh(f"""{{ until [ -e $LAB/{edge}/enough ]; do ! {{ {check}; }} &>/dev/null || date +%s.%3N; sleep 0.3; done
          }} >$LAB/{edge}/served 2>&1 &""")
    began = time.time()
    try:
        yield longest
    finally:
        ended = time.time()
        sh(f"for edge in {' '.join(edges)}; do touch $LAB/$edge/enough; done; sleep 3; rm $LAB/*/enough")
    for edge in edges:
        times = sorted([began, ended, *map(float, (LAB / edge / "served").read_text().split())])
        longest[edge] = max(later - earlier for earlier, later in itertools.pairwise(times))
    print("the longest outages, in seconds:", longest)


def test_pods_that_kubernetes_refuses_move_no_tunnel(undo):
    undo("k taint nodes cp cloud dedicated- || true; cloud delete resourcequota full --ignore-not-found")
    undo("k label namespace kubeedge pod-security.kubernetes.io/enforce-")
    sh("""k taint nodes cp cloud dedicated=system:NoSchedule; cloud create quota full --hard pods=1
      k label namespace kubeedge pod-security.kubernetes.io/enforce=baseline""")
    with unchanged("tunnel_of edge-a; cloudcore_state"):
        fails_with("not ready", f"{INSTALL} --set image.tag=missing,image.pullPolicy=Never --wait --timeout 5s")
        names("gateway-pods", "gateway-down", "refuses to create its pod: .*exceeded quota.*Raise that ResourceQuota")
        sh("""cloud patch resourcequota full -p '{"spec": {"hard": {"pods": "30"}}}'""")
        names("gateway-pods", "gateway-down", "untolerated taint.*the chart's tolerations")
        sh(f"{UPGRADE} --set tolerations[0].key=dedicated,tolerations[0].operator=Exists")
        prints("ErrImageNeverPull.*Fix: Set the chart's image", "doctor edge-a || true", wait=60)
        sh(f"{UPGRADE} --set image.tag=1")
        names("relay", "relay-down", "violates PodSecurity")
        prints("the hop relay is broken", STATUS, wait=30)
        remedy = sh("doctor -o json || true")
    [fix] = [hop["fix"] for hop in json.loads(remedy)["workloads"] if hop["hop"] == "relay"]
    sh(f"on cp {fix.split(': ')[1]}")
    takes_over(180)


def test_a_path_that_loses_large_packets_moves_no_tunnel(undo):
    rule = "cp iptables -t raw @ PREROUTING -i eth0 -m length --length 1300: ! -p tcp -j DROP"
    rule = rule if os.environ.get("HARDENED") else rule.replace("! -p tcp", "-d 10.80.2.0/24")
    undo(f"on {rule.replace('@', '-D')} || true")
    with unchanged("tunnel_of edge-a"):
        sh(f"on {rule.replace('@', '-A')}; {INSTALL} {ON_CP}")
        names("takeover", "standing-by", "pod-network is broken: the relay on cloud .*large packets")
        prints("pod-network is broken", "cloud describe pods -l app.kubernetes.io/component=relay", wait=20)
    sh(f"on {rule.replace('@', '-D')}")
    takes_over()


def test_a_trial_that_fails_costs_one_edge_some_seconds_ever_more_rarely(undo):
    # Nobody has thought of this: the API server's host refuses its own dials to its kubelet's port on loopback.
    rule = "cp iptables @ INPUT -d 127.0.0.1 -p tcp --dport 10250 -j REJECT --reject-with tcp-reset"
    undo(f"on {rule.replace('@', '-D')} || true")
    sh(f"edge edge-b 12 192.168.2.100; pod web-b edge-b; on {rule.replace('@', '-I')}")
    with outages(undo, "edge-a", "edge-b") as longest, unchanged("tunnel_of edge-b"):
        fails_with("not ready", f"{INSTALL} --wait --timeout 20s")
        names("takeover", "standing-by", "redirect is broken: the tunnel of edge-a arrived.*next trial is 20s")
        prints("redirect is broken.*next trial is 40s", STATUS, wait=60)
        works("is_at_cloud_stream edge-a", 5)
        time.sleep(2)
    assert 5 < longest["edge-a"] <= 15 and longest["edge-b"] < 5
    prints("^2$", TRIALS)
    lacks("EdgeTunnelUnavailable +True", "k describe nodes edge-a edge-b")
    sh(f"on {rule.replace('@', '-D')}")
    takes_over()
    works("exec_works web-b", 20)


def test_a_gateway_that_refuses_the_tunnel_gives_it_back(undo):
    undo("cloud delete configmap other-ca")
    sh("ca other-ca; cloud create configmap other-ca --from-file ca.crt=$PKI/other-ca.crt")
    mount = """--set-json 'extraVolumes=[{"name": "ca", "configMap": {"name": "other-ca"}}]' \
      --set-json 'extraVolumeMounts=[{"name": "ca", "mountPath": "/ca"}]'"""
    with outages(undo, "edge-a") as longest:
        sh(f"{INSTALL} {mount} --set settings.tunnel.caFile=/ca/ca.crt")
        names("takeover", "standing-by", "tunnel is broken: .*no gateway took it")
        prints("no trusted CA signed it", "cloud logs deployment/edgegate")
    assert longest["edge-a"] <= 15
    sh(f"{UPGRADE} --set settings.tunnel.caFile=/etc/edgegate-ca/ca.der")
    takes_over()


def test_a_control_plane_with_no_relay_is_routed_to_a_worker(undo):
    undo("on cp ip route del 192.168.0.0/16 || true")
    sh(f"{INSTALL} --set-json 'relay.tolerations=[]'")
    names("takeover", "standing-by", "redirect is broken.*route the edges' addresses")
    route = (
        command_in("platforms.md", "ip route add")
        .replace("EDGE_RANGE", "192.168.0.0/16")
        .replace("NODE_IP", "10.77.0.3")
    )
    sh(f"on cp {route}")
    takes_over(200)
    prints("edgegate", "on cloud nft list tables")
    lacks("edgegate|EDGEGATE", "on cp sh -c 'nft list ruleset; iptables-legacy-save'")
    prints("hello from edge-a", "k logs web")
    sh("protocol spdy exec_works")
    prints("CN=system:node:edge-a,O", "certificate_at cp 192.168.1.100:10350")
    prints("ok +edged.*0 of 1 edge nodes have a fault", "doctor", wait=30)


@pytest.mark.extra
@needs("EARLIER_CHECKOUT", "EARLIER_BIN")
def test_an_upgrade_from_a_release_that_steered_counts_as_taken_over(undo):
    undo("cloud delete networkpolicy earlier")
    policy = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "ingress": [{}], "egress": [{}]}
    policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "earlier"},
        "spec": policy,
    }
    sh(f"""cloud create -f - <<<'{json.dumps(policy)}'; edgegate_archive $EARLIER_BIN $IMAGES/earlier.tar $IMAGE:0
      import cp earlier; import cloud earlier
      h install edgegate $EARLIER_CHECKOUT/deploy/chart --set image.repository=$IMAGE --set-string image.tag=0 --wait""")
    works("exec_works", 60)
    prints("v1", "stored", wait=10)
    with unchanged("tunnels_at_cloud_stream; stored"):
        sh(
            "start cp reader bash -c 'while :; do timeout 3 kubectl logs web >/dev/null || echo failed; sleep 0.2; done'"
        )
        sh("h upgrade edgegate $CHART --reset-then-reuse-values --set-string image.tag=1 --wait; settled")
        takes_over(10)
        print("reads that failed:", sh("grep -c ^failed $LAB/cp/reader.log || true"))
        prints("^0$", f"{TRIALS} || true")
        sh("h rollback edgegate --wait; await 60 pods_stopping 0; await 30 exec_works")
    sh("uninstall")
    lacks("edgegate|EDGEGATE", "rules")
