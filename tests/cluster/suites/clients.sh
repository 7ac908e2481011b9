# shellcheck shell=bash
# Kubernetes' client libraries, and logs over WebSocket. They need `scripts/setup clients`.

gateway cloud
relay
await 30 reachable

check "client-go: logs, and exec, attach and port-forward over both protocols" go_test TestClientGo
library() {
  case $1 in
    Python) on cp timeout 20 "$CLIENTS/python/bin/python" "$REPO/tests/clients/python/client.py" "$2" ;;
    JavaScript) on cp timeout 20 "$CLIENTS/node/bin/node" "$REPO/tests/clients/javascript/client.js" "$2" ;;
  esac
}
for language in Python JavaScript; do
  check "$language: logs" prints 'hello from edge-a' library $language logs
  check "$language: exec" prints "typed in $language" library $language exec
  check "$language: attach" prints "typed in $language" library $language attach
  check_real "$language: port-forward" prints 'page from edge-a' library $language port-forward
done
stop cp relay

for last in 1 165669; do POD_EDIT=".spec.containers[0].command = [\"sh\", \"-c\", \"seq $last; cat\"]" pod "seq-$last" edge-a; done
await 30 prints 165669 k logs seq-165669 --tail 1
# whole_over VERSION
whole_over() {
  go_test TestWebSocketLogs && prints "\"protocol\":\"$1\"" eval "grep containerLogs $LAB/cloud/gateway.log | tail -n 1"
}
check "logs over WebSocket, when the API server speaks HTTP/2" whole_over HTTP/2
DISABLE_HTTP2=true apiserver
await 30 reachable
check "logs over WebSocket, when it speaks HTTP/1.1" whole_over HTTP/1.1
apiserver
k delete pods seq-1 seq-165669 --force &>/dev/null
await 30 reachable
