"""The chart on hosts with firewalls and policies, and with a part dead.

One scenario needs HARDENED=1, and all need cloudcore on the worker.
"""

import os
import re
import time

import pytest

from harness import LAB, command_in, fails_with, lacks, needs, prints, real, sh, unchanged, works

pytestmark = pytest.mark.skipif(os.environ.get("HUB", "cloud") != "cloud", reason="needs cloudcore on the worker")
SCRAPE = "on cp nsenter -n -t $(visitor) curl -sk -m 3 -w ' status %{http_code}' https://192.168.1.100:10350/healthz"
each_backend = pytest.mark.parametrize(
    "backend", ["auto", pytest.param("iptables", marks=pytest.mark.extra), "iptables-legacy"]
)


def block(undo, host, rule, table="filter"):
    undo(f"on {host} iptables -t {table} -D {rule} || true")
    sh(f"on {host} iptables -t {table} -I {rule}")


@each_backend
def test_the_hosts_firewall_decides_as_before(backend, undo):
    block(undo, "cloud", "FORWARD -i eth0 -m conntrack --ctstate NEW -j REJECT")
    sh(f"chart upgrade --reset-values --set relay.backend={backend}; start_visitor; host outsider 50")
    for port in (10003, 10004):
        prints("^gateway$", f"who_answers 10.77.0.3:{port} on outsider", wait=20)
    block(undo, "cloud", "INPUT -i eth0 -p tcp --dport 10004 ! -s 10.77.0.11 -j DROP")
    block(undo, "cloud", "INPUT -i eth0 -p tcp --dport 10003 ! -s 10.77.0.2 -j DROP")
    for port in (10003, 10004, 10007):
        prints("^nobody$", f"who_answers 10.77.0.3:{port} on outsider")
    sh("start_edge edge-a")
    works("exec_works", 60)
    prints("edgegate: .* status 401", SCRAPE)
    block(undo, "cp", "INPUT -s 10.80.0.0/16 -p tcp --dport 10250 -j DROP")
    prints("status 000", SCRAPE, status=28)


@needs("HARDENED")
def test_the_policies_admit_only_what_is_needed(installed):
    def dials(component, address):
        pod = f"read -r host process < <(process_of app.kubernetes.io/component={component}); on $host nsenter -n -t $process"
        return f"{pod} timeout 2 bash -c ': </dev/tcp/{address}'"

    for component in ("gateway", "approver", "takeover"):
        sh(dials(component, "10.77.0.2/6443"))
        sh(dials(component, "10.77.0.2/10250"), status=124)
    sh("on cloud bash -c ': </dev/tcp/10.77.0.2/10250'")
    gateway = sh("cloud get pods -l app.kubernetes.io/component=gateway -o 'jsonpath={.items[0].status.podIP}'")
    # An open path would refuse this dial at once, since nothing listens there.
    sh(f"on cp timeout 2 bash -c ': </dev/tcp/{gateway}/10007'", status=124)


def test_a_tunnel_leaves_a_gateway_that_falls_silent(undo):
    sh(r"chart upgrade --reset-values --set 'nodeSelector.kubernetes\.io/hostname=cp'; await 60 exec_works")
    gateway = sh("cloud get pods -l app.kubernetes.io/component=gateway -o 'jsonpath={.items[0].status.podIP}'")
    tunnel = sh("tunnel_of edge-a")
    for side in ("-s", "-d"):
        block(undo, "cp", f"PREROUTING {side} {gateway} -j DROP", "raw")
    print("seconds until the tunnel ends:", lacks(re.escape(tunnel), "tunnel_of edge-a || true", wait=15))
    sh(r"""h upgrade edgegate $CHART --reuse-values --set 'nodeSelector.kubernetes\.io/hostname=cloud'
      cloud delete pods -l app.kubernetes.io/component=gateway --field-selector spec.nodeName=cp --force
      rolled_out deployment/edgegate""")
    works("exec_works", 15)


@pytest.mark.extra
def test_an_edge_that_was_away_during_an_upgrade_comes_back(installed, undo):
    undo("ip -n egt-net link set dev edge-a up")
    sh("ip -n egt-net link set dev edge-a down; sleep 28; chart upgrade --set image.tag=2")
    sh("ip -n egt-net link set dev edge-a up")
    print("seconds until exec works:", works("exec_works", 45))


@pytest.mark.extra
def test_a_kubelet_that_is_short_of_disk_leaves_the_relay(installed, undo):
    def restart_kubelet(edit):
        return f"""sed -i '{edit}' $LAB/cp/root/var/lib/kubelet/config.yaml; stop cp kubelet; kubelet_when_ready cp"""

    # Only the threshold moves. With the images of the running pods in use, the kubelet finds nothing to free.
    undo(restart_kubelet("/nodefs.inodesFree/d") + "; await 90 not eval 'k describe node cp | grep disk-pressure'")
    undo("edgegate_image; import cp busybox cloudcore")
    sh("start_visitor")
    with unchanged("cloud get pods -l app.kubernetes.io/component=relay -o name"):
        edit = "/^evictionPressureTransitionPeriod/d; s/^evictionHard:/evictionPressureTransitionPeriod: 1s\\n&\\n  nodefs.inodesFree: 99.999%/"
        sh(restart_kubelet(edit))
        prints("Evicted", "k get pod visitor -o yaml", wait=120)
        time.sleep(25)
        sh("exec_works")


def test_the_charts_own_service_is_refused_on_cloudcores_ports_on_k3s():
    render = 'h template $CHART "${IMAGE_VALUES[@]}" --kube-version 1.34.3+k3s1 --set service.enabled=true'
    fails_with("Set service.port to another port, such as 10014", render)
    prints('svccontroller.k3s.cattle.io/priorityclassname":""', f"{render} --set service.port=10014")


@real
def test_cloudcores_authorization_can_be_turned_on_as_the_manual_shows(installed, undo):
    undo("upgrade_cloudcore; replace_cloudcore")
    prints("warning +secrets .*docs/security.md", "doctor")
    (LAB / "editor").write_text(
        "#!/bin/sh\nsed -i '/ authorization:/,+2 { s/debug: true/debug: false/; s/enable: false/enable: true/ }' $1\n"
    )
    (LAB / "authorize.sh").write_text(command_in("security.md", "impersonate"))
    sh("chmod +x $LAB/editor; on cp env KUBE_EDITOR=$LAB/editor bash -e $LAB/authorize.sh; has_control_link")
    prints("ok +secrets", "doctor", wait=60)
    renewed = "k -n kube-node-lease get lease edge-a -o 'jsonpath={.spec.renewTime}'"
    time.sleep(15)
    lacks(sh(renewed), renewed, wait=40)
    sh("pod after edge-a; exec_works after; edge edge-b 12 192.168.2.100; pod web-b edge-b; await 60 exec_works web-b")
    lacks("warning|BROKEN", "doctor", wait=30)
