# shellcheck shell=bash
# The whole lab: the API server on `cp` behind KubeEdge's DNAT, cloudcore and the gateway on
# `cloud`, and the pod `web` on `edge-a`.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
BUILD=${BUILD:-$REPO/target/debug}
export CLIENTS=$REPO/target/clients
LAB=${LAB_DIR:-${TMPDIR:-/tmp}/edgegate-lab}
# The host that runs cloudcore.
HUB=${HUB:-cloud}
export KUBECONFIG=$LAB/admin.kubeconfig
export PATH=$BUILD:${KUBEEDGE_BIN:+$KUBEEDGE_BIN:}$REPO/target/tools/bin:$PATH
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY

# shellcheck source=tests/cluster/lib/hosts.sh
source "$REPO/tests/cluster/lib/hosts.sh"
# shellcheck source=tests/cluster/lib/kubernetes.sh
source "$REPO/tests/cluster/lib/kubernetes.sh"
# shellcheck source=tests/cluster/lib/containers.sh
source "$REPO/tests/cluster/lib/containers.sh"
# shellcheck source=tests/cluster/lib/probes.sh
source "$REPO/tests/cluster/lib/probes.sh"
# shellcheck source=/dev/null
source "$REPO/tests/cluster/lib/kubeedge-$([[ -n ${KUBEEDGE_BIN:-} ]] && echo real || echo simulated).sh"

# as_pod HOST NAME ACCOUNT ARGUMENT...: runs edgegate, or $PROGRAM, with that service account's token and nothing else
as_pod() {
  local mount="dir=/run/secrets/kubernetes.io/serviceaccount; mount -t tmpfs tmpfs /run; mkdir -p \$dir
    cp '$LAB/$3.token' \$dir/token; cp '$PKI/server-ca.crt' \$dir/ca.crt; echo kubeedge >\$dir/namespace"
  stop "$1" "$2"
  start "$1" "$2" env KUBERNETES_SERVICE_HOST=10.77.0.2 KUBERNETES_SERVICE_PORT=6443 \
    unshare -m sh -ec "$mount; exec ${PROGRAM:-edgegate} \"\$@\"" - "${@:4}"
}

# gateway HOST [YAML_LINE...]: (re)starts it; with no lines, it has no settings file
gateway() {
  local settings=("${@:2}") arguments=()
  ! has_shared_identity || settings+=('tunnel: {allowSharedIdentity: true}')
  [[ -d $LAB/$1/root/var/lib/edgegate ]] || private "$1" /var/lib/edgegate
  printf '%s\n' "${settings[@]}" >"$LAB/$1/edgegate.yaml"
  ((${#settings[@]} == 0)) || arguments=(--config "$LAB/$1/edgegate.yaml")
  as_pod "$1" gateway cloudcore serve "${arguments[@]}"
  await 30 on "$1" curl -fsS http://127.0.0.1:10006/readyz
}

# relay [FLAG...]: (re)starts one on the API server's host
relay() {
  account edgegate-relay
  as_pod cp relay edgegate-relay relay "$@" && await 60 grep -q capturing "$LAB/cp/relay.log"
}

ca_issuer() { echo "issuer: {kind: ca, certFile: $PKI/${1:-server-ca}.crt, keyFile: $PKI/${1:-server-ca}.key}"; }
forget_certificates() { stop cloud gateway; rm -rf "$LAB/cloud/root/var/lib/edgegate/certificates"; }
metric() { on "${2:-cloud}" curl -fsS http://127.0.0.1:10005/metrics | awk -v name="edgegate_$1" '$1 == name { print $2 }'; }

# certificate_secrets COUNT: the Secrets that the chart would make, with the gateway's right to them
certificate_secrets() {
  local name names=()
  for name in $(seq -f 'edgegate-certificates-%g' 0 $(($1 - 1))); do
    k -n kubeedge create secret generic "$name"
    names+=(--resource-name "$name")
  done
  k -n kubeedge create role certificates --verb list,watch,patch --resource secrets "${names[@]}"
  k -n kubeedge create rolebinding certificates --role certificates --serviceaccount kubeedge:cloudcore
} >/dev/null

# start_approver [FLAG...]: on the API server's host, with the rights that docs/host.md gives it
start_approver() {
  local role
  for role in approver directory approve; do
    k create clusterrolebinding "approver-$role" --clusterrole "edgegate-$role" --serviceaccount kubeedge:edgegate-approver >/dev/null
  done
  account edgegate-approver
  as_pod cp approver edgegate-approver approve "$@"
}

# reachable [POD]: whether logs work, given a second
reachable() { PATIENCE=1 k logs "${1:-web}" --limit-bytes 10 | grep -q hello; }

# undnat HOST: takes KubeEdge's rules away
undnat() {
  stop "$1" iptablesmanager KILL
  on "$1" iptables -t nat -F
}

# edge_certificate NAME SUBJECT: signed by KubeEdge's CA
edge_certificate() {
  k -n kubeedge get secret casecret -o 'jsonpath={.data.cadata}' | base64 -d | openssl x509 -inform der -out "$PKI/kubeedge-ca.crt"
  k -n kubeedge get secret casecret -o 'jsonpath={.data.cakeydata}' | base64 -d | openssl ec -inform der -out "$PKI/kubeedge-ca.key" 2>/dev/null
  leaf "$1" kubeedge-ca "$2" clientAuth
}

# A second site with the same private address, and the pod `web-b` there.
second_site() {
  edge edge-b 12 192.168.1.100
  pod web-b edge-b
  await 30 reachable web-b
}

remove_edge() {
  remove_host "$1"
  k delete pods --field-selector "spec.nodeName=${NODE_NAME:-$1}" --force &>/dev/null
  k delete node "${NODE_NAME:-$1}" >/dev/null
  rm -rf --one-file-system "${LAB:?}/$1"
}

up() {
  [[ ! -e $LAB ]] || { echo "$LAB exists; run 'tests/cluster/lab down' first" >&2; return 1; }
  mkdir -p "$LAB"
  network
  control_plane
  kubeedge
  host cloud 3
  cloudcore cloud
  dnat cp
  k apply -f "$REPO/deploy/rbac.yaml" >/dev/null
  account cloudcore
  gateway cloud
  edge edge-a 11 192.168.1.100
  pod web edge-a
  await 30 reachable
}
