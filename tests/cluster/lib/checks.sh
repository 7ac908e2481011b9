# shellcheck shell=bash
# Assertions, and the count of them.

passed=0 failed=0 skipped=0

# check WHAT COMMAND...: the command's output is shown if it fails, and its `note`s either way
check() {
  if "${@:2}" >"$LAB/check.out" 2>&1; then
    passed=$((passed + 1))
    echo "ok    $1$(sed -n 's/^note: \(.*\)/ (\1)/p' "$LAB/check.out" | tr -d '\n')"
  else
    failed=$((failed + 1))
    echo "FAIL  $1"
    tail -n 20 "$LAB/check.out" | cut -c 1-700 | sed 's/^/      /'
  fi
}

note() { echo "note: $*"; }

skip() {
  skipped=$((skipped + 1))
  echo "skip  $1: $2"
}

# check_real WHAT COMMAND...: for what the simulated edge cannot do
check_real() {
  if [[ -n ${KUBEEDGE_BIN:-} ]]; then check "$@"; else skip "$1" "needs KUBEEDGE_BIN"; fi
}

# prints PATTERN COMMAND...: it succeeds, and its output matches. `.` matches newlines too.
prints() { exits_printing 0 "$@"; }
fails_with() { exits_printing 1 "$@"; }

# exits_printing STATUS PATTERN COMMAND...
exits_printing() {
  local output status=0
  output=$("${@:3}" 2>&1) || status=$?
  ((status == $1)) && [[ $output =~ $2 ]] && return
  echo "wanted status $1 and /$2/, got $status: $output"
  return 1
}

# lacks PATTERN COMMAND...: it succeeds, and no line of its output matches
lacks() {
  local output
  output=$("${@:2}" 2>&1) || { echo "failed: $output"; return 1; }
  ! grep -E "$1" <<<"$output"
}

# logged HOST NAME PATTERN
logged() { await 20 grep -qE "$3" "$LAB/$1/$2.log" || { tail -n 5 "$LAB/$1/$2.log"; return 1; }; }

# within SECONDS COMMAND...: like `await`, but the time counts to its success, and is noted
within() {
  local began took
  began=$(now_ms)
  await "$@" || return
  took=$(($(now_ms) - began))
  note "$took ms"
  ((took <= $1 * 1000))
}

# at_most LIMIT UNIT VALUE
at_most() { note "$3 $2"; (($3 <= $1)); }

# protocol websocket|spdy COMMAND...: which of its two kubectl speaks
protocol() {
  local websockets=false
  [[ $1 == spdy ]] || websockets=true
  KUBECTL_REMOTE_COMMAND_WEBSOCKETS=$websockets KUBECTL_PORT_FORWARD_WEBSOCKETS=$websockets "${@:2}"
}

# fed TEXT COMMAND...
fed() { "${@:2}" <<<"$1"; }

# certificate_at HOST ADDRESS:PORT [S_CLIENT_FLAG...]: its subject and SANs, verified
certificate_at() {
  on "$1" timeout 10 openssl s_client -connect "$2" -CAfile "$PKI/server-ca.crt" -verify_return_error "${@:3}" </dev/null 2>/dev/null |
    openssl x509 -noout -subject -nameopt RFC2253 -ext subjectAltName
}

# kubelet HOST URL [CURL_FLAG...]: a verified request with the API server's certificate
kubelet() { anonymous "$@" --cert "$PKI/kubelet-client.crt" --key "$PKI/kubelet-client.key"; }
anonymous() { on "$1" curl -sS --max-time 10 --path-as-is --cacert "$PKI/server-ca.crt" -w ' status %{http_code}' "${@:2}"; }

# who_answers ADDRESS:PORT COMMAND...: cloudStream, gateway or nobody, to an anonymous caller for edge-a that COMMAND runs
who_answers() {
  case $("${@:2}" curl -gksSv --max-time 2 --connect-to "::$1" https://edge-a/healthz 2>&1) in
    *'CN=rcgen'* | *'CN=system:node:'*) echo gateway ;;
    *'subject:'*) echo cloudStream ;;
    *) echo nobody ;;
  esac
}

# only_edge_a VERBS: gives the account `neighbour` those verbs on edge-a's node proxy
only_edge_a() {
  account neighbour
  k create clusterrole neighbour --verb "$1" --resource nodes/proxy --resource-name edge-a --dry-run=client -o json | k apply -f -
  k create clusterrolebinding neighbour --clusterrole neighbour --serviceaccount kubeedge:neighbour --dry-run=client -o json | k apply -f -
  await 10 k --kubeconfig "$LAB/neighbour.kubeconfig" get --raw /api/v1/nodes/edge-a/proxy/healthz
} >/dev/null

# upgrade_via_edge_a METHOD PATH: as that account
upgrade_via_edge_a() {
  anonymous cp "$API/api/v1/nodes/edge-a/proxy/$2" -X "$1" --http1.1 --max-time 2 -H "Authorization: Bearer $(cat "$LAB/neighbour.token")" \
    -H 'Connection: Upgrade' -H 'Upgrade: SPDY/3.1' -H 'X-Stream-Protocol-Version: portforward.k8s.io'
}

exec_works() { prints '^hi$' k exec web -- echo hi; }

prometheus_value() { on cloud curl -fsS http://127.0.0.1:9090/api/v1/query --data-urlencode "query=$1" | jq -r '.data.result[0].value[1]'; }

# go_test NAME: runs that test of tests/clients/go on the API server's host
go_test() { on cp env PKI="$PKI" DIFFERENCES="$REPO/docs/kubelet.md" "$CLIENTS/go.test" -test.run "^$1"; }

# never_panicked HOST NAME: in any of its runs
never_panicked() { lacks '^(Error: )?panic|^fatal error|panicked at' cat "$LAB/$1/$2".{earlier,log}; }

# run_suites FOLDER SUITE...: in the lab that is up, or else in one that lasts for this run
run_suites() {
  local suite
  ((EUID == 0)) || { echo "The cluster tests make network namespaces, so they need root." >&2; exit 1; }
  # A step between two checks ends the run when it fails, and must not do so in silence. Its own output may be redirected.
  set -o errtrace
  trap '((BASH_SUBSHELL > 0)) || echo "FAIL  a step at ${BASH_SOURCE[0]##*/}:$LINENO, called from lines ${BASH_LINENO[*]}: $BASH_COMMAND" >&2' ERR
  echo "Cluster tests with $(describe_edge)"
  if [[ ! -e $LAB ]]; then
    trap down EXIT
    up
  fi
  for suite in "${@:2}"; do
    echo "# $suite"
    # shellcheck source=/dev/null
    source "$1/$suite.sh"
  done
  start edge-a decoy echo 'panic: send on closed channel'
  logged edge-a decoy panic
  start edge-a decoy true
  check "a panic can be seen after a restart" fails_with 'closed channel' never_panicked edge-a decoy
  check "edge-a never panicked" never_panicked edge-a edge
  echo "cluster: $passed passed, $failed failed, $skipped skipped"
  ((failed == 0))
}
