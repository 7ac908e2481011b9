"""Verified logs, exec and attach, and how a node is found."""

import time

import pytest

from harness import LAB, fails_with, logged, panics, prints, real, sh

ALONE = r"CN=system:node:edge-a,O=system:nodes.*Name:\s+DNS:edge-a, IP Address:192.168.1.100$"
NODE = "192.168.1.100:10351"


def test_logs_with_the_ca_issuer():
    sh('gateway cloud "$(ca_issuer)"; await 30 reachable')
    prints("^hello from edge-a", "k logs web")
    prints("hello", "on cp timeout 2 kubectl logs -f web", status=124)


@real
def test_log_options_reach_edged():
    prints("^20[-0-9T:.Z+]+ [^ ]", "k logs web --tail 1 --since 10h --timestamps")
    fails_with("BadRequest.*previous terminated container", "k logs web --previous")


def test_exec_and_attach(protocol):
    prints("^ping$", "k exec -i web -- cat <<<ping")
    prints("exit code 3", "k exec web -- sh -c 'exit 3'", status=3)
    sh("start cp attached sh -c 'while sleep 0.3; do echo typed; done | kubectl attach -i web'")
    logged("cp/attached", "typed")


@real
def test_a_terminal_is_resized(protocol):
    prints(
        "30 100.*40 120",
        """sleep 5 | on cp timeout 20 script -qec "stty rows 30 cols 100; (sleep 2; stty rows 40 cols 120 </dev/tty) &
          kubectl exec -it web -- sh -c 'sleep 1; stty size; sleep 2; stty size'" /dev/null""",
    )


def test_only_a_dnat_on_the_gateways_host_shows_the_node(undo):
    prints("CN=system:node:edgegate:fleet", f"certificate_at cp {NODE}")
    prints(ALONE, f"certificate_at cp {NODE} -servername edge-a")
    undo("undnat cloud")
    sh("dnat cloud")
    prints(ALONE, f"certificate_at cloud {NODE}")
    # conntrack there now has an entry, with the gateway's own address.
    prints("CN=system:node:edgegate:fleet", f"certificate_at cp {NODE}")


def test_neither_a_nodes_certificate_nor_kubeedges_ca_gives_access():
    sh("leaf node-own client-ca /O=system:nodes/CN=system:node:edge-a clientAuth")
    sh("edge_certificate forged /O=system:masters/CN=admin")
    logs = f"anonymous cp https://{NODE}/containerLogs/default/web/main"
    prints("status 401", logs)
    prints("status 403", f"{logs} --cert $PKI/node-own.crt --key $PKI/node-own.key")
    prints("is rejected.*status 401", f"{logs} --cert $PKI/forged.crt --key $PKI/forged.key")


def test_a_reset_port_is_put_back_and_a_chosen_one_stays():
    sh("bare_edge streamless 192.168.9.10; pod_manifest stranded streamless | k apply -f -")
    fails_with("none was seen.*edgeStream.enable", "PATIENCE=1 k logs stranded", wait=15)
    sh("set_port streamless 10250")
    for _ in range(3):
        sh("set_port edge-a 10350")
        prints("^10351$", "port_of edge-a", wait=5)
    time.sleep(2)
    prints("^10250$", "port_of streamless")


def test_addresses_that_others_hold_are_never_minted():
    sh("""k create service clusterip db --tcp 5432 --clusterip 10.78.0.54
      bare_node cloud-1 '{}' 10.77.0.50
      bare_edge greedy 10.77.0.2 10.78.0.54 10.77.0.50 192.168.9.9""")
    shown = "certificate_at cp 10.77.0.3:10003 -servername greedy"
    prints(r"Name:\s+DNS:greedy, IP Address:192.168.9.9$", shown, wait=5)
    logged("cloud/gateway", "10.77.0.2 is never minted for this node: it belongs to the API server")
    prints("AddressLeftOut.*belongs to the Service default/db", "k describe node greedy", wait=10)
    sh("k delete node greedy")
    prints("edgegate:fleet", shown, wait=5)


def test_two_sites_on_one_address():
    sh("second_site")
    prints("^hello from edge-a", "k logs web")
    prints("^hello from edge-b", "k logs web-b")
    sh("exec_works web-b")
    prints("edge-a, edge-b.*status 502", f"kubelet cp https://{NODE}/metrics/resource")
    prints('"nodeName": ?"edge-b"', "k get --raw /api/v1/nodes/edge-b/proxy/stats/summary")


@real
def test_one_nodes_proxy_reaches_no_other_nodes_pod():
    sh("second_site")
    fails_with("NotFound", "k get --raw /api/v1/nodes/edge-b/proxy/containerLogs/default/web/main")


def test_kubectl_says_why_a_node_is_offline():
    sh("k delete events --all; EDGE_STREAM=false start_edge edge-a")
    fails_with("node edge-a has no tunnel: it was last seen", "k logs web", wait=10)
    for each in ("websocket", "spdy"):
        fails_with("node edge-a has no tunnel", f"protocol {each} k exec web -- echo")
    prints("TunnelLost.*edgegate", "k describe node edge-a", wait=20)


@pytest.mark.parametrize(
    ("name", "line"),
    [("edge", "panic: send on closed channel"), ("gateway", "thread 'main' panicked at src/main.rs:1:1:")],
)
def test_a_panic_can_be_seen_after_a_restart(name, line, undo):
    undo("rm -r $LAB/decoy")
    (LAB / "decoy").mkdir()
    (LAB / f"decoy/{name}.earlier").write_text(f"{line}\n")
    assert panics()[line] == 1
