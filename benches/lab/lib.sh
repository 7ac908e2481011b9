# shellcheck shell=bash
# Shared by the benchmarks that run in the lab. They use a lab that is up, or bring up their own.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
BUILD=${BUILD:-$REPO/target/release}
DRIVER=${DRIVER:-$(cargo bench --manifest-path "$REPO/Cargo.toml" --bench load --no-run --message-format json |
  jq -r 'select(.target.name == "load") | .executable')}
# shellcheck source=tests/cluster/lib/lab.sh
source "$REPO/tests/cluster/lib/lab.sh"

if [[ ! -e $LAB ]]; then
  trap down EXIT
  up
fi
RESULTS=$LAB/results
rm -rf "$RESULTS"
mkdir "$RESULTS"

# sample NAME VALUE
sample() { echo "$2" >>"$RESULTS/$1"; }

# percentile NAME PERCENT
percentile() { sort -n "$RESULTS/$1" | awk -v percent="$2" '{ value[NR] = $1 } END { print value[int(NR * percent / 100) + 1] }'; }
median() { percentile "$1" 50; }
spread() { echo "$(median "$1") ($(percentile "$1" 0) to $(sort -n "$RESULTS/$1" | tail -n 1))"; }
ratio() { awk -v a="$1" -v b="$2" 'BEGIN { printf "%.2f", a / b }'; }

# many_nodes FIRST LAST: edge Nodes with nothing behind them, created over one connection pool
many_nodes() {
  seq "$1" "$2" | jq -r --arg api "$API" '{apiVersion: "v1", kind: "Node",
    metadata: {name: "edge-\(.)", labels: {"node-role.kubernetes.io/edge": "", bench: "true"}},
    status: {nodeInfo: {kubeletVersion: "v1.32.6-kubeedge-v1.23.1"}, addresses: [{type: "InternalIP", address: "172.20.\(. / 250 | floor).\(. % 250 + 1)"}], daemonEndpoints: {kubeletEndpoint: {Port: 10351}}}}
    | "url = \($api)/api/v1/nodes\njson = \(tojson | tojson)"' | api_requests
}

# Takes curl's config lines, two a request; a tab packs several into one.
api_requests() {
  awk -v pki="$PKI" '{ print } NR % 2 == 0 { print "cacert = " pki "/server-ca.crt\ncert = " pki "/admin.crt\nkey = " pki "/admin.key\noutput = /dev/null\nfail\nnext" }' |
    sed '$d' | tr '\t' '\n' | on cp curl --no-progress-meter --parallel --parallel-max 16 --config -
}

api_patches() { sed 's|^data = .*|&\trequest = PATCH\theader = "Content-Type: application/merge-patch+json"|' | api_requests; }

# remove_many COLLECTION: the API server gives up on a request after a minute, so this asks until all are gone.
remove_many() { PATIENCE=90 await 600 k delete --raw "/api/v1/$1?labelSelector=bench&gracePeriodSeconds=0" >/dev/null; }
remove_many_nodes() { remove_many nodes; }
