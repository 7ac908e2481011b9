"""Writes what real edgecore sends to tests/recordings, for tests/gateway/replay.rs.

It needs KUBEEDGE_BIN, and runs only when it is named. Run it with each recorded release of KubeEdge after a change to
what the gateway sends. The simulated edge shares the gateway's codecs, so only these recordings check them.
"""

from harness import real, sh


@real
def test_record():
    version = sh("k get node edge-a -o 'jsonpath={.status.nodeInfo.kubeletVersion}'").split("kubeedge-v")[1]
    # The gateway's own pings would come at other times in a replay.
    sh(f"""POD_EDIT='.spec.containers[0].command = ["sh", "-c", "seq 300; cat"]' pod seq-300 edge-a
      edge_certificate recorded /O=system:nodes/CN=system:node:edge-a; start_edge edge-a cp
      gateway cloud "$(ca_issuer)" 'limits: {{tunnelSilence: 1h}}'
      on cp timeout 90 python3 $REPO/tests/cluster/record_edge.py $PKI >$REPO/tests/recordings/edgecore-{version}.json""")
