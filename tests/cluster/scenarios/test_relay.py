"""Replicas, and the relay with real rules, on each rule program."""

import time

import pytest

from harness import fails_with, lacks, logged, prints, sh, unchanged, until, works

SETTINGS = "'certificates: {fleet: false}' 'sharedAddressPorts: 10400-10499'"
RULES = """on cp sh -c 'nft --stateless list ruleset; iptables-legacy-save; ip6tables-legacy-save; ipset save' 2>/dev/null |
  sed '/^#/d; s/counter packets.* bytes [0-9]*//; s/ initval.*//; s/ .[0-9]*:[0-9]*.$//' | sort"""
OURS = r"edgegate|EDGEGATE|@edges|\. 10[0-9]{3}"
EXEC = "PATIENCE=1 exec_works"


def shows(node, address, host="cp"):
    __tracebackhide__ = True
    prints(f"CN=system:node:{node},O", f"certificate_at {host} {address}", wait=5)


def holder_of(node):
    return f"k get node {node} -o 'jsonpath={{.metadata.annotations.edgegate/holder}}' | jq -r .address"


def send_tunnel_to(host):
    """The edge's address for the gateway stays the same, and a rule moves it, as a load balancer would."""
    sh(f"""on edge-a iptables -t nat -F OUTPUT
      on edge-a iptables -t nat -A OUTPUT -p tcp --dport 10004 -j DNAT --to $(address_of {host})""")


@pytest.fixture
def relay_alone(undo):
    """The relay in place of iptables-manager, and no fleet certificate."""
    undo("stop cp relay; dnat cp")
    sh(f"gateway cloud {SETTINGS}; undnat cp; relay")
    works(EXEC, 30)


@pytest.fixture
def replica(relay_alone, undo):
    undo("""stop cloud2 cloudcore KILL; on edge-a iptables -t nat -F OUTPUT
      edit_record '{ipTunnelPort: {"10.77.0.3": 10351}, port: {"10351": true}}'""")
    sh(f"host cloud2 4; cloudcore cloud2; gateway cloud2 {SETTINGS}")


def test_what_is_missing_is_named():
    sh(f"gateway cloud {SETTINGS}; ! reachable")
    logged("cloud/gateway", "fleet is off.*edgegate relay")
    relay = "edgegate relay --kubeconfig $KUBECONFIG"
    fails_with("no right to change packet rules", f"on cp setpriv --bounding-set -net_admin {relay}")
    fails_with("nft. is not installed.*iptables. is not installed", f"on cp env PATH=$BUILD {relay}")


@pytest.mark.parametrize("backend", ["nftables", pytest.param("iptables", marks=pytest.mark.extra), "iptables-legacy"])
def test_the_rules(backend, undo):
    undo("ip -n egt-cp link del pod0")
    # A pod on the API server's host, behind an interface with no address of its own.
    sh("""host pod 40; ip -n egt-pod link del eth0; ip -n egt-cp link add pod0 type veth peer name eth0 netns egt-pod
      on cp sh -c 'ip link set pod0 up; ip route add 10.80.0.2 dev pod0; sysctl -qw net.ipv4.ip_forward=1'
      on pod sh -c 'ip addr add 10.80.0.2/32 dev eth0; ip link set eth0 up; ip route add default via 10.77.0.2 dev eth0 onlink'
      bare_node with-pods '{}' 10.77.0.61
      k patch node with-pods --type merge -p '{"spec": {"podCIDR": "10.80.0.0/24", "podCIDRs": ["10.80.0.0/24"]}}'""")
    # An edge claims the address of a host where an unrelated service listens.
    sh("""host bystander 50; bare_edge dual-stack 192.168.6.6 fd66::6 10.77.0.50
      start bystander web sh -c 'echo bystander >/run/index.html; busybox httpd -p 8080 -h /run; exec busybox httpd -f -p 10250 -h /run'""")
    prints("10351", "port_of dual-stack", wait=10)
    relay = f"relay --backend {backend} --capture-10250 --host-address 10.77.0.2,fd77::2"

    with unchanged(f"{RULES} | grep TUNNEL-PORT"):
        sh(relay)
        shows("edge-a", "192.168.1.100:10351")
        shows("edge-a", "192.168.1.100:10351", host="pod")
        shows("dual-stack", "'[fd66::6]:10351'")
        works(EXEC, 5)
        prints("^ok status 200", "kubelet cp https://192.168.1.100:10250/healthz")
        prints("bystander", "on cp curl -sS --max-time 2 http://10.77.0.50:8080/")
        sh("bare_node cloud-twin '{}' 10.77.0.50")
        prints("bystander", "on cp curl -sS --max-time 2 http://10.77.0.50:10250/", wait=3)

        def is_as_installed():
            assert sh(f"{RULES} | grep -E '{OURS}'") == installed

        installed = sh(f"{RULES} | grep -E '{OURS}'")
        nft = ["nft delete table inet edgegate", "nft flush table inet edgegate", "nft flush set inet edgegate edges4"]
        others = [
            f"{backend} -t nat -F EDGEGATE-OUTPUT",
            f"{backend} -t nat -D OUTPUT -j EDGEGATE-OUTPUT",
            "ipset flush edgegate6",
        ]
        for damage in nft if backend == "nftables" else others:
            sh(f"on cp {damage}")
            until(5, is_as_installed)
        sh(f"stop cp relay KILL; {relay}")
        is_as_installed()
        sh("stop cp relay")
        lacks(OURS, RULES)


