"""The questions in docs/fleet.md that need a real API server or kernel, with its commands as written."""

import json
import re
import time

import pytest

from harness import LAB, REAL, command_in, fails_with, lacks, logged, prints, real, sh

CONDITION = """k get node edge-a -o json | jq -c '.status.conditions[] | select(.type == "EdgeTunnelUnavailable")'"""
OPEN = "on cloud edgegate streams -o json | jq -r '.streams[].id' | grep ."


def test_the_condition_follows_a_lasting_outage_and_doctor_groups_the_fleet():
    sh(
        "k wait --for=condition=EdgeTunnelUnavailable=false node/edge-a; k delete events --all; EDGE_STREAM=false start_edge edge-a"
    )
    sh("for n in $(seq 30); do { bare_edge off-$n 192.168.8.$n; not_ready off-$n; } & done; wait")
    if not REAL:
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        sh(f"k patch node edge-a --subresource status -p '{json.dumps(ready)}'")
    prints('"reason":"Lost","status":"True"', CONDITION, wait=40)
    prints("EdgeTunnelUnavailable +True.*TunnelDown", "k describe node edge-a", wait=10)
    prints("NeverConnected", "k get node off-30 -o yaml", wait=20)
    prints("^NAME[^\n]*\nedge-a +True +lost[^\n]*$", "on cloud edgegate nodes --unreachable 2>/dev/null")

    report = sh("on cp edgegate doctor", 1)
    assert re.search(r"(?s)BROKEN +no-tunnel \(1\): edge-a.*warning +offline \(30\).*1 of 31 edge nodes have", report)
    assert len(report.splitlines()) < 30 and "ConfigUpdateJob" not in report
    prints("0 of 30 edge nodes have a fault", "k label node edge-a lab=; on cp edgegate doctor -l '!lab'")
    sh(
        "k label node edge-a lab-; start_edge edge-a; PATIENCE=40 k wait --for=condition=EdgeTunnelUnavailable=false node/edge-a"
    )


@real
def test_doctor_offers_to_restart_only_an_edge_that_never_dialled_while_another_does():
    sh("EDGE_STREAM=false edge edge-b 12 192.168.2.100")
    fails_with('ConfigUpdateJob.*"nodeNames":."edge-b".', "on cp edgegate doctor", wait=40)
    sh("EDGE_STREAM=false start_edge edge-a")
    fails_with(r"no-tunnel \(2\)", "on cp edgegate doctor", wait=40)
    lacks("ConfigUpdateJob", "on cp edgegate doctor || true")


@real
def test_edgecores_status_updates_keep_the_condition():
    sh("k wait --for=condition=EdgeTunnelUnavailable=false node/edge-a")
    writes = "metric 'node_writes_total{result=\"ok\"}'"
    before = sh(f"{CONDITION}; {writes}")
    heartbeat = """k get node edge-a -o 'jsonpath={.status.conditions[?(@.type=="Ready")].lastHeartbeatTime}'"""
    last = sh(heartbeat)
    sh("start_edge edge-a")
    lacks(last, heartbeat, wait=40)
    time.sleep(12)
    assert sh(f"{CONDITION}; {writes}") == before


