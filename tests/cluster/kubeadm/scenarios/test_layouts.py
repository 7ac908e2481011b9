"""One install with no special values, while cloudcore takes each of its usual shapes."""

import os
import re

import pytest

from harness import answers_everywhere, lacks, logged, prints, real, sh, unchanged, works

pytestmark = pytest.mark.skipif(os.environ.get("HUB", "cloud") != "cloud", reason="needs cloudcore on the worker")
PEER = """cloud exec deployment/edgegate -c edgegate -- edgegate nodes -o json | jq -r '.nodes[] | select(.name == "edge-a") | .tunnel.peer'"""
NO_SURGE = """--set-json 'cloudCore.strategy={"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}'"""


def dials(address, peer):
    """An edge that dials `address` has exec, and the gateway sees it come from `peer`."""
    __tracebackhide__ = True
    before = re.escape(sh(PEER))
    sh(f"TUNNEL_ADDRESS='{address}' start_edge edge-a")
    prints(f"^(?!{before}$){peer}:", PEER, wait=60)
    works("exec_works", 30)


def move_to(node):
    return rf"""upgrade_cloudcore --set cloudCore.replicaCount=1 --set 'cloudCore.nodeSelector.kubernetes\.io/hostname={node}'
      rolled_out deployment/cloudcore; await 90 has_one_cloudcore"""


@pytest.fixture
def on_pod_network(undo):
    undo("move_cloudcore host")
    sh(f"start_visitor; upgrade_cloudcore {NO_SURGE}; move_cloudcore pod")


def test_over_ipv6(installed):
    dials("[fd77::3]:10004", ".fd77::11.")


def test_the_charts_own_service():
    sh("chart upgrade --set service.enabled=true,service.type=NodePort,service.nodePort=30014")
    dials("10.77.0.3:30014", "[0-9.]+")


def test_cloudcore_on_the_pod_network(installed, on_pod_network, logs_stay_up, undo):
    dials("10.77.0.3:10004", "10.77.0.11")
    dials("10.77.0.3:30004", "10.77.0.11")
    # kube-proxy forwards this one to cloudcore's host, and masquerades it, as it did before.
    dials("10.77.0.2:30004", "10.(77.0.2|80.2.0)")
    answers_everywhere("gateway")
    logs_stay_up(2, "replace_cloudcore")
    answers_everywhere("gateway", wait=10)
    lacks("warning +(?!secrets| )|BROKEN", "doctor", wait=60)
    undo("cloud scale deployment/edgegate --replicas 1")
    sh("cloud scale deployment/edgegate --replicas 0")
    answers_everywhere("nobody", wait=30)
    prints("^0$", "tunnels_at_cloud_stream")


def test_an_install_takes_a_tunnel_that_cloud_streams_pod_holds(not_installed, on_pod_network):
    answers_everywhere("cloudStream", wait=30)
    sh("TUNNEL_ADDRESS=10.77.0.3:30004 start_edge edge-a; await 30 has_more_tunnels_than 0; chart install")
    prints("for a trial", "cloud logs deployment/edgegate-takeover")
    works("exec_works", 20)


def test_cloudcore_in_another_namespace_than_its_secrets(not_installed, undo):
    undo("""! h status edgegate || uninstall; h -n elsewhere uninstall cloudcore; k delete namespace elsewhere --wait=false
      h install cloudcore $CLOUDCORE_CHART -f $LAB/cloudcore.yaml; rolled_out deployment/cloudcore; start_edge edge-a""")
    sh("""h get values cloudcore -o yaml >$LAB/cloudcore.yaml; h uninstall cloudcore --wait
      h -n elsewhere install cloudcore $CLOUDCORE_CHART -f $LAB/cloudcore.yaml --create-namespace \
        --set cloudCore.hostNetWork=false,mosquitto.enable=false
      k -n elsewhere patch service cloudcore -p '{"spec": {"externalIPs": ["10.77.0.3"]}}'
      PATIENCE=120 k -n elsewhere rollout status deployment/cloudcore; sleep 5; TUNNEL_ADDRESS=10.77.0.3:30004 start_edge edge-a
      await 60 eval 'k -n elsewhere logs deployment/cloudcore | grep "new tunnel agent"'
      h install edgegate $CHART "${IMAGE_VALUES[@]}" """)
    prints("warning +cloudcore .*--set cloudcoreNamespace=elsewhere", "doctor || true", wait=30)
    sh("h upgrade edgegate $CHART --reuse-values --set cloudcoreNamespace=elsewhere; settled")
    works("exec_works", 30)
    prints("ok +cloudcore +running on cloud.*ok +edged", "h test edgegate --logs", wait=60)
    prints("^gateway$", "who_answers 10.77.0.3:30003 on cp")


def test_two_cloudcores_and_a_move_to_the_control_plane(installed, logs_stay_up, undo):
    undo(f"{move_to('cloud')}; start_edge edge-a; has_control_link")
    logs_stay_up(
        2,
        f"""upgrade_cloudcore {NO_SURGE} --set-json 'cloudCore.tolerations=[{{"operator":"Exists"}}]' \
          --set cloudCore.replicaCount=2,cloudCore.nodeSelector=null; rolled_out deployment/cloudcore""",
    )
    dials("10.77.0.2:10004", "10.77.0.11")
    sh("chart upgrade --set replicas=2")
    hosts = sh("cloud get pods -l app.kubernetes.io/component=gateway -o 'jsonpath={.items[*].spec.nodeName}'")
    assert sorted(hosts.split()) == ["cloud", "cp"]
    sh("start_edge edge-a cp")
    prints("holder[^\n]*10.80.2.", "k get node edge-a -o yaml; exec_works", wait=30)
    sh("chart upgrade --set replicas=1; await 30 reachable; start_visitor")
    logs_stay_up(2, move_to("cp"))
    answers_everywhere("gateway")


@real
def test_the_gateway_follows_a_new_ca_without_a_restart(installed):
    with unchanged("gateway_pods"):
        # With a new CA, an edge joins again.
        sh("""cloud delete secret casecret cloudcoresecret tokensecret; cloud delete pods -l kubeedge=cloudcore --wait=false
          await 90 cloud get secret tokensecret
          stop edge-a edge KILL; rm -r $LAB/edge-a/root/etc/kubeedge/{ca,certs}; start_edge edge-a""")
        print("seconds until exec works:", works("exec_works", 150))


@real
def test_cloudcore_as_a_plain_service_on_a_node(not_installed, undo):
    undo("""stop cloud cloudcore KILL; k create -f $LAB/cloudcore-map.json
      cloud scale deployment/cloudcore --replicas 1; rolled_out deployment/cloudcore; has_control_link""")
    sh("""cloud get configmap cloudcore -o json | jq '.metadata |= {name, namespace, labels, annotations}' >$LAB/cloudcore-map.json
      cloud scale deployment/cloudcore --replicas 0; cloud delete configmap cloudcore; await 60 has_no_pod ^cloudcore
      leaf stream server-ca /CN=cloudcore-stream serverAuth IP:10.77.0.3; cp $PKI/server-ca.crt $PKI/client-ca.crt
      cloudcore cloud true; start_edge edge-a""")
    logged("cloud/cloudcore", "get a new tunnel agent")
    sh("chart install")
    works("exec_works", 20)
    prints("^gateway$", "who_answers 10.77.0.3:10003 on cp")
