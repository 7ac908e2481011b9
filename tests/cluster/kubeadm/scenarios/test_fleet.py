"""The commands of docs/fleet.md from an operator's machine, across replicas."""

import json

import pytest

from harness import command_in, fails_with, lacks, logged, prints, sh

PLUGIN = "on cp env PATH=$LAB/plugin:$PATH kubectl edgegate"
REASON = """k get node edge-a -o 'jsonpath={.status.conditions[?(@.type=="EdgeTunnelUnavailable")].reason}'"""


def test_the_plugin_sees_every_replica_and_an_offline_site_fails_no_test():
    sh("""chart upgrade --reset-values --set replicas=2; await 60 reachable
      mkdir -p $LAB/plugin; ln -sf $BUILD/edgegate $LAB/plugin/kubectl-edgegate; bare_edge away 192.168.8.8
      start cp shell sh -c 'sleep 600 | { kubectl exec -i web -- cat; echo "exit $?"; }'""")
    prints("Usage: kubectl edgegate nodes", f"{PLUGIN} nodes --help")
    prints(r"\naway .*\nedge-a +\S+ +connected +\S+ +[0-9.]+ms +1 .*kB +[0-9.]+kB", f"{PLUGIN} nodes -o wide", wait=20)
    for pod in sh("gateway_pods").split():
        prints(r"edge-a +\S+ +connected", f"cloud exec {pod} -- edgegate nodes")
    sh("k label node away site=far")
    lacks(
        "edge-a", f"{PLUGIN} nodes -l site=far --context $(k config current-context) | tee /dev/stderr | grep -q away"
    )
    fails_with('context "none" does not exist', f"{PLUGIN} nodes --context none")

    [shell] = json.loads(sh(f"{PLUGIN} streams -o json"))["streams"]
    prints("ended", f"{PLUGIN} streams end {shell['id']} --reason 'maintenance starts'")
    logged("cp/shell", "an operator ended it: maintenance starts\nexit 1")
    prints('"route":"endStream"', f"cd $LAB; on cp {command_in('fleet.md', '--tail=-1')} cat gateway.log")

    sh("not_ready away")
    prints("NeverConnected", "k get node away -o yaml", wait=30)
    prints(r"offline \(1\): away.*0 of 2 edge nodes have a fault", "h test edgegate --logs", wait=30)


@pytest.mark.extra
def test_a_missing_relay_and_a_missing_gateway_show(installed, undo):
    undo("chart upgrade --reset-values; cloud scale deployment/edgegate --replicas 1; settled")
    prints("^0$", "metric api_servers_without_relay")
    sh(r"chart upgrade --set 'relay.nodeSelector.kubernetes\.io/hostname=cloud'")
    prints("^1$", "metric api_servers_without_relay", wait=20)
    prints("^Connected$", REASON)
    # Without its right, the gateway cannot write the condition as it stops, just as if it were killed.
    sh("k delete clusterrolebinding edgegate:gateway; cloud scale deployment/edgegate --replicas 0")
    prints("^NoGateway$", REASON, wait=120)