@real
@pytest.mark.parametrize(
    "work",
    [
        "sleep 60",
        "k exec web -- seq 300000 >/dev/null",
        "head -c 3000000 /dev/urandom | k exec -i web -- wc -c",
        "for _ in $(seq 20); do k get --raw /api/v1/nodes/edge-a/proxy/metrics/cadvisor >/dev/null; done",
    ],
    ids=["idle", "download", "upload", "scrapes"],
)
def test_link_bytes_are_within_a_tenth_of_the_packets(work, undo):
    # Offloading would let the filter count several packets as one.
    undo("on edge-a iptables -F INPUT; on edge-a iptables -F OUTPUT; on cloud ip link set eth0 gso_max_segs 65535")
    undo("on edge-a ip link set eth0 gso_max_segs 65535")
    sh("""for host in edge-a cloud; do on $host ip link set eth0 gso_max_segs 1; done
      on edge-a sh -ec 'iptables -A INPUT -p tcp --sport 10004; iptables -A OUTPUT -p tcp --dport 10004'
      start_edge edge-a; await 60 exec_works""")

    def counts():
        """Both counts, just after the gateway has brought its own up to date."""
        own = "on cloud edgegate nodes -o json | jq '.nodes[0] | .linkBytesToEdge, .linkBytesFromEdge'"
        packets = "for chain in INPUT OUTPUT; do on edge-a iptables -nvxL $chain | awk '/pt:10004/ { print $2 }'; done"
        script = f'was=$({own}); while [[ $({own}) == "$was" ]]; do sleep 0.1; done; {packets}; {own}'
        return [int(count) for count in sh(script).split()]

    before = counts()
    sh(work)
    in_packets, out_packets, to_edge, from_edge = (now - then for now, then in zip(counts(), before))
    print(f"to the edge: {to_edge} counted, {in_packets} in packets; from it: {from_edge} and {out_packets}")
    assert (to_edge, from_edge) == pytest.approx((in_packets, out_packets), rel=0.1)


def test_an_operator_with_the_right_ends_a_shell(protocol):
    sh("""start cp shell sh -c 'sleep 600 | { kubectl exec -i web -- cat; echo "exit $?"; }'; account warden""")
    prints("edge-a +default/web +exec +system:apiserver", "on cloud edgegate streams", wait=10)
    end = f"on cloud edgegate streams end $({OPEN}) --reason 'time is up' --admin 127.0.0.1:10005 --kubeconfig $LAB/warden.kubeconfig"
    fails_with('cannot delete resource "nodes/proxy"', end)
    prints("ended", f"bind warden delete nodes/proxy; await 5 {end}; echo ended")
    logged("cp/shell", "an operator ended it: time is up\nexit 1")
    logged("cloud/gateway", '"route":"endStream"')


def test_a_rule_leaves_logs_and_refuses_exec():
    rule = command_in("fleet.md", "plant-floor").replace("settings:\n", "").replace("\n  ", "\n").strip()
    sh(f"gateway cloud '{rule}'; await 30 reachable")
    fails_with('the access rule "plant-floor" does not allow exec on node edge-a', "k exec web -- id")


def test_an_exec_is_joined_with_the_api_servers_audit_log(protocol):
    policy = {"level": "Metadata", "resources": [{"group": "", "resources": ["pods/exec"]}]}
    (LAB / "policy.json").write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [policy]}))
    sh("""apiserver --audit-policy-file $LAB/policy.json --audit-log-path $LAB/api-audit.log; gateway cloud
      await 30 reachable
      for user in first second first; do
        account $user; bind $user get,create pods,pods/exec 2>/dev/null || true
        await 5 k --kubeconfig $LAB/$user.kubeconfig exec web -- echo
      done""")
    joined = sh(f"cd $LAB; cp cloud/gateway.log .; {command_in('fleet.md', 'slurpfile')}")
    assert [line.split(":")[-1] for line in joined.splitlines()] == ["first", "second", "first"]


@real
def test_a_port_forward_reaches_the_edges_own_ports_and_they_are_audited(protocol):
    sh("""relay; echo 'local page' >$LAB/edge-a/index.html
      start edge-a web busybox httpd -f -p 127.0.0.1:80 -h $LAB/edge-a""")
    recipe = command_in("fleet.md", "run door").replace("IMAGE", "lab.invalid/busybox:1")
    (LAB / "door.sh").write_text(recipe)
    sh("start cp door bash -e $LAB/door.sh")
    prints("local page", "on cp curl -sS http://localhost:8080", wait=60)
    prints("default/door +portForward.* 80 ", "on cloud edgegate streams -o wide")
    sh("abort cp door")
    logged("cloud/gateway", r'"route":"portForward".*"ports":\[80\]')
