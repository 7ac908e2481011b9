# shellcheck shell=bash
# The control plane on the host `cp`, with kubelet verification on. As on k3s, server-ca signs
# what the API server verifies, and client-ca signs clients.

API=https://10.77.0.2:6443
PKI=$LAB/pki

k() { on cp timeout "${PATIENCE:-20}" kubectl "$@"; }

ca() {
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/$1.key"
  openssl req -x509 -new -key "$PKI/$1.key" -subj "/CN=$1" -days 90 -out "$PKI/$1.crt"
}

# leaf NAME CA SUBJECT USAGE [SANS]
leaf() {
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/$1.key"
  openssl req -new -key "$PKI/$1.key" -subj "$3" |
    quietly openssl x509 -req -CA "$PKI/$2.crt" -CAkey "$PKI/$2.key" -days "${DAYS:-30}" -out "$PKI/$1.crt" \
      -extfile <(echo "extendedKeyUsage=$4"; echo "${5:+subjectAltName=$5}")
}

# kubeconfig FILE USER_JSON
kubeconfig() {
  jq -n --arg server "$API" --arg ca "$PKI/server-ca.crt" --argjson user "$2" '{apiVersion: "v1", kind: "Config",
    clusters: [{name: "lab", cluster: {server: $server, "certificate-authority": $ca}}], users: [{name: "user", user: $user}],
    contexts: [{name: "lab", context: {cluster: "lab", user: "user"}}], "current-context": "lab"}' >"$1"
}

# account NAME: writes $LAB/NAME.token and $LAB/NAME.kubeconfig for that service account of kubeedge
account() {
  k -n kubeedge get serviceaccount "$1" &>/dev/null || k -n kubeedge create serviceaccount "$1" >/dev/null
  k -n kubeedge create token "$1" --duration 12h >"$LAB/$1.token"
  kubeconfig "$LAB/$1.kubeconfig" "{\"token\": \"$(cat "$LAB/$1.token")\"}"
}

# apiserver [FLAG...]: (re)starts it; a later flag wins
apiserver() {
  stop cp apiserver KILL
  start cp apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.77.0.2 \
    --tls-cert-file="$PKI/apiserver.crt" --tls-private-key-file="$PKI/apiserver.key" \
    --client-ca-file="$PKI/client-ca.crt" --authorization-mode=Node,RBAC --allow-privileged \
    --service-account-issuer=lab --service-account-key-file="$PKI/sa.key" \
    --service-account-signing-key-file="$PKI/sa.key" --service-cluster-ip-range=10.78.0.0/24 \
    --kubelet-certificate-authority="$PKI/server-ca.crt" \
    --kubelet-client-certificate="$PKI/kubelet-client.crt" --kubelet-client-key="$PKI/kubelet-client.key" \
    --kubelet-preferred-address-types="${ADDRESS_TYPES:-InternalIP,ExternalIP,Hostname}" "$@"
  await 90 k get --raw /readyz
}

# controllers [SIGNING_CA]: (re)starts kube-controller-manager; with `none`, nothing signs
controllers() {
  local signer=${1:-server-ca} signing=()
  [[ $signer == none ]] || signing=("--cluster-signing-kubelet-serving-"{cert-file="$PKI/$signer.crt",key-file="$PKI/$signer.key"})
  stop cp controllers KILL
  start cp controllers kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --controllers=serviceaccount,csrsigning,root-ca-cert-publisher,clusterrole-aggregation \
    --root-ca-file="${ROOT_CA:-$PKI/server-ca.crt}" "${signing[@]}"
}

control_plane() {
  mkdir -p "$PKI"
  ca server-ca
  ca client-ca
  leaf apiserver server-ca /CN=kube-apiserver serverAuth IP:10.77.0.2
  leaf kubelet-client client-ca /O=system:masters/CN=system:apiserver clientAuth
  leaf admin client-ca /O=system:masters/CN=admin clientAuth
  openssl genrsa -out "$PKI/sa.key" 2048 2>/dev/null
  kubeconfig "$KUBECONFIG" "{\"client-certificate\": \"$PKI/admin.crt\", \"client-key\": \"$PKI/admin.key\"}"
  host cp 2
  start cp etcd etcd --data-dir "$LAB/cp/etcd" --unsafe-no-fsync
  apiserver
  controllers
  await 60 k get serviceaccount default
  k create namespace kubeedge >/dev/null
}

# pod_manifest NAME NODE: a pod that logs a greeting, serves a page on 8080, and echoes its stdin.
# POD_EDIT is a jq filter that changes it.
pod_manifest() {
  jq -n --arg name "$1" --arg node "$2" '{apiVersion: "v1", kind: "Pod", metadata: {name: $name}, spec: {
    nodeName: $node, automountServiceAccountToken: false, terminationGracePeriodSeconds: 0, containers: [{
      name: "main", image: "lab.invalid/busybox:1", imagePullPolicy: "Never", stdin: true, command: ["sh", "-c",
      "echo hello from \($node); echo page from \($node) >/tmp/index.html; httpd -p 8080 -h /tmp; cat"]}]}}' | jq "${POD_EDIT:-.}"
}

port_of() { k get node "$1" -o 'jsonpath={.status.daemonEndpoints.kubeletEndpoint.Port}'; }
set_port() { k patch node "$1" --subresource status --type merge -p "{\"status\":{\"daemonEndpoints\":{\"kubeletEndpoint\":{\"Port\":$2}}}}"; }

# bare_node NAME LABELS_JSON ADDRESS...: a Node with nothing behind it
bare_node() {
  jq -n --arg name "$1" --argjson labels "$2" '{apiVersion: "v1", kind: "Node", metadata: {name: $name, labels: $labels}, status: {
    addresses: ([$ARGS.positional[] | {type: "InternalIP", address: .}] + [{type: "Hostname", address: $name}]),
    conditions: [{type: "Ready", status: "True"}], daemonEndpoints: {kubeletEndpoint: {Port: 10350}}}}' --args "${@:3}" |
    k create -f - >/dev/null
}
bare_edge() { bare_node "$1" '{"node-role.kubernetes.io/edge": ""}' "${@:2}"; }

not_ready() { k patch node "$1" --subresource status -p '{"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}' >/dev/null; }

record() { k -n kubeedge get configmap tunnelport -o 'jsonpath={.metadata.annotations.tunnelportrecord\.kubeedge\.io}'; }

# edit_record JQ_FILTER
edit_record() { k -n kubeedge annotate --overwrite configmap tunnelport "tunnelportrecord.kubeedge.io=$(record | jq -c "$1")" >/dev/null; }