def test_a_redirect_on_the_gateways_own_host_gets_the_nodes_certificate(undo):
    undo("on cloud iptables -t nat -F OUTPUT")
    sh("on cloud iptables -t nat -I OUTPUT -p tcp -d 192.168.1.100 --dport 10351 -j REDIRECT --to-ports 10003")
    shows("edge-a", "192.168.1.100:10351", host="cloud")


def test_an_ipv6_node(relay_alone):
    logged("cloud/gateway", '"peer":"10.77.0.2:[0-9]+","claimedSource":"10.77.0.2:')
    sh("edge edge-six 16 fd66::100; pod web-six edge-six")
    works("reachable web-six && exec_works web-six", 60)


def test_nodes_on_one_address_keep_ports_of_their_own(replica):
    both = 'echo "$(port_of edge-a) $(port_of edge-b)"'
    sh("second_site")
    prints(r"^(104\d\d) (?!\1)104\d\d$", both, wait=10)
    ports = sh(both)
    for node, port in zip(("edge-a", "edge-b"), ports.split()):
        shows(node, f"192.168.1.100:{port}")
        prints(f'"nodeName": ?"{node}"', f"kubelet cp https://192.168.1.100:{port}/stats/summary")
    sh(f"gateway cloud {SETTINGS}; set_port edge-a 10350; start_edge edge-b cloud2")
    prints("10.77.0.4", holder_of("edge-b"), wait=30)
    prints(f"^{ports}$", both, wait=10)
    works("reachable web-b", 30)
    sh("remove_edge edge-b")
    prints("^10351$", "port_of edge-a", wait=10)


def test_a_drain_moves_a_node_to_another_replica(replica):
    send_tunnel_to("cloud2")
    sh("follow_logs; signal cloud gateway TERM")
    works(f"[[ $(metric tunnels cloud2) == 1 ]] && {EXEC}", 5)
    logged("cp/follower", "cut short.*shutting down")


def test_a_replica_that_dies_or_is_cut_off_gives_way(replica):
    send_tunnel_to("cloud2")
    sh("stop cloud gateway KILL")
    logged("cloud2/gateway", "tunnel connected node=edge-a")
    works(EXEC, 5)
    # Now the old replica is cut off from the edge, and still believes in its tunnel.
    sh(f"gateway cloud {SETTINGS}; on cloud2 iptables -A INPUT -p tcp --dport 10004 -j DROP")
    send_tunnel_to("cloud")
    writes = """metric 'node_writes_total{result="ok"}' cloud2"""
    before = int(sh(writes))
    sh("start_edge edge-a")
    works(EXEC, 60)
    time.sleep(4)
    # It may yield the node, and must not claim it back.
    assert int(sh(writes)) - before <= 1
    prints("^10.77.0.3$", holder_of("edge-a"))


@pytest.mark.extra
def test_a_replaced_cloudcore_needs_no_edits(replica):
    sh("""stop cloud2 gateway; stop cloud2 cloudcore KILL; edit_record 'del(.ipTunnelPort["10.77.0.4"])'""")
    for old, new in (("cloud", "cloud2"), ("cloud2", "cloud"), ("cloud", "cloud")):
        # As iptables-manager does when cloudcore's pod is deleted, the old entry goes; its port is never reused.
        sh(f'''stop {old} gateway KILL; edit_record "del(.ipTunnelPort[\\"$(address_of {old})\\"])"''')
        send_tunnel_to(new)
        sh(f"cloudcore {new}; gateway {new} {SETTINGS}")
        works(EXEC, 30)
        port = sh("record | jq '.ipTunnelPort[]'")
        prints(f"elements = . 192.168.1.100 . {port} }}", "on cp nft list set inet edgegate edges4", wait=10)


@pytest.mark.extra
def test_an_address_in_a_forged_annotation_is_never_dialled(relay_alone):
    sh("""host bystander 50; start bystander trap busybox nc -l -p 10003 -e touch $LAB/bystander/dialled
      bare_edge liar 192.168.6.7""")
    prints("10351", "port_of liar", wait=10)
    sh("""k annotate node liar 'edgegate/holder={"version":1,"address":"10.77.0.50"}'; sleep 1""")
    shows("liar", "192.168.6.7:10351")
    sh("test ! -e $LAB/bystander/dialled")
    sh("on cp busybox nc 10.77.0.50 10003 || true; await 3 test -e $LAB/bystander/dialled")
