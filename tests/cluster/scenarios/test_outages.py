"""Links that drop, and machines that share an identity."""

import re
import time

import pytest

from harness import LAB, REAL, fails_with, logged, prints, real, sh, steady_load, works

# The gateway is told of the break, or, as when a NAT forgets the connection, it is not.
BREAKS = {"reset": "--syn", "silent": ""}
MEND = "on edge-a iptables -F OUTPUT"


def break_link(kind):
    rule = f"OUTPUT -p tcp --dport 10004 {BREAKS[kind]} -j REJECT --reject-with tcp-reset"
    return f"on edge-a sh -ec 'iptables -A {rule}; ss -HK dport = :10004'"


def outage(kind, seconds):
    sh(f"{break_link(kind)}; sleep {seconds}; {MEND}")


def tunnels_so_far():
    return int(sh("""metric 'tunnel_events_total{event="connected"}'"""))


def follow(script, flags=""):
    """Starts a pod that runs `script`, and follows its log."""
    sh(f"""POD_EDIT='.spec.restartPolicy = "OnFailure" | .spec.containers[0].command = ["sh", "-c", "{script}"]' pod talker edge-a
      start cp talk kubectl logs -f talker {flags}""")
    logged("cp/talk", ".")


@pytest.mark.parametrize("kind", BREAKS if REAL else ["reset"])
def test_through_an_outage_of_1_s_every_5_s_only_execs_that_were_sent_fail(kind):
    outages = 6 if REAL else 2
    sh("relay")
    before = tunnels_so_far()
    with steady_load() as failures:
        for _ in range(outages):
            outage(kind, 1)
            time.sleep(4)
    assert tunnels_so_far() - before == outages
    sent = "failed exec .*(the tunnel to the node ended|Stream reset)"
    assert [line for line in failures if not re.match(sent, line)] == []


@real
def test_100_000_lines_over_20_drops_arrive_once_and_in_order():
    follow("for i in $(seq 0 999); do seq $((i * 100 + 1)) $((i * 100 + 100)); usleep 80000; done; cat")
    for drop in range(20):
        before = tunnels_so_far()
        outage(list(BREAKS)[drop % 2], 0.5)
        works(f"""(($(metric 'tunnel_events_total{{event="connected"}}') > {before}))""", 20)
        time.sleep(1.5)
    prints("100000$", "tail -n 1 $LAB/cp/talk.log", wait=90)
    sh("seq 100000 | cmp - $LAB/cp/talk.log; running cp talk")


@real
@pytest.mark.parametrize("flags", ["", "--timestamps", "--tail 3", "--since 1h --limit-bytes 900000"])
def test_long_lines_and_stderr_come_as_in_an_unbroken_log(flags):
    follow(
        "for i in $(seq 60); do seq -s , 9000; echo same; echo same >&2; echo same; usleep 150000; done; sleep 2", flags
    )
    for kind in BREAKS:
        outage(kind, 0.5)
        time.sleep(2.5)
    works("! running cp talk", 60)
    followed = (LAB / "cp/talk.log").read_text().strip()
    if "--tail" in flags:
        assert len(followed) > 1_000_000 and sh("k logs talker").endswith(followed)
    else:
        assert followed == sh(f"k logs talker {flags}")


@real
@pytest.mark.parametrize("change", ["restart", "rotation"])
def test_a_log_whose_place_is_gone_ends_as_cut(change, undo):
    undo(MEND)
    follow("while date; do sleep 1; done")
    sh(break_link("reset"))
    if change == "restart":
        container = sh("k get pod talker -o 'jsonpath={.status.containerStatuses[0].containerID}'").split("//")[1]
        sh(f"on edge-a ctr -n k8s.io task kill -s KILL {container}")
        prints("^1$", "k get pod talker -o 'jsonpath={.status.containerStatuses[0].restartCount}'", wait=40)
    else:
        sh("on edge-a sh -c 'truncate -s 0 /var/log/pods/default_talker_*/main/0.log'")
    sh(MEND)
    logged("cp/talk", "cut short: .*its last line is not in the node's log")


