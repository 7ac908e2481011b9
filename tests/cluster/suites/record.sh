# shellcheck shell=bash
# Writes what real edgecore sends to tests/recordings, for tests/gateway/replay.rs.

if [[ -z ${KUBEEDGE_BIN:-} ]]; then
  skip "recording" "needs KUBEEDGE_BIN"
  return
fi
recording=$REPO/tests/recordings/edgecore-$(k get node edge-a -o 'jsonpath={.status.nodeInfo.kubeletVersion}' | sed 's/.*kubeedge-v//').json
POD_EDIT='.spec.containers[0].command = ["sh", "-c", "seq 300; cat"]' pod seq-300 edge-a
edge_certificate recorded /O=system:nodes/CN=system:node:edge-a
start_edge edge-a cp
# The gateway's own pings would come at other times in a replay.
gateway cloud "$(ca_issuer)" 'limits: {tunnelSilence: 1h}'
record_edge() { on cp timeout 90 python3 "$REPO/tests/cluster/record_edge.py" "$PKI" >"$recording"; }
check "${recording##*/}" record_edge
k delete pod seq-300 --force &>/dev/null
gateway cloud
start_edge edge-a
await 60 reachable
