"""Rollouts and drains under steady log reads and execs."""

import os

import pytest

from harness import LAB, logged, prints, sh, steady_load, unchanged, works

PODS = "cloud get pods -l app.kubernetes.io/name=edgegate -o name | grep -v doctor"


def follow_every_pod():
    for pod in sh(PODS).split():
        sh(f"start cp {pod.replace('/', '-')} kubectl -n kubeedge logs -f {pod} --since 1s")


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_upgrade_and_a_rollback_fail_no_request_and_log_no_warning(replicas):
    sh(f"chart upgrade --set replicas={replicas}; await 60 reachable; has_control_link; rm -f $LAB/cp/pod-*.log")
    prints("v1", "stored", wait=10)
    with unchanged("cloudcore_state; tunnels_at_cloud_stream; stored"), steady_load() as failures:
        for step in (f"chart upgrade --set replicas={replicas},image.tag=2", "h rollback edgegate; settled"):
            pods = set(sh(PODS).split())
            follow_every_pod()
            sh(step)
            assert not pods & set(sh(PODS).split())
    assert failures == []
    logs = "".join(path.read_text() for path in LAB.glob("cp/pod-*.log"))
    assert "draining" in logs
    warnings = [line for line in logs.splitlines() if " WARN " in line or " ERROR " in line]
    assert not warnings, "\n".join(warnings)
    prints("^0$", """metric 'issuances_total{result="ok"}'""")


def test_a_change_to_the_relay_leaves_the_gateway_alone(installed):
    with unchanged("gateway_pods"), steady_load() as failures:
        sh("chart upgrade --set relay.capture10250=false")
    assert failures == []


def test_a_long_drain_keeps_an_open_shell_and_its_node(undo):
    undo("rm -f $LAB/upgraded")
    sh("""chart upgrade --set settings.limits.drain=1h30m; await 60 reachable
      start cp shell sh -c "{ until [ -e $LAB/upgraded ]; do sleep 0.2; done; echo survived; } | kubectl exec -i web -- cat" """)
    prints("^5405$", "cloud get deployment edgegate -o 'jsonpath={.spec.template.spec.terminationGracePeriodSeconds}'")
    prints("^1$", "metric streams", wait=10)
    with steady_load() as failures:
        sh("h upgrade edgegate $CHART --reuse-values --set image.tag=2; rolled_out deployment/edgegate")
        # The old gateway stays, and so do the old relays that carry the shell and its tunnel.
        sh("await 60 pods_stopping 3")
        # This outlasts the default drain and Kubernetes' default grace period.
        sh("sleep 35; pods_stopping 3; touch $LAB/upgraded")
        logged("cp/shell", "survived")
        sh("await 60 pods_stopping 0")
    assert failures == []


def test_a_shell_that_outlasts_the_drain_fails_and_is_told_why():
    sh("""chart upgrade --reset-values --set settings.limits.drain=4s; await 60 reachable
      start cp shell sh -c 'sleep 120 | { kubectl exec -i web -- cat; echo "exit $?"; }' """)
    prints("^1$", "metric streams", wait=10)
    sh("cloud rollout restart deployment/edgegate")
    prints("the gateway is shutting down.*exit [1-9]", "cat $LAB/cp/shell.log", wait=60)
    works("settled; exec_works", 60)


@pytest.mark.skipif(os.environ.get("HUB", "cloud") != "cloud", reason="needs cloudcore on the worker")
@pytest.mark.extra
def test_a_drain_of_the_gateways_node_fails_no_request(installed, undo):
    undo(
        "k uncordon cloud; rolled_out deployment/cloudcore; cloud rollout restart deployment/edgegate; settled; has_control_link"
    )
    prints("^cloud ", "process_of app.kubernetes.io/component=gateway")
    with steady_load() as failures:
        sh("PATIENCE=90 k drain cloud --ignore-daemonsets --delete-emptydir-data --force; settled")
    prints("^cp ", "process_of app.kubernetes.io/component=gateway")
    assert failures == []


def test_no_read_fails_when_the_gateway_that_holds_the_tunnel_is_killed():
    sh("chart upgrade --reset-values --set replicas=2; await 60 reachable")
    for _ in range(2):
        holder = sh(r"k get node edge-a -o 'jsonpath={.metadata.annotations.edgegate/holder}' | jq -r .address")
        where = (
            r"""jq -r '.items[0] | "\(.spec.nodeName) \(.status.containerStatuses[0].containerID | sub(".*//"; ""))"'"""
        )
        host, container = sh(f"cloud get pods --field-selector status.podIP={holder} -o json | {where}").split()
        prints("hello", f"on {host} ctr -n k8s.io task kill --signal KILL {container}; k logs web; exec_works")
        sh("sleep 10; settled")
    # New pods, so that doctor has no crash to report.
    sh("cloud rollout restart deployment/edgegate; settled")
