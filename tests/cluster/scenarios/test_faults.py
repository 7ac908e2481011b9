"""Slow readers, unread stdin, slow and silent links, a runtime's timeouts and revoked rights, at full size.

They take about half an hour, and run only when they are named. Set BUILD to the absolute path of target/release, and
KUBEEDGE_BIN for the scenarios that need real edgecore.
With STOCK=true they run against cloudcore's own cloudStream, where many fail.
SLOW_LINK_MB gives the sizes for the slow link, as in "6 200".
"""

import os
import shlex
import time

import pytest

from harness import logged, prints, real, sh, until, works

STOCK = os.environ.get("STOCK") == "true"
SERVER = "cloudcore" if STOCK else "gateway"
RESTART = "cloudcore cloud true" if STOCK else "gateway cloud"
EXEC = "PATIENCE=2 exec_works"
gateway_only = pytest.mark.skipif(STOCK, reason="cloudStream has no such part")


@pytest.fixture(autouse=True)
def server(working_node):
    if STOCK:
        sh(f"stop cloud gateway; {RESTART}; await 90 reachable")


@pytest.fixture
def background(undo):
    """Starts a script on the API server's host. `finishes` then judges what it printed."""

    def start(script):
        undo("abort cp background")
        sh("start cp background bash -c " + shlex.quote(f'set -o pipefail; {script}; echo " status $?"'))

    return start


def finishes(pattern, wait=120):
    prints(pattern, f"await {wait} not running cp background; cat $LAB/cp/background.log")


def seq(megabytes):
    """Returns a command that prints a little more than that."""
    return f"seq {100000 + megabytes * 130000}"


def slow_link(undo, rate, latency):
    undo("on edge-a tc qdisc del dev eth0 root")
    sh(f"on edge-a tc qdisc add dev eth0 root tbf rate {rate} burst 32kb latency {latency}")


def test_a_reader_of_100_mb_stops_for_a_minute(protocol, background):
    before = int(sh(f"memory_kib cloud {SERVER}"))
    background(f"kubectl exec web -- {seq(100)} | {{ sleep 60; sha256sum; }}")
    sh(f"sleep 30; {EXEC}; sleep 25")
    grown = int(sh(f"memory_kib cloud {SERVER}")) - before
    finishes(sh(f"{seq(100)} | sha256sum") + ".*status 0")
    assert grown <= 16384


def test_200_mb_of_stdin_is_never_read(protocol, background):
    background("head -c 200MB /dev/zero | kubectl exec -i web -- sleep 60")
    sh(f"sleep 10; {EXEC}; abort cp background; sleep 10; {EXEC}")


def test_unread_stdin_holds_little_kernel_memory(protocol, background):
    unread = "on cloud ss -Htn sport = :10003 | awk '{ unread += $2 } END { print int(unread / 1024) }'"
    # Keep the count small: every socket on the machine shares the kernel's TCP memory.
    background("for _ in {1..8}; do timeout 14 kubectl exec -i web -- sleep 16 </dev/zero & done; wait")
    assert int(sh(f"sleep 8; {unread}")) <= 8 * 288
    finishes("status")
    prints("^0\n0\n0$", f"{unread}; metric streams; metric spool_bytes", wait=30)


@pytest.mark.parametrize("unsent", [4294967295, 16384], ids=["default", "tuned"])
def test_exec_beside_a_download_at_1_mbit(background, unsent, undo):
    undo("on edge-a sysctl -w net.ipv4.tcp_notsent_lowat=4294967295")
    sh(f"on edge-a sysctl -w net.ipv4.tcp_notsent_lowat={unsent}")
    # A send buffer never shrinks, so the link must be slow from the start.
    slow_link(undo, "1mbit", "400ms")
    sh("start_edge edge-a; await 90 reachable")
    background("kubectl exec web -- cat /dev/zero >/dev/null")
    time.sleep(15)
    print("seconds for an exec:", [round(works("PATIENCE=60 exec_works", 0), 1) for _ in range(3)])
    print("bytes queued on the edge:", sh("on edge-a ss -Htn dport = :10004").split()[2])


def test_a_right_is_revoked_under_an_open_stream():
    sh("""only_edge_a get; start cp background curl -sSN --cacert $PKI/server-ca.crt -H "Authorization: Bearer $(cat $LAB/neighbour.token)" \
      'https://192.168.1.100:10351/containerLogs/default/web/main?follow=true'""")
    logged("cp/background", "hello")
    sh("k delete clusterrolebinding neighbour")
    finishes("cut short: .*may no longer get nodes/proxy", 300)


@real
def test_a_gibibyte_through_kubectl_cp_each_way(protocol, undo):
    undo("rm -f $LAB/gibibyte $LAB/returned; k exec web -- rm -f /tmp/gibibyte")
    sh("""export PATIENCE=300; head -c 1G /dev/urandom >$LAB/gibibyte
      k cp $LAB/gibibyte web:/tmp/gibibyte; k cp web:/tmp/gibibyte $LAB/returned; cmp $LAB/gibibyte $LAB/returned""")


def test_250_execs_end_while_stdin_flows(protocol):
    # containerd itself hangs on many of these, which then end with the status of `timeout`, 124.
    one = "timeout 2 kubectl exec -i web -- head -c 1000 </dev/zero >/dev/null 2>&1; echo $?"
    print(sh(f"seq 250 | on cp xargs -P 6 -I{{}} sh -c '{one}' | sort | uniq -c"))
    sh("running edge-a edge; exec_works")


