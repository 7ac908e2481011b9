"""The rules that steer tunnels, on each rule program and in both address families."""

import time

import pytest

from harness import LAB, answers_everywhere, fails_with, lacks, logged, prints, sh, shell, works

LEASE = 10
PEER = """on gateway curl -fsS http://127.0.0.1:10005/nodes | jq -r '.nodes[] | select(.name == "edge-a") | .tunnel.peer'"""
RULES = "on cloud sh -c 'nft list tables; iptables-save; ip6tables-save; iptables-legacy-save; ip6tables-legacy-save; ipset list -name'"
each_backend = pytest.mark.parametrize(
    "backend", ["nftables", "iptables", pytest.param("iptables-legacy", marks=pytest.mark.extra)]
)


@pytest.fixture(autouse=True)
def steering(working_node, undo, monkeypatch):
    source = "source $REPO/tests/cluster/lib/steering.sh"
    monkeypatch.setattr(shell, "preamble", source)
    undo(f"{source}; steering_down")
    sh("steering_up")


def answers(who, address, host="edge-a", wait=0):
    __tracebackhide__ = True
    prints(f"^{who}$", f'who_answers "{address}" on {host}', wait=wait)


def tells_outsiders_apart():
    """The gateway sees both come from the steering host's address."""
    prints("CN=system:node:edge-a", "certificate_at cp 10.77.0.3:10003 -servername edge-a")
    prints("CN ?= ?rcgen", "on edge-a openssl s_client -connect 10.77.0.3:10003 -servername edge-a")


@each_backend
def test_each_of_cloud_streams_addresses_leads_to_a_gateway_or_nowhere(backend):
    sh(f"kube_proxy {backend}")
    answers_everywhere("cloudStream", wait=10)
    # A connection that cloudStream holds, and that speaks when told to.
    sh("""start cp held sh -c "{ until [ -e $LAB/gateway/speak ]; do sleep 0.1; done; echo held; sleep 1; } |
      openssl s_client -quiet -connect 10.80.3.5:10004" """)
    logged("cp/held", "verify return")
    sh(f"steer --backend {backend}")
    answers_everywhere("gateway")
    sh("touch $LAB/gateway/speak")
    logged("cp/held", "errno=104")
    answers("cloudStream", "$(cluster_ip bystander):10004", "cp")
    answers("gateway", "127.0.0.1:10004", "cloud")
    answers("gateway", "[::1]:10003", "cloud")
    tells_outsiders_apart()
    prints("^10.77.0.11:", PEER, wait=20)

    nft = ["nft flush table inet edgegate", "nft flush set inet edgegate lease"]
    for damage in nft if backend == "nftables" else [f"{backend} -F; {backend} -t nat -F EDGEGATE-STEER"]:
        sh(f"signal cloud relay STOP; on cloud sh -c '{damage}'")
        answers("cloudStream", "10.77.0.3:10003")
        sh("signal cloud relay CONT")
        answers("gateway", "10.77.0.3:10003", wait=3)

    # A gateway on another host is reached with masquerade, and over IPv6, which it lacks, through the relay.
    sh("host cloud2 4; bare_node cloud2 '{}' 10.77.0.4; steered_gateway cloud2; gateways cloud2 true 10.77.0.4")
    prints("peer=10.77.0.3:", "who_answers 10.77.0.3:10004 on edge-a; cat $LAB/cloud2/gateway.log", wait=5)
    tells_outsiders_apart()
    answers("gateway", "[fd77::3]:10004")
    sh("gateways cloud false 10.80.3.2 fd80::2")
    answers_everywhere("nobody", wait=5)

    prints("edgegate|EDGEGATE", RULES)
    sh("cloud delete daemonset relay")
    lacks("edgegate|EDGEGATE", RULES, wait=3)


# The two kinds of iptables keep their lease in the same ipset.
@pytest.mark.parametrize("backend", ["nftables", pytest.param("iptables", marks=pytest.mark.extra)])
def test_the_rules_outlast_the_relay_while_a_gateway_holds_a_tunnel(backend):
    sh(f"steer --backend {backend}; stop cloud relay")
    answers("gateway", "10.77.0.3:10004")
    answers("nobody", "10.77.0.3:10003")
    prints("^10.77.0.11:", PEER, wait=20)
    # Any request would renew the lease, so this waits in silence. The edge's pings must do it.
    time.sleep(LEASE + 2)
    answers("gateway", "10.77.0.3:10004")
    sh("stop gateway gateway KILL")
    answers("nobody", "10.77.0.3:10004")
    answers("cloudStream", "10.77.0.3:10004", wait=LEASE + 2)
    sh(f"steered_gateway gateway; steer --backend {backend}")
    answers("gateway", "10.77.0.3:10003")


def steer_with_nft(script):
    (LAB / "gateway/nft").write_text(f"#!/bin/sh\n{script}\n")
    sh("chmod +x $LAB/gateway/nft; PATH=$LAB/gateway:$PATH steer")


def test_a_relay_whose_nft_crashes_is_not_ready():
    steer_with_nft(f'[ -e {LAB}/gateway/broken ] && [ "$1" != --check ] && kill -SEGV $$; exec /usr/sbin/nft "$@"')
    sh("touch $LAB/gateway/broken; on cloud nft delete table inet edgegate")
    fails_with("cannot write the rules: .nft. failed .*SIGSEGV", "relay_is_ready", wait=5)
    sh("rm $LAB/gateway/broken")
    works("relay_is_ready", 5)


def test_the_images_nft_and_an_older_one_work_side_by_side(undo):
    root = sh(
        "root=$REPO/target/debian/$(dpkg --print-architecture); $REPO/docker/debian-root $root >&/dev/null; echo $root"
    )
    current = f"chroot {root} /usr/sbin/nft"
    undo(f"on cloud {current} flush ruleset")
    sh(f"on cloud {current} 'add table inet newer; add set inet newer addresses {{ type ipv4_addr; }}'")
    steer_with_nft(f'exec {current} "$@"')
    answers("gateway", "10.77.0.3:10003", wait=5)
    if [int(part) for part in sh(r"nft --version | grep -oP 'v\K[0-9.]+'").split(".")] >= [1, 1, 2]:
        pytest.skip("this host's nft is current, so only the image's was tried")
    sh("on cloud nft list ruleset", status=139)
    sh(f"on cloud {current} delete table inet newer")
    prints("set lease", "on cloud nft list ruleset")
