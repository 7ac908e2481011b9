# shellcheck shell=bash
# A large fleet of simulated edges with real Nodes, and a scraper that reads each through the relay.

# shellcheck source=benches/lab/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
NODES=${NODES:-10000}
# This keeps the gateway, with its tunnels, under a limit of 20,000 open files.
KEPT=8000
# shellcheck disable=SC2034 # for the scripts that source this one
FLEET_SETTINGS=('tunnel: {allowSharedIdentity: true}' "audit: {file: $LAB/audit.log}")

make_fleet() {
  account scraper
  bind scraper get nodes/metrics
  edge_certificate shared /O=kubeEdge/CN=kubeedge.io
  many_nodes 0 $((NODES - 1))
}

remove_fleet() {
  stop cp scraper
  stop cloud tunnels KILL
  stop cp relay
  k delete clusterrole,clusterrolebinding lab-scraper >/dev/null
  remove_many_nodes
}

has_every_tunnel() { (($(metric tunnels) >= NODES)); }
has_every_holder() { (($(k get nodes -l bench -o yaml | grep -c edgegate/holder) >= NODES)); }
start_edges() { start cloud tunnels "$DRIVER" idle-tunnels 10.77.0.3:10004 "$PKI/shared" "$NODES" 60; }

# start_scraper [SOURCE_ADDRESS] [FLAG...]
start_scraper() { start cp scraper "$DRIVER" scrape "$PKI/server-ca.crt" "$LAB/scraper.token" "$NODES" $KEPT 200 "$@"; }
rounds() { grep -c ^round "$LAB/cp/scraper.log" || true; }
has_rounds() { (($(rounds) >= $1)); }
# failures_since ROUND: the number of failed scrapes in each round from that one on
failures_since() { awk -v first="$1" '/^round/ && $2 + 0 >= first { printf "%d ", $7 }' "$LAB/cp/scraper.log"; }
last_round_is_whole() { grep ^round "$LAB/cp/scraper.log" | tail -n 1 | grep -q 'failed 0$'; }

# measure_cost TITLE SECONDS: five samples of that length
measure_cost() {
  local gateway relay name=${1// /-}
  for _ in 1 2 3 4 5; do
    gateway=$(cpu_ms cloud gateway) relay=$(cpu_ms cp relay)
    sleep "$2"
    sample "$name.gateway" "$(ratio $(($(cpu_ms cloud gateway) - gateway)) $(($2 * 10)))"
    sample "$name.relay" "$(ratio $(($(cpu_ms cp relay) - relay)) $(($2 * 10)))"
  done
  echo "$1: the gateway takes $(spread "$name.gateway")% of a core and $(($(memory_kib cloud gateway) / 1024)) MiB;" \
    "the relay $(spread "$name.relay")% and $(($(memory_kib cp relay) / 1024)) MiB"
}
