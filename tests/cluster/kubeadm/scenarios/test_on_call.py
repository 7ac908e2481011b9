"""The first minutes of an outage, with no more than the chart's roles for people."""

import json
import os

import pytest

from harness import LAB, REAL, command_in, fails_with, lacks, logged, needs, prints, sh, works

SHELL = """start cp shell sh -c 'sleep 600 | { kubectl exec -i web -- cat; echo "exit $?"; }'"""
SILENCE = "OUTPUT -p tcp --dport 10004 -j DROP"
ADMIN_REQUESTS = """cloud logs -l app.kubernetes.io/component=gateway --tail -1 | grep -c '"route":"admin"' || true"""


def run_as(user):
    return f"on cp env KUBECONFIG=$LAB/{user}.kubeconfig"


READER = f"{run_as('reading')} edgegate"
OPERATOR = f"{run_as('operating')} edgegate"


@pytest.fixture(autouse=True)
def roles(undo):
    subjects = {
        role: [{"kind": "ServiceAccount", "name": name, "namespace": "kubeedge"}]
        for role, name in (("readers", "reading"), ("operators", "operating"))
    }
    sh(f"""account reading; account operating; account nobody
      chart upgrade --reset-values --set replicas=2 --set-json 'roles={json.dumps(subjects)}'; await 60 reachable""")


def test_the_roles_reach_edgegates_answers_and_nothing_else():
    fails_with("you lack the role edgegate:reader", f"{run_as('nobody')} edgegate nodes")
    sh(SHELL)
    prints(r"edge-a +\S+ +connected", f"{READER} nodes")
    prints("Tunnel: +connected.*Allows: +all.*Open streams:.*IDLE.*default/web", f"{READER} nodes edge-a", wait=10)
    [shell] = json.loads(sh(f"{READER} streams -o json"))["streams"]
    fails_with("you lack the role edgegate:operator", f"{READER} streams end {shell['id']}")
    prints("ended", f"{OPERATOR} streams end {shell['id']} --reason 'time is up'")
    logged("cp/shell", "an operator ended it: time is up\nexit 1")

    relay, gateway = (
        sh(f"cloud get pods -l app.kubernetes.io/component={it} -o name | sed -n 1p") for it in ("relay", "gateway")
    )
    kubectl = f"{run_as('operating')} timeout 10 kubectl -n kubeedge"
    for command in (
        f"port-forward {relay} 2381",
        f"exec {gateway} -- edgegate nodes",
        f"logs {gateway}",
        "get secrets",
        "create token edgegate",
        "get --raw /api/v1/nodes/edge-a/proxy/pods",
        f"get --raw /api/v1/namespaces/kubeedge/pods/{relay[4:]}:2381/proxy/health",
        "get --raw /api/v1/namespaces/kubeedge/services/https:edgegate:kubelet/proxy/pods",
        "get --raw /api/v1/namespaces/kubeedge/services/edgegate-host-relay:metrics/proxy/metrics",
    ):
        fails_with("(?i)forbidden", f"{kubectl} {command}")
    # The token that a role can get opens nothing more.
    as_token = f"{kubectl} --token $({kubectl} create token edgegate-operator)"
    fails_with("(?i)forbidden", f"{as_token} get --raw /api/v1/nodes/edge-a/proxy/pods")

    # Nor can it be kept for after the role is gone.
    asking = "on cp curl -sSk https://$(cloud get pods -l app.kubernetes.io/component=gateway -o jsonpath={.items[0].status.podIP}):10005/nodes"
    for lifetime, answer in (("10m", "edge-a"), ("1h", "give a valid")):
        token = f"$({kubectl} create token edgegate-reader --audience edgegate-admin --duration {lifetime})"
        prints(answer, f'{asking} -H "edgegate-token: {token}"')

    prints("ok +steering.*0 of 1 edge nodes have a fault. Not checked", f"{READER} doctor")
    prints("unseen +request +not checked.*ok +tunnel", f"{READER} doctor edge-a")


def test_doctor_with_hardly_any_rights_blames_nothing(undo):
    undo("k delete clusterrole,clusterrolebinding lab-nobody")
    doctor = f"{run_as('nobody')} edgegate doctor edge-a"
    fails_with("how to give the role edgegate:reader", doctor)
    prints("unseen +workloads +not checked", f"bind nobody get,list nodes; await 5 {doctor}; {doctor}")
    lacks("BROKEN|warning", doctor)


def test_a_silent_link_is_named_at_once_by_either_role_and_by_an_administrator(undo):
    undo(f"on edge-a iptables -D {SILENCE} || true; start_edge edge-a; await 60 reachable")
    for program in (READER, "on cp edgegate"):
        works(f"{program} doctor edge-a", 60)
        sh(f"on edge-a iptables -A {SILENCE}")
        report = sh(f"{program} doctor edge-a", 1)
        assert "answers no ping" in report and "edge.port" not in report, report
        assert "last heartbeat" in report or not REAL, report
        before = int(sh(ADMIN_REQUESTS))
        prints("edge-a", f"{program} nodes --offline")
        # The wait for the ping must not make the reader ask again. Requests from loopback are not audited.
        assert program != READER or 2 <= int(sh(ADMIN_REQUESTS)) - before <= 4
        sh(f"on edge-a iptables -D {SILENCE}")


def test_breaks_outlive_an_upgrade_and_doctor_names_a_link_that_flaps(undo):
    def breaks():
        return json.loads(sh(f"{READER} nodes edge-a -o json"))["nodes"][0]["breaks"]

    before = breaks()
    for _ in range(3):
        sh("on edge-a ss -HK dport = :10004; await 60 reachable")
    assert breaks() == before + 3
    sh("h upgrade edgegate $CHART --reuse-values --set settings.log.level=debug; settled; await 60 reachable")
    assert breaks() == before + 3
    prints("edge-a .*its link flaps", f"{READER} nodes --flapping")
    prints(r"Last breaks:.*\ds +the connection was closed or reset", f"{READER} nodes edge-a")
    prints("warning +link +its last . breaks came within", f"{READER} doctor edge-a")


@pytest.mark.extra
def test_the_manual_gives_the_roles_to_a_group():
    (LAB / "roles.yaml").write_text(command_in("fleet.md", "readers:"))
    may = "k auth can-i --as someone --as-group on-call -n kubeedge create serviceaccounts/edgegate-reader --subresource token"
    fails_with(r"\bno$", may)
    prints(r"\byes$", f"h upgrade edgegate $CHART --reuse-values -f $LAB/roles.yaml; {may}")
    lacks(
        "edgegate:(reader|operator)$", "chart upgrade --reset-values; k get clusterrolebindings,rolebindings -A -o name"
    )


@needs("WINDOWS_PROGRAM")
def test_the_windows_program_under_wine():
    wine = f"on cp env WINEPREFIX=$LAB/wine WINEDEBUG=-all wine {os.environ['WINDOWS_PROGRAM']}"
    sh(SHELL)
    for flags in ("--kubeconfig Z:$LAB/operating.kubeconfig", "--kubeconfig Z:$KUBECONFIG"):
        prints(r"edge-a +\S+ +connected", f"{wine} nodes {flags}")
        prints("edge-a +default/web +exec", f"{wine} streams {flags}", wait=10)
        prints("0 of 1 edge nodes have a fault", f"{wine} doctor {flags}")
    [shell] = json.loads(sh(f"{READER} streams -o json"))["streams"]
    prints("ended", f"{wine} streams end {shell['id']} --kubeconfig Z:$LAB/operating.kubeconfig")
    logged("cp/shell", "an operator ended it")
