"""The rules that steer tunnels, on each rule program and in both address families."""

import pytest

from harness import LAB, answers_everywhere, command_in, fails_with, lacks, logged, prints, sh, shell, works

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

    nft = [
        "nft flush table inet edgegate",
        "nft flush chain inet edgegate guard; nft flush chain inet edgegate divert; nft flush chain inet edgegate prerouting",
    ]
    for damage in (
        nft
        if backend == "nftables"
        else [f"{backend} -F; {backend} -t mangle -F EDGEGATE-DIVERT; {backend} -t nat -F EDGEGATE-PREROUTING"]
    ):
        sh(f"signal cloud relay STOP; on cloud sh -c '{damage}'")
        answers("cloudStream", "10.77.0.3:10003")
        sh("signal cloud relay CONT")
        answers("gateway", "10.77.0.3:10003", wait=3)

    # A gateway on another host sees the edge's own address too, even one in a family that it lacks.
    sh("host cloud2 4; bare_node cloud2 '{}' 10.77.0.4; steered_gateway cloud2; gateways cloud2 true 10.77.0.4")
    for address, peer in (("10.77.0.3", "10.77.0.11"), ("[fd77::3]", ".fd77::11.")):
        prints(f"peer={peer}:", f"who_answers {address}:10004 on edge-a; cat $LAB/cloud2/gateway.log", wait=5)
    tells_outsiders_apart()
    sh("gateways cloud false 10.80.3.2 fd80::2")
    answers_everywhere("nobody", wait=5)

    prints("edgegate|EDGEGATE", RULES)
    sh("cloud delete daemonset relay")
    lacks("edgegate|EDGEGATE", RULES, wait=3)


@each_backend
def test_the_firewall_sees_the_ports_that_it_saw_before(backend, undo):
    undo("on cloud sysctl -qw net.ipv4.tcp_syncookies=1")
    sh(f"bridged_pod pod; bare_edge six fd66::6; steer --backend {backend} --host-address 10.77.0.3,fd77::3")
    sh(
        "start cloud kubelet socat OPENSSL-LISTEN:10250,pf=ip6,fork,reuseaddr,verify=0,cert=$PKI/apiserver.crt,key=$PKI/apiserver.key PIPE"
    )
    tunnels = ["10.77.0.3:10004", "[fd77::3]:10004", "10.77.0.3:30004", "10.81.0.1:10004", "[fd80::5]:10004"]
    kubelets = ["192.168.1.100:10350", "[fd66::6]:10350"]
    prints("^10350$", "port_of edge-a", wait=20)
    for port, reached in ((10004, tunnels), (10250, kubelets), (10007, [])):
        sh(f"firewall {port}")
        dials = [(address, host) for address in tunnels + kubelets for host in ("cloud", "gateway", "pod")]
        seen = sh("".join(f"""echo {a} {h} $(who_answers '{a}' on {h}) & """ for a, h in dials) + "wait")
        assert set(seen.splitlines()) == {f"{a} {h} {'gateway' if a in reached else 'nobody'}" for a, h in dials}
    sh("firewall 10004,10250; on cloud sysctl -qw net.ipv4.tcp_syncookies=2")
    answers("gateway", "10.77.0.3:10004")
    sh("on cloud sysctl -qw net.ipv4.tcp_syncookies=1; stop cloud relay KILL")
    # This host's own kubelet answers at its own address, and never for an edge.
    answers("cloudStream", "10.77.0.3:10250", "pod")
    for host in ("cloud", "gateway", "pod"):
        answers("nobody", kubelets[0], host)


def test_a_load_balancers_source_ranges_hold():
    ranges = '{"spec": {"type": "LoadBalancer", "externalIPs": null, "loadBalancerSourceRanges": ["10.77.0.11/32"]}}'
    sh(f"""cloud patch service cloudcore -p '{ranges}'; on edge-a ip route replace 10.81.0.1 via 10.77.0.3
      cloud patch service cloudcore --subresource status -p '{{"status": {{"loadBalancer": {{"ingress": [{{"ip": "10.81.0.1"}}]}}}}}}'
      steer""")
    answers("gateway", "10.81.0.1:10004")
    answers("nobody", "10.81.0.1:10004", "cp")
    answers("gateway", "10.77.0.3:30004", "cp")


def test_the_rules_outlast_the_relay_and_the_record():
    sh("steer --drain 1s; stop cloud relay")
    answers_everywhere("nobody")
    sh("""cloud patch configmap edgegate-takeover -p '{"data": null}'; steer""")
    answers("gateway", "10.77.0.3:10004")
    prints("^10.77.0.11:", PEER, wait=20)
    for backend in ("nftables", "iptables-legacy", "iptables"):
        prints("edgegate|EDGEGATE", f"steer --backend {backend}; stop cloud relay KILL; {RULES}")
        sh(f"on cloud {command_in('install.md', 'remove-rules')}")
        lacks("edgegate|EDGEGATE", RULES)
        sh(
            """cloud patch configmap edgegate-takeover -p '{"data": {"record": "{\\"version\\": 1, \\"takenOver\\": true}"}}'"""
        )
    answers("cloudStream", "10.77.0.3:10004")


def test_a_tunnel_outlasts_a_pause_of_its_gateway_and_ends_with_a_silence():
    tunnel = "on edge-a ss -Htn state established dport = :10004 | awk '{ print $3 }'"
    sh("steer")
    prints("^10.77.0.11:", PEER, wait=20)
    first = sh(tunnel)
    sh("signal gateway gateway STOP; sleep 5; signal gateway gateway CONT; sleep 2")
    prints(first, tunnel)
    sh("signal gateway gateway STOP")
    lacks(first, tunnel, wait=15)
    logged("cloud/relay", "the gateway at .* was silent")


def test_only_a_relay_with_its_token_may_name_an_edge():
    sh("echo made-up >$LAB/relay.token; steer")
    logged("gateway/gateway", "its token is missing or was not accepted")
    answers("nobody", "10.77.0.3:10004")
    sh("cloud create token edgegate-relay --audience edgegate-relay >$LAB/relay.token; steer")
    answers("gateway", "10.77.0.3:10004", wait=5)


def test_the_relay_takes_the_kind_of_rules_that_the_host_has():
    sh("on cloud iptables-legacy -t mangle -N KUBE-IPTABLES-HINT; steer")
    logged("cloud/relay", "backend=iptables-legacy")
    answers("gateway", "10.77.0.3:10004")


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
    prints("set edges4", "on cloud nft list ruleset")