@real
@pytest.mark.parametrize("when", ["connected", "away"])
def test_deleting_the_pod_ends_its_log(when, undo):
    undo(MEND)
    follow('trap \\"echo bye; exit\\" TERM; while date; do sleep 1; done')
    outage("reset", 0.5)
    time.sleep(5)
    if when == "away":
        sh(break_link("reset"))
    sh(f"PATIENCE=60 k delete pod talker; {MEND}")
    works("! running cp talk", 15)
    prints("bye$" if when == "connected" else "its pod has been deleted", "tail -n 1 $LAB/cp/talk.log")


@real
def test_a_quiet_log_costs_the_edge_a_bounded_number_of_watches():
    watches = "find $(proc edge-a edge fd) -lname '*inotify*' | wc -l"
    follow("echo once; cat")
    time.sleep(1)
    before = int(sh(watches))
    for _ in range(6):
        outage("reset", 0.2)
        time.sleep(3)
    assert 1 <= int(sh(watches)) - before <= 3
    logged("cp/talk", "resumed 3 times with no new line")


@real
@pytest.mark.parametrize("websockets", ["true", "false"])
def test_kubectl_cp_retries_and_a_plain_exec_fails(websockets, undo):
    undo("on edge-a tc qdisc del dev eth0 root")
    wanted = sh("k exec web -- sh -c 'head -c 12000000 /dev/urandom >/tmp/f; sha256sum </tmp/f'")
    sh("on edge-a tc qdisc add dev eth0 root tbf rate 20mbit burst 16k latency 100ms")
    for command, drops, ending in [
        ("cp --retries 5 web:/tmp/f $LAB/f", 2, "retry 2/5.*exit 0"),
        ("exec web -- sh -c 'tar cf - /tmp/f | tail -c+1' >$LAB/f", 1, "the stream was cut.*exit 1"),
    ]:
        sh(
            f""": >$LAB/f; start cp copy env KUBECTL_REMOTE_COMMAND_WEBSOCKETS={websockets} sh -c "kubectl {command}; echo exit \\$?" """
        )
        for drop in range(drops):
            works(f"(($(stat -c %s $LAB/f) > {drop * 4 + 2}000000))", 20)
            outage("reset", 0.2)
        prints(ending, "cat $LAB/cp/copy.log", wait=30)
        assert (sh("sha256sum <$LAB/f") == wanted) == command.startswith("cp")


@real
def test_kubectl_cp_with_no_retry_left_does_not_pass_for_complete(undo):
    undo("on edge-a tc qdisc del dev eth0 root; k exec web -- rm -r /tmp/d; rm -r $LAB/d")
    # An archive of empty files has only headers, so it is cut between two files.
    sh("""k exec web -- sh -c 'mkdir /tmp/d; cd /tmp/d; seq 9000 | xargs touch'; mkdir $LAB/d
      on edge-a tc qdisc add dev eth0 root tbf rate 4mbit burst 16k latency 100ms
      start cp copy sh -c "kubectl cp --retries 1 web:/tmp/d $LAB/d; echo exit \\$?" """)
    for files in (1000, 4000):
        works(f"(($(ls $LAB/d | wc -l) > {files}))", 20)
        outage("reset", 0.2)
    prints("retry 1/1.*exit 1", "cat $LAB/cp/copy.log", wait=30)


def test_clones_behind_one_address_do_not_fight():
    # A second tunnel from the same machine has its key and its address.
    identity = "edge-a"
    if REAL:
        identity = "clone"
        sh("for part in crt key; do cp $LAB/edge-a/root/etc/kubeedge/certs/server.$part $PKI/clone.$part; done")
    sh("gateway cloud; await 30 reachable")
    sh(f"start edge-a clone $BUILD/examples/simulated-edge edge-a 10.77.0.3:10004 $PKI/{identity}")
    try:
        sh("k exec web -- sleep 5")
        assert tunnels_so_far() == 1
        prints(r"edge-a +\S+ +connected.*Two machines", "on cloud edgegate nodes")
        fails_with(r"\(two-machines\)", "on cp edgegate doctor edge-a")
    finally:
        sh("stop edge-a clone; k delete events --all")