@pytest.mark.parametrize("megabytes", [int(size) for size in os.environ.get("SLOW_LINK_MB", "6 9 12 17").split()])
def test_output_on_a_link_of_10_mbit_is_whole(protocol, megabytes, undo):
    slow_link(undo, "10mbit", "200ms")
    received = sh(f"PATIENCE={megabytes * 2 + 15} k exec web -- {seq(megabytes)} | sha256sum")
    assert received == sh(f"{seq(megabytes)} | sha256sum")


def test_the_tunnel_drops_in_mid_stream(protocol, background):
    background("kubectl exec web -- seq 999999999 | wc -c")
    sh("sleep 2; signal edge-a edge KILL")
    finishes("status [1-9]", 20)


def with_idle_timeout(duration):
    """Returns the script that restarts the edge's runtime with that stream_idle_timeout."""
    return f"""sed -i '/^stream_idle_timeout/d; /^restrict_oom_score_adj/a stream_idle_timeout = "{duration}"' $LAB/edge-a/containerd.toml
      stop edge-a containerd; start edge-a containerd containerd --config $LAB/edge-a/containerd.toml; await 60 exec_works"""


@real
def test_a_quiet_command_outlives_the_runtimes_idle_timeout(protocol, undo):
    undo(with_idle_timeout("4h"))
    sh(with_idle_timeout("60s"))
    prints("^alive$", "PATIENCE=115 k exec web -- sh -c 'sleep 100; echo alive'")


@real
def test_a_command_that_the_runtime_ends_fails(protocol, background, undo):
    undo(with_idle_timeout("4h"))
    sh(with_idle_timeout("5s"))
    prints("was cut", "k exec web -- sleep 15", status=1)
    for signal in ("TERM", "KILL"):
        sh(with_idle_timeout("4h"))
        background("kubectl exec web -- sleep 100")
        sh(f"sleep 2; stop edge-a containerd {signal}")
        finishes("status [1-9]", 20)


def test_the_link_goes_silent(protocol, background, undo):
    undo("on edge-a iptables -F OUTPUT")
    background("kubectl exec web -- sleep 100")
    sh("sleep 2; on edge-a iptables -A OUTPUT -j DROP")
    finishes("status [1-9]", 30)
    sh("on edge-a iptables -F OUTPUT")
    works(EXEC, 60)


def test_callers_vanish_without_closing():
    def is_idle():
        assert int(sh(f"descriptors cloud {SERVER}")) <= idle

    if not STOCK:
        sh("gateway cloud 'limits: {callerSilence: 20s}'; await 30 exec_works")
    idle = int(sh(f"sleep 11; descriptors cloud {SERVER}"))
    curl = "curl -sk --cert $PKI/kubelet-client.crt --key $PKI/kubelet-client.key --connect-to ::10.77.0.3:10003"
    upgrade = f"""{curl} -H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13' -H 'Origin: x' \
      -H 'Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==' 'https://edge-a/exec/default/web/main?output=1"""
    sh(f"""host ghost 30; start ghost callers bash -c "for _ in {{1..10}}; do
        {curl} 'https://edge-a/containerLogs/default/web/main?follow=true' & {upgrade}&command=sleep&command=100' &
      done >/dev/null; {upgrade}&command=seq&command=9999999' | sleep 100"; sleep 5""")
    assert int(sh(f"descriptors cloud {SERVER}")) > idle + 15
    sh("ip -n egt-ghost link set eth0 down")
    until(60, is_idle)
    before, after = sh(f"cpu_ms cloud {SERVER}; sleep 5; cpu_ms cloud {SERVER}").split()
    assert int(after) - int(before) <= 50


def test_sigterm_drains_and_sigkill_needs_no_step(protocol, background):
    background("{ sleep 5; echo done; } | kubectl exec -i web -- cat")
    sh(f"sleep 1; stop cloud {SERVER}")
    finishes("done. status 0")
    sh(f"{RESTART}; await 30 exec_works; stop cloud {SERVER} KILL; {RESTART}")
    works(EXEC, 10)


@gateway_only
def test_the_spools_disk_fills(protocol, background, undo):
    undo("stop cloud gateway; on cloud umount $LAB/small")
    sh("""mkdir -p $LAB/small; on cloud mount -t tmpfs -o size=4m tmpfs $LAB/small
      gateway cloud "spoolDir: $LAB/small"; await 30 exec_works""")
    background(f"kubectl exec web -- {seq(100)} | {{ sleep 15; wc -c; }}")
    sh(f"sleep 10; {EXEC}")
    finishes("could not spool.*No space left.*status 1")


@gateway_only
def test_the_api_server_is_away_for_five_minutes(background, undo):
    undo("on cloud iptables -F OUTPUT")
    sh("gateway cloud; await 30 reachable")
    background("{ echo before; sleep 315; echo after; } | kubectl exec -i web -- cat")
    # Only the gateway loses the API server, so that callers can still try.
    sh("sleep 2; on cloud iptables -A OUTPUT -p tcp --dport 6443 -j REJECT --reject-with tcp-reset")
    sh("sleep 30; reachable")
    sh("sleep 275; ! reachable")
    sh("on cloud iptables -F OUTPUT")
    finishes("before.after. status 0")
    sh("! grep 'tunnel lost' $LAB/cloud/gateway.log")
    works(EXEC, 20)
