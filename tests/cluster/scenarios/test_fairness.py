"""No stranger or tenant takes a node or the gateway away from everyone else."""

import time

import pytest

from harness import fails_with, lacks, logged, prints, sh, works


def test_probes_callers_and_edges_get_in_during_a_flood_of_idle_connections():
    # It comes from the host of the probe and of the API server, so its address does not set it apart.
    sh("start cp flood python3 $REPO/tests/cluster/idle_flood.py 10.77.0.3 10003 10004 10006")
    logged("cp/flood", "flooding")
    for _ in range(5):
        sh("on cp curl -fsS --max-time 1 http://10.77.0.3:10006/healthz; exec_works; sleep 0.3")
    sh("start_edge edge-a")
    works("reachable", 15)
    sh("running cp flood")


@pytest.mark.extra
def test_a_strangers_words_reach_only_the_gateways_log():
    sh("""k delete events --all; ca stranger-ca; gateway cloud
      leaf stranger stranger-ca '/CN=WORDS OF A STRANGER' clientAuth
      DAYS=0 leaf expired-stranger stranger-ca '/CN=WORDS OF A STRANGER' clientAuth
      EDGE_STREAM=false start_edge edge-a""")
    time.sleep(2)
    for name in ("stranger", "expired-stranger"):
        prints(
            "status 403",
            f"""anonymous cp https://10.77.0.3:10004/v1/kubeedge/connect -k --cert $PKI/{name}.crt --key $PKI/{name}.key \
              -H 'Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==' -H 'SessionHostNameOverride: edge-a'""",
        )
    logged("cloud/gateway", "WORDS OF A STRANGER.*join it again")
    lacks(
        "STRANGER|join it again",
        "k get events; on cloud edgegate nodes; ! k logs web && ! on cp edgegate doctor edge-a",
    )
    sh("edge_certificate misnamed /O=system:nodes/CN=system:node:other; start_edge edge-a cloud misnamed")
    prints("names another node", "k get events", wait=30)


def test_log_followers_past_their_share_leave_room_for_the_rest():
    sh("""account follower; bind follower get pods/log
      start cp followers curl -sN --parallel --parallel-max 258 --cacert $PKI/server-ca.crt \
        -H "Authorization: Bearer $(cat $LAB/follower.token)" "$API/api/v1/namespaces/default/pods/web/log?follow=true&n=[1-258]" """)
    logged("cp/followers", "logs in the namespace default.*limits.streamsPerNode")
    sh("exec_works; k get --raw /api/v1/nodes/edge-a/proxy/metrics/resource")
    sh("stop cp followers; gateway cloud 'limits: {streamsPerNode: 1}'; await 30 reachable; follow_logs")
    fails_with(r"limits.streamsPerNode.*\(limit-reached\)", "on cp edgegate doctor edge-a")


def test_an_exec_that_is_open_at_sigkill_has_left_a_record():
    sh("gateway cloud 'log: {level: error}'; await 30 reachable; start cp shell kubectl exec web -- sleep 20")
    prints("^1$", "metric streams", wait=10)
    sh("stop cloud gateway KILL")
    logged("cloud/gateway", '"user":"system:apiserver".*"pod":"web".*"route":"exec".*"ending":"open"')


def test_without_the_relay_one_nodes_proxy_reaches_no_other_node():
    sh("second_site; only_edge_a get,create")
    for method, path in (
        ("GET", "containerLogs/default/web-b/main"),
        ("GET", "portForward/default/web-b"),
        ("POST", "portForward/default/web-b"),
        ("GET", "exec/default/web-b/main?command=id&output=1"),
        ("POST", "exec/default/web-b/main?command=id&output=1"),
    ):
        prints("does not show which node.*status 403", f"upgrade_via_edge_a {method} '{path}'")
    for dots in ("../" * 3, "%2e%2e/" * 3):
        url = f"$API/api/v1/nodes/edge-a/proxy/{dots}containerLogs/default/web-b/main"
        prints("status 40[034]$", f'anonymous cp {url} -H "Authorization: Bearer $(cat $LAB/neighbour.token)"')
